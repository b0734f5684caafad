// RUN: fusec-opt %s --split-input-file -p fuse | filecheck %s --check-prefix=FUSED
// RUN: fusec-opt %s --split-input-file -p 'fuse,lower-to-cpu{vector-bits=256}' > %t
// RUN: filecheck %s --check-prefix=VECTOR < %t
// RUN: fusec-opt %t --split-input-file > %t.again
// RUN: fusec-opt %s --split-input-file -p 'fuse,schedule-for-cpu{vector-bits=256}' | filecheck %s --check-prefix=TILED

// A bias, a residual and an activation are the epilogue. Six rows of totals stay in registers.
// FUSED-LABEL:    func.func @epilogue
// FUSED:          fusion.region
// FUSED:            graph.contract
// FUSED-NOT:      fusion.region
// FUSED:            graph.maximum
// VECTOR-COUNT-6: math.fma {{.*}} : vector<16xf32>
// VECTOR-LABEL:   func.func @epilogue
!y = tensor<600x512xf32>
func.func @epilogue(%x: tensor<600x300xf32>, %w: tensor<300x512xf32>, %b: tensor<512xf32>, %r: !y) -> !y {
  %p = graph.matmul %x, %w
  %q = graph.add %p, %b
  %s = graph.add %q, %r
  %y = nn.relu %s
  func.return %y : !y
}

// -----

// Attention is one kernel. Only its packed keys and values, and its result, are allocated.
// FUSED-LABEL:  func.func @attention
// FUSED:        fusion.region
// FUSED:          graph.contract
// FUSED-NOT:    fusion.region
// FUSED:          graph.contract
// VECTOR-LABEL: func.func @attention
// VECTOR-NOT:   host.alloc {{.*}}500x500
!t = tensor<4x500x32xf32>
func.func @attention(%q: !t, %k: !t, %v: !t, %mask: tensor<500x500xf32>) -> !t {
  %turned = graph.transpose %k {permutation = [0, 2, 1]}
  %scores = graph.matmul %q, %turned
  %masked = graph.add %scores, %mask
  %weights = nn.softmax %masked
  %y = graph.matmul %weights, %v
  func.return %y : !t
}

// -----

// Near miss: a softmax down the columns needs every row of scores.
// FUSED-LABEL:  func.func @across_rows
// FUSED:        stored = ["a contraction is tiled by rows
// VECTOR-LABEL: func.func @across_rows
// VECTOR:       host.alloc {{.*}}500x500
!t = tensor<4x500x32xf32>
func.func @across_rows(%q: !t, %k: tensor<4x32x500xf32>, %v: !t) -> !t {
  %scores = graph.matmul %q, %k
  %weights = nn.softmax %scores {axis = 1}
  %y = graph.matmul %weights, %v
  func.return %y : !t
}

// -----

// Near miss: two large products stay apart.
// FUSED-LABEL:  func.func @chain
// FUSED:        stored = ["every few rows would read the whole of a contraction's other operand"]
// VECTOR-LABEL: func.func @chain
!t = tensor<512x512xf32>
func.func @chain(%x: !t, %a: !t, %b: !t) -> !t {
  %h = graph.matmul %x, %a
  %y = graph.matmul %h, %b
  func.return %y : !t
}

// -----

// Near miss: with one column, nothing is used again, so a small product is a plain sum.
// FUSED-LABEL:  func.func @thin
// FUSED-NOT:    graph.contract
// FUSED:        graph.sum
// VECTOR-LABEL: func.func @thin
func.func @thin(%x: tensor<48x512xf32>, %v: tensor<512x1xf32>) -> tensor<48x1xf32> {
  %y = graph.matmul %x, %v
  func.return %y : tensor<48x1xf32>
}

// -----

// A matrix that outgrows a core's cache is read by tiles of dot products, which prefetch it.
// FUSED-LABEL:  func.func @matrix_by_vector
// FUSED:        graph.contract
// VECTOR-LABEL: func.func @matrix_by_vector
func.func @matrix_by_vector(%x: tensor<512x512xf32>, %v: tensor<512x1xf32>) -> tensor<512x1xf32> {
  %y = graph.matmul %x, %v
  func.return %y : tensor<512x1xf32>
}

// -----

