// RUN: fusec-opt %s --split-input-file -p 'fuse,schedule-for-cpu{vector-bits=512}' | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'fuse,lower-to-cpu{vector-bits=512}' | filecheck %s --check-prefix=VECTOR

// Three channels are padded a line at a time, and with so few terms the lines stay apart.
// CHECK:       loop.nest {loops = [{{.*}}, 126]]
// CHECK:       loop.nest {loops = [[{{.*}}], [{{i[0-9]+}}, 40], [{{i[0-9]+}}, 3], [{{i[0-9]+}}, 9], [{{i[0-9]+}}, 24]], height
// CHECK-LABEL: func.func @stem
// Two rows share the register of the last 8 columns.
// VECTOR:       vector.shuffle {{.*}} [0, 1, 2, 3, 4, 5, 6, 7, 24, 25, 26, 27, 28, 29, 30, 31]
// VECTOR-LABEL: func.func @stem
func.func @stem(%x: tensor<2x3x20x40xf32>, %w: tensor<24x3x3x3xf32>) -> tensor<2x24x20x40xf32> attributes {graph.strides = #graph.literal<[[2400, 1, 120, 3], [27, 9, 3, 1]]>} {
  %y = nn.conv %x, %w {before = [1, 1], after = [1, 1]}
  func.return %y : tensor<2x24x20x40xf32>
}

// -----

// Whole registers of channels need none of that, and many terms hide the divisions.
// CHECK:       loop.nest {loops = [{{.*}}[{{i[0-9]+}}, 64]], vector
// CHECK:       [i1, 100], [i2, 3], [i3, 192], [i4, 25]], height
// CHECK-LABEL: func.func @wide
// VECTOR-NOT:   [0, 1, 2, 3, 4, 5, 6, 7, 24, 25, 26, 27, 28, 29, 30, 31]
// VECTOR-LABEL: func.func @wide
func.func @wide(%x: tensor<2x64x20x40xf32>, %w: tensor<25x64x3x3xf32>) -> tensor<2x25x20x40xf32> attributes {graph.strides = #graph.literal<[[51200, 1, 2560, 64], [576, 9, 3, 1]]>} {
  %y = nn.conv %x, %w {before = [1, 1], after = [1, 1]}
  func.return %y : tensor<2x25x20x40xf32>
}

// -----

// Each of a tile's taps reads a line of its own, so a block has 4 of the 16 lines of pixels, and
// the next block of x is prefetched as well as that of dy.
// CHECK-LABEL:  func.func @weight_gradient
// VECTOR:       loop.for {var = {{i[0-9]+}}.block, stop = 4}
// VECTOR:       loop.prefetch %[[FIRST:[0-9]+]][{{.*}}floordiv
// VECTOR:       loop.load %[[FIRST]][{{.*}} : f32
// VECTOR-LABEL: func.func @weight_gradient
func.func @weight_gradient(%dy: tensor<2x64x16x16xf32>, %x: tensor<2x128x32x32xf32>, %w: tensor<64x128x3x3xf32>) -> tensor<64x128x3x3xf32> attributes {graph.strides = #graph.literal<[[16384, 1, 1024, 64], [131072, 1, 4096, 128], [1152, 9, 3, 1]]>} {
  %dw = nn.conv_weight_grad %dy, %x, %w {stride = [2, 2], before = [1, 1]}
  func.return %dw : tensor<64x128x3x3xf32>
}

// -----

// A pointwise layer's image is read where it lies, although its terms have three axes.
// CHECK-NOT:    transposed
// CHECK:        loop.nest {{.*}}height
// CHECK-LABEL:  func.func @pointwise_gradient
func.func @pointwise_gradient(%dy: tensor<2x64x8x8xf32>, %x: tensor<2x144x8x8xf32>, %w: tensor<64x144x1x1xf32>) -> tensor<64x144x1x1xf32> attributes {graph.strides = #graph.literal<[[4096, 1, 512, 64], [9216, 1, 1152, 144], [144, 1, 1, 1]]>} {
  %dw = nn.conv_weight_grad %dy, %x, %w
  func.return %dw : tensor<64x144x1x1xf32>
}
