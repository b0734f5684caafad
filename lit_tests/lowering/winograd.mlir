// RUN: fusec-opt %s --split-input-file --parameters random -p cpu-winograd | filecheck %s

// The plain convolution is wanted only if some output is not finite.
// CHECK-LABEL: func.func @large
// CHECK:       graph.parameter {{.*}} : tensor<6x6x1x1x64x64xf32>
// CHECK:       [[WANTED:%.*]] = graph.any_of
// CHECK:       graph.contract %{{.*}}, %{{.*}}, [[WANTED]]
// CHECK:       graph.select
func.func @large(%x: tensor<1x64x30x30xf32>) -> tensor<1x64x28x28xf32> {
  %w = graph.parameter {key = "w"} : tensor<64x64x3x3xf32>
  %y = nn.conv %x, %w
  func.return %y : tensor<1x64x28x28xf32>
}

// -----

// Near misses: a stride, a dilation, too few channels, too few pixels, weights that are an
// argument, and an op that is to stay unfused.
// CHECK-LABEL:   func.func @near_misses
// CHECK-COUNT-6: nn.conv
!x = tensor<1x64x30x30xf32>
!y = tensor<1x64x28x28xf32>
func.func @near_misses(%x: !x, %rgb: tensor<1x3x30x30xf32>, %small: tensor<1x64x5x5xf32>,
                       %given: tensor<64x64x3x3xf32>)
    -> (tensor<1x64x14x14xf32>, tensor<1x64x26x26xf32>, !y, tensor<1x64x3x3xf32>, !y, !y) {
  %w = graph.parameter {key = "w"} : tensor<64x64x3x3xf32>
  %first = graph.parameter {key = "first"} : tensor<64x3x3x3xf32>
  %0 = nn.conv %x, %w {stride = [2, 2]}
  %1 = nn.conv %x, %w {dilation = [2, 2]}
  %2 = nn.conv %rgb, %first
  %3 = nn.conv %small, %w
  %4 = nn.conv %x, %given
  %5 = nn.conv %x, %w attributes {placement = "unfused"}
  func.return %0, %1, %2, %3, %4, %5
      : tensor<1x64x14x14xf32>, tensor<1x64x26x26xf32>, !y, tensor<1x64x3x3xf32>, !y, !y
}