// Channels stay last from one convolution to the next, whatever the order of the axes.
// FUSED-LABEL:  func.func @channels_last
// VECTOR-LABEL: func.func @channels_last
// VECTOR:       host.alloc {strides = [{{.*}}, 1, 1024, 32]} : tensor<2x32x32x32xf32>
!x = tensor<2x32x30x30xf32>
func.func @channels_last(%x: !x, %a: tensor<32x32x1x1xf32>, %b: tensor<32x32x3x3xf32>) -> !x {
  %h = nn.conv %x, %a
  %r = nn.relu %h
  %y = nn.conv %r, %b {before = [1, 1], after = [1, 1]}
  func.return %y : !x
}

// -----

// An epilogue shares rows that a reshape has made of three axes.
// FUSED-LABEL:  func.func @rows_of_three_axes
// FUSED:          graph.contract
// FUSED-NOT:    fusion.region
// FUSED:          graph.maximum
// VECTOR-LABEL: func.func @rows_of_three_axes
!rows = tensor<600x64xf32>
!y = tensor<2x10x30x64xf32>
func.func @rows_of_three_axes(%x: tensor<2x10x30x48xf32>, %w: tensor<48x64xf32>, %b: tensor<64xf32>) -> (!rows, !y) {
  %flat = graph.reshape %x : tensor<600x48xf32>
  %p = graph.matmul %flat, %w
  %q = graph.add %p, %b
  %image = graph.reshape %q : !y
  %y = nn.relu %image
  func.return %q, %y : !rows, !y
}

// -----

// A computed first operand whose terms lie far apart is transposed.
// FUSED-LABEL:  func.func @transposed_operand
// VECTOR-LABEL: func.func @transposed_operand
// VECTOR:       host.alloc {strides = [300, 300, 1]} : tensor<1024x1x300xf32>
func.func @transposed_operand(%x: tensor<300x1024xf32>, %w: tensor<300x256xf32>) -> tensor<1024x256xf32> {
  %e = graph.exp %x
  %t = graph.transpose %e {permutation = [1, 0]}
  %y = graph.matmul %t, %w
  func.return %y : tensor<1024x256xf32>
}

// -----

// Near miss: too few columns would read the copy.
// FUSED-LABEL:  func.func @not_turned
// VECTOR-LABEL: func.func @not_turned
// VECTOR-NOT:   tensor<1024x1x300xf32>
func.func @not_turned(%x: tensor<300x1024xf32>, %w: tensor<300x32xf32>) -> tensor<1024x32xf32> {
  %e = graph.exp %x
  %t = graph.transpose %e {permutation = [1, 0]}
  %y = graph.matmul %t, %w
  func.return %y : tensor<1024x32xf32>
}

// -----

// An image with its channels first is transposed beneath its windows, which are never spelt out.
// FUSED-LABEL:  func.func @transposed_operand_image
// VECTOR-LABEL: func.func @transposed_operand_image
// VECTOR:       host.alloc {strides = [{{.*}}, 1, 512, 32]} : tensor<2x32x16x16xf32>
func.func @transposed_operand_image(%x: tensor<2x32x16x16xf32>, %w: tensor<64x32x3x3xf32>) -> tensor<2x64x14x14xf32> {
  %y = nn.conv %x, %w
  func.return %y : tensor<2x64x14x14xf32>
}

// -----

// A few rows do not pay for a packed copy, so they read the matrix in passes of four terms.
// FUSED-LABEL: func.func @few_rows
// TILED:       pass_terms = 4}
// TILED-NOT:   loop.kernel
// TILED:       func.func @few_rows
func.func @few_rows(%x: tensor<4x2048xf32>, %w: tensor<2048x4096xf32>) -> tensor<4x4096xf32> {
  %y = graph.matmul %x, %w
  func.return %y : tensor<4x4096xf32>
}

// -----

// Four rows of a matrix share each load of a vector.
// FUSED-LABEL: func.func @by_a_vector
// TILED:       [i2, 900], [i3, 4]], vector = i2, unroll = [i3]}
// TILED:       func.func @by_a_vector
func.func @by_a_vector(%w: tensor<33x900xf32>, %x: tensor<900x1xf32>) -> tensor<33x1xf32> {
  %y = graph.matmul %w, %x
  func.return %y : tensor<33x1xf32>
}
