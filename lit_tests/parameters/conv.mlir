// RUN: fusec-opt %s --parameters random -p fold-into-conv | filecheck %s
// RUN: fusec-opt %s --parameters random -p fuse --pass-statistics -o %t 2>&1 | filecheck %s --check-prefix=STATISTICS

// STATISTICS-DAG: 1 FoldIntoConvInput
// STATISTICS-DAG: 6 FoldIntoConvOutput

!x = tensor<?x4x8x8xf32, #graph.dims<N>>
!w = tensor<4x4x1x1xf32>
!c = tensor<4xf32>

// CHECK-LABEL: @conv_bn
// CHECK-NEXT:  %[[W:.*]] = graph.parameter {key = "w#{{.*}}"} : tensor<4x4x1x1xf32>
// CHECK-NEXT:  %[[B:.*]] = graph.parameter {{.*}} : tensor<4xf32>
// CHECK-NEXT:  %[[Y:.*]] = nn.conv %x, %[[W]], %[[B]] :
// CHECK-NEXT:  func.return %[[Y]]
func.func @conv_bn(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false, epsilon = 0.01}
  func.return %y#0 : !x
}

// CHECK-LABEL: @depthwise_add_bn
// CHECK:       %[[Y:.*]] = nn.conv %x, %{{.*}}, %{{.*}} {before = [1, 1], after = [1, 1], groups = 4}
// CHECK-NEXT:  func.return %[[Y]]
func.func @depthwise_add_bn(%x: !x) -> !x {
  %w = graph.parameter {key = "depthwise"} : tensor<4x1x3x3xf32>
  %b = graph.parameter {key = "b"} : tensor<4x1x1xf32>
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w {groups = 4, before = [1, 1], after = [1, 1]}
  %biased = graph.add %b, %conv
  %y:5 = nn.batch_norm %biased, %c, %c, %c, %c {training = false}
  func.return %y#0 : !x
}

// CHECK-LABEL: @transposed_spelt_out
// CHECK:       %[[Y:.*]] = nn.conv_transpose %x, %{{.*}}, %{{.*}} {groups = 2}
// CHECK-NEXT:  func.return %[[Y]]
func.func @transposed_spelt_out(%x: !x) -> !x {
  %w = graph.parameter {key = "grouped"} : tensor<4x2x1x1xf32>
  %b = graph.parameter {key = "b"} : tensor<4x1x1xf32>
  %conv = nn.conv_transpose %x, %w {groups = 2}
  %centred = graph.sub %conv, %b
  %normal = graph.div %centred, %b
  %scaled = graph.mul %b, %normal
  %y = graph.add %scaled, %b
  func.return %y : !x
}

// CHECK-LABEL: @channels_last
// CHECK:       %[[CONV:.*]] = nn.conv
// CHECK-NEXT:  %[[Y:.*]] = graph.transpose %[[CONV]]
// CHECK-NEXT:  func.return %[[Y]]
func.func @channels_last(%x: tensor<1x4x2x2xf16>) -> tensor<1x2x2x4xf16> {
  %w = graph.parameter {key = "half"} : tensor<4x4x1x1xf16>
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %last = graph.transpose %conv {permutation = [0, 2, 3, 1]}
  %y:5 = nn.batch_norm %last, %c, %c, %c, %c {training = false, axis = -1}
  func.return %y#0 : tensor<1x2x2x4xf16>
}

// CHECK-LABEL: @shared_filter
// CHECK:       %w = graph.parameter {key = "w"}
// CHECK:       graph.parameter {key = "w#
// CHECK:       nn.conv %z, %w :
// CHECK-NOT:   nn.batch_norm
func.func @shared_filter(%x: !x, %z: !x) -> (!x, !x) {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  %plain = nn.conv %z, %w
  func.return %y#0, %plain : !x, !x
}

// CHECK-LABEL: @shared_bias
// CHECK:       %c = graph.parameter {key = "c"}
// CHECK-NOT:   nn.batch_norm
// CHECK:       func.return %{{.*}}, %c
func.func @shared_bias(%x: !x) -> (!x, !c) {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w, %c
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  func.return %y#0, %c : !x, !c
}

// A shift of the input would not reach the padding.
// CHECK-LABEL: @normalized_image
// CHECK:       %centred = graph.sub
// CHECK-NOT:   graph.div
// CHECK:       nn.conv %centred,
func.func @normalized_image(%x: !x) -> !x {
  %w = graph.parameter {key = "window"} : tensor<4x4x3x3xf32>
  %b = graph.parameter {key = "b"} : tensor<4x1x1xf32>
  %centred = graph.sub %x, %b
  %normal = graph.div %centred, %b
  %y = nn.conv %normal, %w {before = [1, 1], after = [1, 1]}
  func.return %y : !x
}
