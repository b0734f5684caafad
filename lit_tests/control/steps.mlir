// RUN: fusec-opt %s -p 'bind-positions,save-parts,form-segments,bufferize{lend_arguments=true}' | filecheck %s

!all = tensor<1000xf32>
!one = tensor<1xf32>

// The loop is lent its argument. The element that outlives the inner loop is saved, not the tensor.
// CHECK-LABEL: @in_place(
// CHECK:       %[[OWN:.*]] = graph.fence %x {lends = true}
// CHECK:       iter_args(%a = %[[OWN]])
// CHECK:       graph.copy {{.*}} : tensor<1xf32>
// CHECK-NEXT:  iter_args(%b = %a)
// CHECK-NOT:   graph.copy
// CHECK-NOT:   graph.assign %x
// CHECK:       func.return
func.func @in_place(%x: !all) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %old = graph.slice %a {start = [_i], size = [1]}
    %c = scf.for %j = %c0 to %c9 step %c1 iter_args(%b = %a) -> (!all) {
      graph.bind %j {size = _j}
      %new = graph.update_slice %b, %old {start = [_i + 2*_j]}
      scf.yield %new : !all
    }
    scf.yield %c : !all
  }
  graph.assign %x, %y
  func.return
}

// A check follows the loop, so that works on a copy.
// CHECK-LABEL: @may_fail(
// CHECK-NOT:   lends
// CHECK:       graph.copy %x
// CHECK:       graph.assign %x
func.func @may_fail(%x: !all, %v: !one) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %b = graph.update_slice %a, %v {start = [_i]}
    scf.yield %b : !all
  }
  %bad = graph.ne %y, %y
  %checked = graph.check %bad {message = "not a number"}
  graph.assign %x, %y
  func.return
}

// A stencil fills a new tensor, and the boundary is then stored in that.
// CHECK-LABEL: @stencil(
// CHECK:       %[[NEW:.*]] = graph.update_slice %a
// CHECK-NEXT:  %[[COPY:.*]] = graph.copy %[[NEW]]
// CHECK-NEXT:  %[[OWN:.*]] = graph.fence %[[COPY]]
// CHECK:       graph.slice %[[OWN]] {start = [1], size = [1]}
// CHECK:       graph.assign
func.func @stencil(%x: !all) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    %right = graph.slice %a {start = [2], size = [998]}
    %b = graph.update_slice %a, %right {start = [1]}
    %edge = graph.slice %b {start = [1], size = [1]}
    %c = graph.update_slice %b, %edge {start = [0]}
    scf.yield %c : !all
  }
  func.return %y : !all
}

// A fixed position becomes a size. One that each step reads anew does not.
// CHECK-LABEL: @source(
// CHECK:       graph.bind {{.*}} {size = _n0}
// CHECK:       scf.for
// CHECK:       graph.slice {{.*}} {start = [min(999, _n0)], size = [1]}
// CHECK:       graph.assign_at
func.func @source(%x: !all, %v: !one, %at: tensor<1xi64>, %path: tensor<9xi64>) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %b = graph.mul %a, %a
    %c = graph.scatter %b, %v, %at {unchecked = true}
    %next = graph.slice %path {start = [_i], size = [1]}
    %d = graph.scatter %c, %v, %next {unchecked = true}
    scf.yield %d : !all
  }
  func.return %y : !all
}
