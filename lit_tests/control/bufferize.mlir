// RUN: fusec-opt %s --pass-pipeline=bufferize | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=form-segments,bufferize,fuse-regions,lower-to-loops | filecheck %s --check-prefix=HOST

!all = tensor<1000x64xf32>
!row = tensor<1x64xf32>

// The loop gets one copy, writes a row of it at each step, and the function returns that copy.
// CHECK-LABEL: @carried(
// CHECK:       %[[OWN:.*]] = graph.copy %x
// CHECK:       iter_args(%a = %[[OWN]])
// CHECK:       %[[ROW:.*]] = graph.slice %a {start = [_i, 0], size = [1, 64]}
// CHECK-NEXT:  graph.assign %[[ROW]], %v
// CHECK-NEXT:  %[[NEW:.*]] = graph.fence %a
// CHECK-NEXT:  scf.yield %[[NEW]]
// HOST-LABEL:  @carried(
// HOST:        %[[OWN:.*]] = host.alloc
// HOST:        scf.for %i = %c0 to %c9 step %c1 {
// HOST-NOT:    host.alloc
// HOST:        func.return %[[OWN]]
func.func @carried(%x: !all, %v: !row) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %b = graph.update_slice %a, %v {start = [_i, 0]}
    scf.yield %b : !all
  }
  func.return %y : !all
}

// The reshapes around an update cancel, so the loop still keeps its tensor.
// HOST-LABEL:  @through_a_reshape(
// HOST:        scf.for %i = %c0 to %c9 step %c1 {
// HOST-NOT:    host.alloc
// HOST:        func.return
func.func @through_a_reshape(%x: !all, %v: tensor<3xf32>) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %flat = graph.reshape %a : tensor<64000xf32>
    %updated = graph.update_slice %flat, %v {start = [_i]}
    %b = graph.reshape %updated : !all
    scf.yield %b : !all
  }
  func.return %y : !all
}

// Both caches are updated where they lie, behind one fence, and are then read.
// CHECK-LABEL: @caches(
// CHECK-NOT:   graph.copy
// CHECK:       graph.check
// CHECK:       graph.assign_at %k
// CHECK:       graph.assign %{{.*}}, %new
// CHECK-NEXT:  %[[K:.*]], %[[V:.*]] = graph.fence %k, %v
// CHECK-NEXT:  graph.mul %[[K]], %[[V]]
// CHECK-NEXT:  graph.sum
// CHECK-NEXT:  func.return
func.func @caches(%k: !all, %v: !all, %new: !row, %at: tensor<1xi64>) -> tensor<f32> {
  %k2 = graph.scatter %k, %new, %at
  %v2 = graph.update_slice %v, %new {start = [7, 0]}
  graph.assign %k, %k2
  graph.assign %v, %v2
  %both = graph.mul %k2, %v2
  %total = graph.sum %both
  func.return %total : tensor<f32>
}

// A swap keeps the one row that it reads after the first store.
// CHECK-LABEL: @swap(
// CHECK:       graph.copy %{{.*}} : tensor<1x64xf32>
// CHECK-NOT:   graph.copy
// CHECK:       graph.fence
// CHECK-NOT:   graph.update_slice
// CHECK:       graph.fence
func.func @swap(%x: !all) {
  %a = graph.slice %x {start = [3, 0], size = [1, 64]}
  %b = graph.slice %x {start = [5, 0], size = [1, 64]}
  %once = graph.update_slice %x, %b {start = [3, 0]}
  %twice = graph.update_slice %once, %a {start = [5, 0]}
  graph.assign %x, %twice
  func.return
}

// An update of a slice that is then put back is one store, through the slice.
// CHECK-LABEL: @nested(
// CHECK-NOT:   graph.copy
// CHECK:       graph.assign_at
// CHECK-NOT:   graph.assign
// CHECK:       func.return
// HOST-LABEL:  @nested(
// HOST-NOT:    host.alloc {{.*}}x64xf32>
// HOST:        func.return
func.func @nested(%x: tensor<4x1000x64xf32>, %new: !row, %at: tensor<1xi64>) {
  %part = graph.slice %x {start = [2, 0, 0], size = [1, 1000, 64]}
  %layer = graph.reshape %part : !all
  %updated = graph.scatter %layer, %new, %at
  %back = graph.reshape %updated : tensor<1x1000x64xf32>
  %y = graph.update_slice %x, %back {start = [2, 0, 0]}
  graph.assign %x, %y
  func.return
}

// The caller must not see an update of an argument that is not assigned.
// CHECK-LABEL: @not_assigned(
// CHECK:       %[[COPY:.*]] = graph.copy %x
// CHECK-NEXT:  %[[OWN:.*]] = graph.fence %[[COPY]]
// CHECK:       graph.assign_at %[[OWN]]
func.func @not_assigned(%x: !all, %new: !row, %at: tensor<1xi64>) -> !all {
  %y = graph.scatter %x, %new, %at
  func.return %y : !all
}

