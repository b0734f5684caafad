// RUN: fusec-opt %s --split-input-file -p 'fuse{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: fusec-opt %s --split-input-file -p 'fuse{target=cuda}' | filecheck %s --check-prefix=GPU

// A matrix that no step changes is packed before the loop, even for one row.
// CPU-LABEL: func.func @invariant
// CPU:         graph.copy {{.*}} {order = [0, 1, 2, 3]}
// CPU:         scf.for
// CPU-NOT:       order = [0, 1, 2, 3]
// CPU:           graph.contract {{.*}} lanes =
// GPU-LABEL: func.func @invariant
// GPU-NOT:     graph.contract
!row = tensor<1x256xf32>
func.func @invariant(%first: !row, %w: tensor<256x256xf32>) -> !row {
  %0 = graph.size {value = 0} : i64
  %1 = graph.size {value = 1} : i64
  %steps = graph.size {value = 50} : i64
  %last = scf.for %i = %0 to %steps step %1 iter_args(%h = %first) -> (!row) : i64 {
    %next = graph.matmul %h, %w
    scf.yield %next : !row
  }
  func.return %last : !row
}

// -----

// A matrix that changes is read only once, so one row by it is a plain sum.
// CPU-LABEL: func.func @carried
// CPU-NOT:     graph.contract
// CPU:         func.return
!square = tensor<256x256xf32>
func.func @carried(%row: tensor<1x256xf32>, %first: !square) -> !square {
  %0 = graph.size {value = 0} : i64
  %1 = graph.size {value = 1} : i64
  %steps = graph.size {value = 50} : i64
  %last = scf.for %i = %0 to %steps step %1 iter_args(%w = %first) -> (!square) : i64 {
    %product = graph.matmul %row, %w
    %next = graph.add %w, %product
    scf.yield %next : !square
  }
  func.return %last : !square
}

// -----

// What makes the second operand is computed as it is packed, in the first wave of the same kernel.
// CPU-LABEL: func.func @prologue
// CPU-NEXT:    fusion.region
// CPU-NOT:     fusion.region
// CPU:           graph.exp %b : tensor
// CPU-NOT:     fusion.region
// CPU:           graph.contract {{.*}} #fusion.plan<{wave = 1,
!square = tensor<256x256xf32>
func.func @prologue(%a: !square, %b: !square) -> !square {
  %e = graph.exp %b
  %c = graph.matmul %a, %e
  func.return %c : !square
}
