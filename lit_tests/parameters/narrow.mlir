// RUN: fusec-opt %s --parameters random -p fold-parameters | filecheck %s
// RUN: fusec-opt %s --parameters random -p 'fold-parameters{target=cuda}' | filecheck %s --check-prefix=GPU

// GPU-LABEL: @int4_siblings
// GPU-NOT:   nn.dequantize
// GPU-LABEL: @table

!x = tensor<4x64xf32>
!y = tensor<4x8xf32>

// CHECK-LABEL: @int4_siblings
// CHECK:       %[[BYTES:.*]] = graph.parameter {{.*}} : tensor<16x32xui8>
// CHECK-NEXT:  %[[Q:.*]] = graph.unpack %[[BYTES]]
// CHECK-NEXT:  %[[SCALE:.*]] = graph.parameter {{.*}} : tensor<16x2xf16>
// CHECK-NEXT:  nn.dequantize %[[Q]], %[[SCALE]] {block_size = 32}
// CHECK-NEXT:  graph.transpose
// CHECK-NEXT:  graph.matmul
// CHECK-NEXT:  graph.slice
// CHECK-NEXT:  graph.slice
func.func @int4_siblings(%x: !x) -> (!y, !y) {
  %a = graph.parameter {key = "a"} : tensor<8x32xui8>
  %b = graph.parameter {key = "b"} : tensor<8x32xui8>
  %sa = graph.parameter {key = "sa"} : tensor<8x2xf16>
  %sb = graph.parameter {key = "sb"} : tensor<8x2xf16>
  %qa = graph.unpack %a {signed = true}
  %qb = graph.unpack %b {signed = true}
  %wa = nn.dequantize %qa, %sa {block_size = 32}
  %wb = nn.dequantize %qb, %sb {block_size = 32}
  %ta = graph.transpose %wa {permutation = [1, 0]}
  %tb = graph.transpose %wb {permutation = [1, 0]}
  %ya = graph.matmul %x, %ta
  %yb = graph.matmul %x, %tb
  func.return %ya, %yb : !y, !y
}

// CHECK-LABEL: @table
// CHECK:       graph.cast %w
// CHECK-NEXT:  graph.gather
func.func @table(%ids: tensor<4xi64>) -> !y {
  %w = graph.parameter {key = "half"} : tensor<64x8xf16>
  %wide = graph.cast %w : tensor<64x8xf32>
  %y = graph.gather %wide, %ids
  func.return %y : !y
}

// CHECK-LABEL: @scale_stays_outside
// CHECK:       graph.cast %w
// CHECK-NEXT:  graph.matmul
// CHECK-NEXT:  graph.mul
func.func @scale_stays_outside(%x: !x) -> !y {
  %s = graph.parameter {key = "s"} : tensor<8xf32>
  %w = graph.parameter {key = "half"} : tensor<64x8xf16>
  %wide = graph.cast %w : tensor<64x8xf32>
  %product = graph.matmul %x, %wide
  %y = graph.mul %product, %s
  func.return %y : !y
}

// CHECK-LABEL: @scales_along_the_terms_do_not_merge
// CHECK-NOT:   graph.slice
func.func @scales_along_the_terms_do_not_merge(%x: !x) -> (!y, !y) {
  %q = graph.parameter {key = "q"} : tensor<64x8xi8>
  %s = graph.parameter {key = "s"} : tensor<8xf32>
  %t = graph.parameter {key = "t"} : tensor<64xf32>
  %by_column = nn.dequantize %q, %s
  %by_term = nn.dequantize %q, %t {axis = 0}
  %y = graph.matmul %x, %by_column
  %z = graph.matmul %x, %by_term
  func.return %y, %z : !y, !y
}

// CHECK-LABEL: @depthwise_filters_and_biases_are_folded
// CHECK-NOT:   nn.dequantize
func.func @depthwise_filters_and_biases_are_folded(%x: tensor<1x8x3x3xf32>) -> tensor<1x8x1x1xf32> {
  %q = graph.parameter {key = "filters"} : tensor<8x1x3x3xi8>
  %b = graph.parameter {key = "bias"} : tensor<8xi32>
  %s = graph.parameter {key = "s"} : tensor<8xf32>
  %w = nn.dequantize %q, %s {axis = 0}
  %bias = nn.dequantize %b, %s {axis = 0}
  %y = nn.conv %x, %w, %bias {groups = 8}
  func.return %y : tensor<1x8x1x1xf32>
}
