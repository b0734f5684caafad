// RUN: fusec-opt %s -p reserve-growth | filecheck %s
// RUN: fusec-opt %s -p fuse | filecheck %s --check-prefix=FUSED

!open = tensor<?x8xf32>
!row = tensor<1x8xf32>

// The loop carries a buffer, and its length as that of an empty tensor.
// CHECK-LABEL: @appended(
// CHECK:       scf.for {{.*}} -> (tensor<?x8xf32>, tensor<?x0xi1>)
// CHECK:       scf.if
// CHECK:       graph.pad
// CHECK-NOT:   graph.concat
// CHECK:       graph.update_slice %{{.*}}, %row {start = [_n, 0]}
// CHECK:       graph.slice %{{.*}} {start = [0, 0], size = [_m, 8]}
// A step that has room copies nothing, and stores only its row.
// FUSED-LABEL: @appended(
// FUSED:       scf.if
// FUSED-NEXT:  graph.forget_shape
// FUSED-NEXT:  scf.yield
// FUSED:       graph.slice %{{.*}} {start = [_n, 0], size = [1, 8]}
// FUSED:       graph.assign
// FUSED-NOT:   graph.copy
// FUSED:       scf.yield
func.func @appended(%row: !row) -> tensor<?x8xf32, #graph.dims<_m>> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %first = graph.forget_shape %row : !open
  %last = scf.for %i = %c0 to %c9 step %c1 iter_args(%u = %first) -> (!open) {
    %a = graph.bind_shape %u : tensor<?x8xf32, #graph.dims<_n>>
    %b = graph.concat %a, %row
    %v = graph.forget_shape %b : !open
    scf.yield %v : !open
  }
  %y = graph.bind_shape %last : tensor<?x8xf32, #graph.dims<_m>>
  func.return %y : tensor<?x8xf32, #graph.dims<_m>>
}

// Near miss: each step drops a row as well, so the old rows move.
// CHECK-LABEL: @sliding(
// CHECK-NOT:   scf.if
// CHECK:       graph.concat
// FUSED-LABEL: @sliding(
func.func @sliding(%row: !row) -> tensor<?x8xf32, #graph.dims<_m>> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %first = graph.forget_shape %row : !open
  %last = scf.for %i = %c0 to %c9 step %c1 iter_args(%u = %first) -> (!open) {
    %a = graph.bind_shape %u : tensor<?x8xf32, #graph.dims<_n>>
    %rest = graph.slice %a {start = [1, 0], size = [_n - 1, 8]}
    %b = graph.concat %rest, %row, %row
    %v = graph.forget_shape %b : !open
    scf.yield %v : !open
  }
  %y = graph.bind_shape %last : tensor<?x8xf32, #graph.dims<_m>>
  func.return %y : tensor<?x8xf32, #graph.dims<_m>>
}
