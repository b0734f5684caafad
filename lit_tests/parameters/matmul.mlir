// RUN: fusec-opt %s --parameters random -p fold-into-matmul | filecheck %s

!x = tensor<?x4xf32, #graph.dims<N>>
!w = tensor<4x4xf32>
!c = tensor<4xf32>

// CHECK-LABEL: @fully_connected_bn
// CHECK-NEXT:  %[[W:.*]] = graph.parameter {key = "w#
// CHECK-NEXT:  %[[B:.*]] = graph.parameter
// CHECK-NEXT:  %[[P:.*]] = graph.matmul %x, %[[W]]
// CHECK-NEXT:  %[[Y:.*]] = graph.add %[[P]], %[[B]]
// CHECK-NEXT:  nn.relu %[[Y]]
func.func @fully_connected_bn(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %product = graph.matmul %x, %w
  %biased = nn.bias_add %product, %c
  %y:5 = nn.batch_norm %biased, %c, %c, %c, %c {training = false}
  %out = nn.relu %y#0
  func.return %out : !x
}

// CHECK-LABEL: @both_sides
// CHECK-NEXT:  %[[W:.*]] = graph.parameter {key = "w#
// CHECK-NEXT:  %[[Y:.*]] = graph.matmul %x, %[[W]]
// CHECK-NEXT:  func.return %[[Y]]
func.func @both_sides(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %three = graph.fill {value = 3.0} : !x
  %scaled = graph.mul %c, %x
  %product = graph.matmul %scaled, %w
  %y = graph.div %product, %three
  func.return %y : !x
}

// CHECK-LABEL: @scaled_heads
// CHECK:       graph.matmul
// CHECK-NEXT:  graph.reshape
// CHECK-NEXT:  %y = graph.transpose
// CHECK-NEXT:  func.return %y
func.func @scaled_heads(%x: !x) -> tensor<2x?x2xf32, #graph.dims<N>> {
  %w = graph.parameter {key = "w"} : !w
  %each = graph.parameter {key = "each"} : tensor<2x1x1xf32>
  %product = graph.matmul %x, %w
  %split = graph.reshape %product : tensor<?x2x2xf32, #graph.dims<N>>
  %heads = graph.transpose %split {permutation = [1, 0, 2]}
  %y = graph.mul %heads, %each
  func.return %y : tensor<2x?x2xf32, #graph.dims<N>>
}

// CHECK-LABEL: @bias_alone
// CHECK:       graph.matmul %x, %w
// CHECK-NEXT:  graph.add %product, %c
func.func @bias_alone(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %product = graph.matmul %x, %w
  %y = graph.add %product, %c
  func.return %y : !x
}

// CHECK-LABEL: @scale_of_rows
// CHECK:       graph.mul %x, %rows
// CHECK-NEXT:  graph.matmul %scaled, %w
// CHECK-NEXT:  graph.mul %product, %rows
func.func @scale_of_rows(%x: !w) -> !w {
  %w = graph.parameter {key = "w"} : !w
  %rows = graph.parameter {key = "rows"} : tensor<4x1xf32>
  %scaled = graph.mul %x, %rows
  %product = graph.matmul %scaled, %w
  %y = graph.mul %product, %rows
  func.return %y : !w
}

// CHECK-LABEL: @intermediates_escape
// CHECK:       graph.matmul %scaled, %w
// CHECK-NEXT:  graph.mul %product, %c
func.func @intermediates_escape(%x: !x) -> (!x, !x, !x) {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %scaled = graph.mul %x, %c
  %product = graph.matmul %scaled, %w
  %y = graph.mul %product, %c
  func.return %scaled, %product, %y : !x, !x, !x
}

// CHECK-LABEL: @reciprocals
// CHECK:       graph.matmul %inverse, %w
// CHECK-NEXT:  graph.div %c, %product
func.func @reciprocals(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %inverse = graph.div %c, %x
  %product = graph.matmul %inverse, %w
  %y = graph.div %c, %product
  func.return %y : !x
}

// CHECK-LABEL: @quantized_activations
// CHECK:       graph.mul %wide, %scale
// CHECK-NEXT:  graph.matmul %real, %w
// CHECK-NEXT:  graph.div %product, %scale
func.func @quantized_activations(%q: tensor<4x4xi8>) -> !w {
  %w = graph.parameter {key = "w"} : !w
  %scale = graph.parameter {key = "scale"} : tensor<f32>
  %wide = graph.cast %q : !w
  %real = graph.mul %wide, %scale
  %product = graph.matmul %real, %w
  %steps = graph.div %product, %scale
  %y = graph.round %steps
  func.return %y : !w
}
