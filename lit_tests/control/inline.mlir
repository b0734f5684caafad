// RUN: fusec-opt %s --split-input-file --pass-pipeline=inline-calls | filecheck %s

// Each call passes its own sizes, and the sizes that the callee binds get new names.
// CHECK-NOT:   @prefix_sum
// CHECK-LABEL: @main(
// CHECK:       graph.bind %{{.*}} {size = _n_0}
// CHECK:       graph.slice %x {start = [0], size = [min(2*M, _n_0)]}
// CHECK:       graph.bind %{{.*}} {size = _n_1}
// CHECK:       graph.slice %y {start = [0], size = [min(5, _n_1)]}
// CHECK-NOT:   func.call
func.func @prefix_sum(%v: tensor<?xf32, #graph.dims<N>>, %k: tensor<i64>) -> tensor<f32> {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  %part = graph.slice %v {start = [0], size = [min(_n, N)]}
  %total = graph.sum %part
  func.return %total : tensor<f32>
}

!even = tensor<?xf32, #graph.dims<2*M>>
func.func @main(%x: !even, %y: tensor<5xf32>, %k: tensor<i64>) -> tensor<f32> {
  %a = func.call @prefix_sum(%x, %k) : (!even, tensor<i64>) -> tensor<f32>
  %b = func.call @prefix_sum(%y, %k) : (tensor<5xf32>, tensor<i64>) -> tensor<f32>
  %c = graph.add %a, %b
  func.return %c : tensor<f32>
}
