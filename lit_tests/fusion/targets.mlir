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

// -----

// A library's invariant call leaves the loop, and so does the copy of an operand that it cannot read.
// GPU-LABEL: func.func @library
// GPU-DAG:     graph.matmul %a, %a
// GPU-DAG:     graph.slice %w
// GPU:         scf.for
// GPU-NOT:       graph.slice
// GPU:           graph.matmul %h,
// GPU-NOT:       graph.matmul
!square = tensor<64x64xf32>
func.func @library(%a: !square, %w: tensor<64x128xf32>) -> !square {
  %0 = graph.size {value = 0} : i64
  %1 = graph.size {value = 1} : i64
  %steps = graph.size {value = 50} : i64
  %last = scf.for %i = %0 to %steps step %1 iter_args(%h = %a) -> (!square) : i64 {
    %even = graph.slice %w {start = [0, 0], size = [64, 64], step = [1, 2]}
    %product = graph.matmul %h, %even attributes {placement = "library"}
    %bias = graph.matmul %a, %a attributes {placement = "library"}
    %next = graph.add %product, %bias
    scf.yield %next : !square
  }
  func.return %last : !square
}
