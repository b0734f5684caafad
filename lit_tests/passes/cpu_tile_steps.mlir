// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},fuse{target=cpu},lower-to-loops{fused=true},cpu-tile-steps' | fusec-opt --split-input-file | filecheck %s

// A block of steps is two launches of one kernel, which alternates between two buffers.
// CHECK:       loop.kernel @tiled0
// CHECK-SAME:  time_tiled = true
// CHECK:       loop.for {var = _box.0
// CHECK:       loop.for {var = _step.0
// CHECK:       loop.nest
// CHECK:       loop.swap
// CHECK-LABEL: func.func @stencil
// CHECK:       scf.for
// CHECK:       kernel = "tiled0"
// CHECK:       kernel = "tiled0"
// CHECK-NOT:   scf.for
!line = tensor<1000000xf32>
func.func @stencil(%x: !line) -> !line {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 999 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%u = %x) -> (!line) {
    %left = graph.slice %u {start = [0], size = [999998]}
    %right = graph.slice %u {start = [2], size = [999998]}
    %sum = graph.add %left, %right
    %new = graph.update_slice %u, %sum {start = [1]}
    scf.yield %new : !line
  }
  func.return %y : !line
}

// -----

// Elementwise steps work in place, and their tiles do not lean, so a block is one launch.
// CHECK:       loop.kernel @tiled0
// CHECK-NOT:   loop.swap
// CHECK-LABEL: func.func @elementwise
// CHECK:       kernel = "tiled0"
// CHECK-NOT:   kernel = "tiled0"
!grid = tensor<1000x1000xf32>
func.func @elementwise(%x: !grid) -> !grid {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 99 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%z = %x) -> (!grid) {
    %square = graph.mul %z, %z
    %new = graph.add %square, %x
    scf.yield %new : !grid
  }
  func.return %y : !grid
}

// -----

// Where only the call knows the size, the plain loop remains for small ones.
// CHECK-LABEL: func.func @any_size
// CHECK:       host.define {size = _margin0
// CHECK:       scf.for
// CHECK:       kernel = "tiled0"
// CHECK:       scf.for
// CHECK:       kernel = "kernel{{.*}}"
!line = tensor<?xf32, #graph.dims<N>>
func.func @any_size(%x: !line) -> !line {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 99 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%z = %x) -> (!line) {
    %new = graph.mul %z, %z
    scf.yield %new : !line
  }
  func.return %y : !line
}

// -----

// A reversed read lies at no fixed distance, a sum needs the whole grid, and a small grid gains
// nothing.
// CHECK-NOT:   time_tiled
// CHECK-LABEL: func.func @near_misses
!line = tensor<1000000xf32>
!short = tensor<100xf32>
func.func @near_misses(%x: !line, %s: !short) -> (!line, !short) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 99 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%u = %x) -> (!line) {
    %back = graph.slice %u {start = [999999], size = [1000000], step = [-1]}
    %new = graph.sub %u, %back
    scf.yield %new : !line
  }
  %z = scf.for %i = %c0 to %n step %c1 iter_args(%u = %y) -> (!line) {
    %total = graph.sum %u
    %new = graph.div %u, %total
    scf.yield %new : !line
  }
  %t = scf.for %i = %c0 to %n step %c1 iter_args(%u = %s) -> (!short) {
    %new = graph.mul %u, %u
    scf.yield %new : !short
  }
  func.return %z, %t : !line, !short
}
