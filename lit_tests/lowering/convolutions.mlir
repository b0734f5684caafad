// RUN: fusec-opt %s --pass-pipeline='fuse{target=cpu processor=zen5},schedule-for-cpu' --split-input-file | filecheck %s

// A depthwise kernel reads the image where it lies, and tests its edges. Its rows stay one axis.
// CHECK:       loop.nest {loops = {{.*}}, 28], [{{.*}}, 5], [{{.*}}, 5], [{{.*}}, 32]], height = 7}
// CHECK-NEXT:  loop.load {{.*}} {when =
// CHECK-LABEL: @depthwise(
// CHECK:       host.call %x, %{{.*}}, %{{.*}} {kernel = "kernel1"
func.func @depthwise(%x: tensor<1x32x28x28xf32>, %w: tensor<32x1x5x5xf32>) -> tensor<1x32x28x28xf32>
    attributes {graph.strides = #graph.literal<[[25088, 1, 896, 32], [25, 25, 5, 1]]>} {
  %y = nn.conv %x, %w {groups = 32, before = [2, 2], after = [2, 2]}
  func.return %y : tensor<1x32x28x28xf32>
}

// -----

// A row-major image is transposed first.
// CHECK:       transposed =
// CHECK:       height = 7
// CHECK-LABEL: @row_major(
func.func @row_major(%x: tensor<1x32x28x28xf32>, %w: tensor<32x1x5x5xf32>) -> tensor<1x32x28x28xf32> {
  %y = nn.conv %x, %w {groups = 32, before = [2, 2], after = [2, 2]}
  func.return %y : tensor<1x32x28x28xf32>
}

// -----

// Groups of 5 outputs share a panel, which holds a whole number of them.
// CHECK:       loop.load {{.*}}floordiv({{.*}}, 5)
// CHECK:       loop.reduce {{.*}} lanes = {{(15|30|60)}}}
// CHECK-LABEL: @small_groups(
func.func @small_groups(%x: tensor<1x60x30xf32>, %w: tensor<60x5x3xf32>) -> tensor<1x60x28xf32> {
  %y = nn.conv %x, %w {groups = 12}
  func.return %y : tensor<1x60x28xf32>
}

// -----

// A group that fills a panel is a product of its own.
// CHECK-NOT:   floordiv({{.*}}, 48)
// CHECK:       loop.reduce {{.*}} lanes = 48}
// CHECK-LABEL: @wide_groups(
func.func @wide_groups(%x: tensor<1x96x30xf32>, %w: tensor<96x48x3xf32>) -> tensor<1x96x28xf32> {
  %y = nn.conv %x, %w {groups = 2}
  func.return %y : tensor<1x96x28xf32>
}

// -----

// With 2 outputs, the 7 taps join them in the columns.
// CHECK:       loop.nest {loops = {{.*}}, 24], [{{.*}}, 14]], height
// CHECK-LABEL: @few_outputs(
func.func @few_outputs(%x: tensor<1x24x99xf32>, %w: tensor<2x24x7xf32>) -> tensor<1x2x93xf32> {
  %y = nn.conv %x, %w
  func.return %y : tensor<1x2x93xf32>
}

// -----

// A reader that crops interleaved phases still sees that the channels lie last.
// CHECK:       loop.nest {loops = {{.*}}[[[CHANNEL:i[0-9]+]], 24]], vector = [[CHANNEL]]}
// CHECK-NEXT:  loop.load {{.*}}floordiv
// CHECK-LABEL: @cropped(
func.func @cropped(%x: tensor<1x40x2x24xf32>) -> tensor<1x24x77xf32>
    attributes {graph.strides = #graph.literal<[[1, 24, 960, 1]]>} {
  %rows = graph.reshape %x : tensor<1x80x24xf32>
  %image = graph.transpose %rows {permutation = [0, 2, 1]}
  %inside = graph.slice %image {start = [0, 0, 1], size = [1, 24, 77]}
  %y = graph.neg %inside
  func.return %y : tensor<1x24x77xf32>
}

// -----

// What is gathered along a row of a channels-last image is channels-last too.
// CHECK:       loop.nest {loops = {{.*}}[[[CHANNEL:i[0-9]+]], 24]], vector = [[CHANNEL]]}
// CHECK-LABEL: @gathered(
func.func @gathered(%x: tensor<40x24xf32>, %at: tensor<77xi64>) -> tensor<24x77xf32> {
  %rows = graph.gather %x, %at {clamp = true}
  %image = graph.transpose %rows {permutation = [1, 0]}
  %y = graph.neg %image
  func.return %y : tensor<24x77xf32>
}

// -----

// The second gather shares every axis with the first but its own. A row-major reader stays apart.
// CHECK:       transposed =
// CHECK-LABEL: @resized(
// CHECK-COUNT-2: host.launch
func.func @resized(%x: tensor<70x80x24xf32>, %rows: tensor<140xi64>, %columns: tensor<160xi64>, %t: tensor<24x140x160xf32>) -> (tensor<140x160x24xf32>, tensor<24x140x160xf32>) {
  %turned = graph.transpose %x {permutation = [1, 0, 2]}
  %wide = graph.gather %turned, %columns {clamp = true}
  %back = graph.transpose %wide {permutation = [1, 0, 2]}
  %grown = graph.exp %back
  %tall = graph.gather %grown, %rows {clamp = true}
  %y = graph.exp %tall
  %image = graph.transpose %y {permutation = [2, 0, 1]}
  %error = graph.sub %image, %t
  %z = graph.copy %error {order = [0, 1, 2]}
  func.return %y, %z : tensor<140x160x24xf32>, tensor<24x140x160xf32>
}
