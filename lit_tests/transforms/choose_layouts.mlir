// RUN: fusec-opt %s --pass-pipeline=choose-layouts | filecheck %s

// Only the shape of x is read, so it is not copied.
// CHECK-LABEL: @strided(
// CHECK-NEXT:  %[[COPY:.*]] = graph.copy %dy {order = [0, 2, 1]}
// CHECK-NEXT:  nn.conv_input_grad %[[COPY]], %x, %w
func.func @strided(%dy: tensor<2x16x4xf32>, %x: tensor<2x16x9xf32>, %w: tensor<16x16x3xf32>) -> tensor<2x16x9xf32> {
  %dx = nn.conv_input_grad %dy, %x, %w {stride = [2]}
  func.return %dx : tensor<2x16x9xf32>
}

// CHECK-LABEL: @depthwise(
// CHECK-NOT:   graph.copy
func.func @depthwise(%dy: tensor<2x16x4xf32>, %x: tensor<2x16x9xf32>, %w: tensor<16x1x3xf32>) -> tensor<2x16x9xf32> {
  %dx = nn.conv_input_grad %dy, %x, %w {stride = [2], groups = 16}
  func.return %dx : tensor<2x16x9xf32>
}

// CHECK-LABEL: @after_a_convolution(
// CHECK-NOT:   graph.copy
func.func @after_a_convolution(%x: tensor<2x16x9xf32>, %w: tensor<16x16x3xf32>) -> tensor<2x16x15xf32> {
  %y = nn.conv %x, %w
  %relu = nn.relu %y
  %z = nn.conv_transpose %relu, %w {stride = [2]}
  func.return %z : tensor<2x16x15xf32>
}

// CHECK-LABEL: @few_channels(
// CHECK-NOT:   graph.copy
func.func @few_channels(%x: tensor<2x16x7xf32>, %w: tensor<16x3x3xf32>) -> tensor<2x3x15xf32> {
  %y = nn.conv_transpose %x, %w {stride = [2]}
  func.return %y : tensor<2x3x15xf32>
}

// CHECK-LABEL: @no_overlap(
// CHECK-NOT:   graph.copy
func.func @no_overlap(%dy: tensor<2x16x4xf32>, %x: tensor<2x16x8xf32>, %w: tensor<16x16x2xf32>) -> tensor<2x16x8xf32> {
  %dx = nn.conv_input_grad %dy, %x, %w {stride = [2]}
  func.return %dx : tensor<2x16x8xf32>
}