// The updates and their positions are computed in the loop that stores them.
// HOST-LABEL:  @counts(
// HOST-NOT:    host.alloc {{.*}}tensor<100000x
// HOST:        func.return
func.func @counts(%ids: tensor<100000xi32>) -> tensor<256xf32> {
  %zeros = graph.fill {value = 0.0} : tensor<256xf32>
  %ones = graph.fill {value = 1.0} : tensor<100000xf32>
  %y = graph.scatter %zeros, %ones, %ids {combine = "add"}
  func.return %y : tensor<256xf32>
}

// All of the old value is read together with the new one.
// CHECK-LABEL: @still_needed(
// CHECK-NOT:   graph.fence
// CHECK:       func.return
func.func @still_needed(%x: !all, %new: !row) -> !all {
  %y = graph.update_slice %x, %new {start = [7, 0]}
  graph.assign %x, %y
  %change = graph.sub %y, %x
  func.return %change : !all
}

// A check whose result is used cannot wait for the store to be undone.
// CHECK-LABEL: @checked_afterwards(
// CHECK-NOT:   graph.fence
// CHECK:       func.return
func.func @checked_afterwards(%x: !all, %new: !row) -> tensor<i1> {
  %y = graph.update_slice %x, %new {start = [7, 0]}
  graph.assign %x, %y
  %bad = graph.is_nan %y
  %0 = graph.check %bad {message = "not a number"}
  func.return %0 : tensor<i1>
}

// The second loop takes over the first one's result. The third needs a copy, as its body reads it.
// CHECK-LABEL: @handed_on(
// CHECK:       %first = scf.for
// CHECK:       %second = scf.for {{.*}} = %first)
// CHECK:       %[[COPY:.*]] = graph.copy %second
// CHECK-NEXT:  %third = scf.for {{.*}} = %[[COPY]])
func.func @handed_on(%x: !all) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = scf.for %i = %c0 to %c1 step %c1 iter_args(%a = %x) -> (!all) {
    scf.yield %a : !all
  }
  %second = scf.for %i = %c0 to %c1 step %c1 iter_args(%a = %first) -> (!all) {
    scf.yield %a : !all
  }
  %third = scf.for %i = %c0 to %c1 step %c1 iter_args(%a = %second) -> (!all) {
    %b = graph.add %a, %second
    scf.yield %b : !all
  }
  func.return %third : !all
}

// The gather's check depends on the store, so the store is undone before that check fails.
// CHECK-LABEL: @undone(
// CHECK:       %[[OLD:.*]] = graph.copy
// CHECK:       graph.assign
// CHECK:       graph.fence %x
// CHECK:       %[[BAD:.*]] = graph.any_of
// CHECK:       graph.select %[[BAD]], %[[OLD]]
// CHECK:       graph.fence
// CHECK-NEXT:  graph.check %[[BAD]]
// CHECK-NEXT:  func.return
func.func @undone(%x: tensor<100000xi64>, %v: tensor<2xi64>) -> tensor<2xi64> {
  %y = graph.update_slice %x, %v {start = [1]}
  %at = graph.slice %y {start = [0], size = [2]}
  %found = graph.gather %y, %at
  graph.assign %x, %y
  func.return %found : tensor<2xi64>
}

// A small argument is written after the check instead.
// CHECK-LABEL: @too_small_to_undo(
// CHECK-NOT:   graph.fence
// CHECK:       func.return
func.func @too_small_to_undo(%x: tensor<1000xi64>, %v: tensor<2xi64>) -> tensor<2xi64> {
  %y = graph.update_slice %x, %v {start = [1]}
  %at = graph.slice %y {start = [0], size = [2]}
  %found = graph.gather %y, %at
  graph.assign %x, %y
  func.return %found : tensor<2xi64>
}

// A new cache is laid out as it is returned, so it is not copied once more.
// CHECK-LABEL: @new_cache(
// CHECK:       graph.copy {{.*}} : tensor<3x1000x64xf32>
// CHECK:       graph.assign_at
// CHECK-NOT:   graph.copy
// CHECK:       func.return
func.func @new_cache(%rows: tensor<9x3x64xf32>, %at: tensor<9xi64>) -> tensor<3x1000x64xf32> {
  %zeros = graph.fill {value = 0.0} : tensor<1000x3x64xf32>
  %y = graph.scatter %zeros, %rows, %at
  %back = graph.transpose %y {permutation = [1, 0, 2]}
  %cache = graph.copy %back {order = [0, 1, 2]}
  func.return %cache : tensor<3x1000x64xf32>
}

// Rows that the transpose would turn into columns are stored as rows.
// CHECK-LABEL: @rows_stay_contiguous(
// CHECK:       graph.copy {{.*}} : tensor<1000x64xf32>
// CHECK:       graph.assign_at
// CHECK:       graph.copy {{.*}} : tensor<64x1000xf32>
func.func @rows_stay_contiguous(%rows: tensor<9x64xf32>, %at: tensor<9xi64>) -> tensor<64x1000xf32> {
  %zeros = graph.fill {value = 0.0} : !all
  %y = graph.scatter %zeros, %rows, %at
  %back = graph.transpose %y {permutation = [1, 0]}
  %copy = graph.copy %back {order = [0, 1]}
  func.return %copy : tensor<64x1000xf32>
}
