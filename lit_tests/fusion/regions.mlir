// RUN: fusec-opt %s --pass-pipeline=fuse | filecheck %s

!rows = tensor<?x1000xf32, #graph.dims<N>>
!row = tensor<1000xf32>
!square = tensor<500x500xf32>

// CHECK-LABEL: @diamond(
// CHECK-NEXT:  %s, %y = fusion.region
// CHECK-NOT:   fusion.region
func.func @diamond(%x: !rows) -> (!rows, !rows) {
  %s = nn.sigmoid %x
  %y = graph.mul %x, %s
  func.return %y, %s : !rows, !rows
}

// CHECK-LABEL: @through_movement(
// CHECK-NEXT:  fusion.region
// CHECK-NOT:   fusion.region
func.func @through_movement(%x: !square, %i: tensor<7xi32>) -> tensor<7x1002xf32> {
  %e = graph.neg %x
  %t = graph.transpose %e {permutation = [1, 0]}
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %p = graph.pad %t, %zero {before = [0, 1], after = [0, 1]}
  %c = graph.concat %p, %x {axis = 1}
  %g = graph.gather %c, %i
  %y = graph.abs %g
  func.return %y : tensor<7x1002xf32>
}

// CHECK-LABEL: @chain_of_reductions(
// CHECK-NEXT:  fusion.region
// CHECK-NOT:   fusion.region
func.func @chain_of_reductions(%x: !rows, %gamma: !row) -> !rows {
  %n = nn.layer_norm %x, %gamma
  %y = nn.softmax %n
  func.return %y : !rows
}

// CHECK-LABEL: @row_and_column(
// CHECK-NEXT:  %r, %c = fusion.region
// CHECK-NOT:   fusion.region
func.func @row_and_column(%x: !square) -> (tensor<500xf32>, tensor<500xf32>) {
  %r = graph.sum %x {axes = [1]}
  %c = graph.max %x {axes = [0]}
  func.return %r, %c : tensor<500xf32>, tensor<500xf32>
}

// CHECK-LABEL: @independent(
// CHECK-NEXT:  %p, %q = fusion.region
// CHECK-NOT:   fusion.region
func.func @independent(%x: !rows, %v: !row) -> (!rows, !row) {
  %p = graph.exp %x
  %q = graph.neg %v
  func.return %p, %q : !rows, !row
}

// The cheap difference is computed in both kernels rather than stored.
// CHECK-LABEL: @whole_tensor_reduction(
// CHECK-NEXT:  %total = fusion.region {stored = ["its reader needs elements from all over it, so it must be finished first"]}
// CHECK-NEXT:    graph.sub
// CHECK:       %y = fusion.region
// CHECK-NEXT:    graph.sub
func.func @whole_tensor_reduction(%a: !rows, %b: !rows) -> !rows {
  %d = graph.sub %a, %b
  %total = graph.sum %d
  %y = graph.div %d, %total
  func.return %y : !rows
}

// CHECK-LABEL: @tall_columns(
// CHECK-NEXT:  fusion.region {stored = ["each element is read all over the next kernel, so it must be finished first"]}
// CHECK:       fusion.region
func.func @tall_columns(%x: !rows) -> !rows {
  %m = graph.mean %x {axes = [0]}
  %y = graph.sub %x, %m
  func.return %y : !rows
}

// The exponential feeds the result both directly and through a kernel that cannot join it.
// CHECK-LABEL: @cycle(
// CHECK-NEXT:  fusion.region
// CHECK:         graph.exp
// CHECK:       graph.barrier
// CHECK-NEXT:  fusion.region
// CHECK-NEXT:    graph.add
func.func @cycle(%x: !square) -> !square {
  %e = graph.exp %x
  %b = graph.barrier %e
  %y = graph.add %e, %b
  func.return %y : !square
}

// Both sides of an update in place share a kernel, unless it reads what it would overwrite.
// CHECK-LABEL: @in_place(
// CHECK-NEXT:  fusion.region do {
// CHECK-NEXT:    graph.add
// CHECK-NEXT:    graph.assign
func.func @in_place(%x: !rows, %g: !rows) {
  %new = graph.add %x, %g
  graph.assign %x, %new
  func.return
}

// CHECK-LABEL: @reads_ahead(
// CHECK-NEXT:  %new = fusion.region
// CHECK:       fusion.region do {
// CHECK-NEXT:    graph.assign %x, %new
func.func @reads_ahead(%x: !square) {
  %flipped = graph.flip %x {axes = [0, 1]}
  %new = graph.add %x, %flipped
  graph.assign %x, %new
  func.return
}
