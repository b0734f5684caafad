// fusec saved model {"version": 2, "weights": "weights-e24a2212ebdc06b9.safetensors"}
func.func @main(%x: tensor<?x2xf32, #graph.dims<T>> loc("x"("steps.mlir":4:17)), %count: tensor<i64> loc("count"("steps.mlir":4:28))) -> tensor<?x2xf32, #graph.dims<_m>> attributes {graph.inputs = #graph.literal<["x", "count"]>, graph.outputs = #graph.literal<["result0"]>} {
  %w = graph.parameter {key = "w"} : tensor<2x2xf32> loc("steps.mlir":5:3)
  %c0 = arith.constant 0 : index loc("steps.mlir":6:3)
  %c1 = arith.constant 1 : index loc("steps.mlir":7:3)
  %t = graph.size {value = T} : index loc("steps.mlir":8:3)
  %zeros = graph.fill {value = 0.0} : tensor<1x2xf32> loc("steps.mlir":9:3)
  %last, %all = scf.for %i = %c0 to %t step %c1 iter_args(%h = %zeros, %rows = %x) -> (tensor<1x2xf32>, tensor<?x2xf32, #graph.dims<T>>) {
    graph.bind %i {size = _i} loc("steps.mlir":11:5)
    %input = graph.slice %x {start = [_i, 0], size = [1, 2]} : tensor<1x2xf32> loc("steps.mlir":12:5)
    %mixed = graph.matmul %h, %w : tensor<1x2xf32> loc("steps.mlir":13:5)
    %new = graph.add %mixed, %input : tensor<1x2xf32> loc("steps.mlir":14:5)
    %more = graph.update_slice %rows, %new {start = [_i, 0]} : tensor<?x2xf32, #graph.dims<T>> loc("steps.mlir":15:5)
    scf.yield %new, %more : tensor<1x2xf32>, tensor<?x2xf32, #graph.dims<T>> loc("steps.mlir":16:5)
  } loc("steps.mlir":10:3)
  %large = scf.while (%a = %last) : (tensor<1x2xf32>) -> tensor<1x2xf32> {
    %total = graph.sum %a : tensor<f32> loc("steps.mlir":19:5)
    %limit = graph.fill {value = 100.0} : tensor<f32> loc("steps.mlir":20:5)
    %small = graph.lt %total, %limit : tensor<i1> loc("steps.mlir":21:5)
    %go = graph.item %small : i1 loc("steps.mlir":22:5)
    scf.condition(%go) %a : tensor<1x2xf32> loc("steps.mlir":23:5)
  } do {
  ^bb0(%b: tensor<1x2xf32> loc(unknown)):
    %twice = graph.add %b, %b : tensor<1x2xf32> loc("steps.mlir":26:5)
    scf.yield %twice : tensor<1x2xf32> loc("steps.mlir":27:5)
  } loc("steps.mlir":18:3)
  %first = graph.iota : tensor<1xi64> loc("steps.mlir":29:3)
  %y = graph.scatter %all, %large, %first : tensor<?x2xf32, #graph.dims<T>> loc("steps.mlir":30:3)
  %n = graph.item %count : i64 loc("steps.mlir":31:3)
  graph.bind %n {size = _n} loc("steps.mlir":32:3)
  graph.require {constraint = _n, message = "the count is negative"} loc("steps.mlir":33:3)
  %fits = graph.holds {constraint = T - _n} : i1 loc("steps.mlir":34:3)
  %u = scf.if %fits -> (tensor<?x2xf32>) {
    %part = graph.slice %y {start = [0, 0], size = [_n, 2]} : tensor<?x2xf32, #graph.dims<_n>> loc("steps.mlir":36:5)
    %p = graph.forget_shape %part : tensor<?x2xf32> loc("steps.mlir":37:5)
    scf.yield %p : tensor<?x2xf32> loc("steps.mlir":38:5)
  } else {
    %q = graph.forget_shape %y : tensor<?x2xf32> loc("steps.mlir":40:5)
    scf.yield %q : tensor<?x2xf32> loc("steps.mlir":41:5)
  } loc("steps.mlir":35:3)
  %kept = graph.bind_shape %u : tensor<?x2xf32, #graph.dims<_m>> loc("steps.mlir":43:3)
  func.return %kept : tensor<?x2xf32, #graph.dims<_m>> loc("steps.mlir":44:3)
} loc("steps.mlir":4:1)
