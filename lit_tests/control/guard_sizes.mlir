// RUN: fusec-opt %s --pass-pipeline=guard-sizes,guard-sizes | filecheck %s

!vector = tensor<?xf32, #graph.dims<N>>

// The program's own check comes first, and nothing is checked twice.
// CHECK-LABEL: @bound(
// CHECK:       graph.bind
// CHECK-NEXT:  graph.require {constraint = _n, message = "no negative offsets"}
// CHECK-NEXT:  graph.require {constraint = N - _n - 1, message = "graph.slice: [2]
// CHECK-NEXT:  graph.require {constraint = N - _n - 2, message = "graph.slice: [2]
// CHECK-NEXT:  graph.slice
func.func @bound(%x: !vector, %k: tensor<i64>) -> tensor<2xf32> {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  graph.require {constraint = _n, message = "no negative offsets"}
  %y = graph.slice %x {start = [_n], size = [2]}
  func.return %y : tensor<2xf32>
}

// A branch checks its own constraints, since it may not run. The arguments decide the others.
// CHECK-LABEL: @conditional(
// CHECK-NOT:   graph.require
// CHECK:       scf.if
// CHECK-NEXT:  graph.require {constraint = N - 8,
// CHECK-NOT:   graph.require
func.func @conditional(%x: !vector) -> tensor<1xf32> {
  %second = graph.slice %x {start = [1], size = [1]}
  %is_long = graph.holds {constraint = N - 4} : i1
  %y = scf.if %is_long -> (tensor<1xf32>) {
    %eighth = graph.slice %x {start = [7], size = [1]}
    scf.yield %eighth : tensor<1xf32>
  } else {
    scf.yield %second : tensor<1xf32>
  }
  func.return %y : tensor<1xf32>
}
