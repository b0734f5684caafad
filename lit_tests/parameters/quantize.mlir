// RUN: fusec-opt %s --parameters random -p 'quantize-weights{bits=4 keep="head*"}' | filecheck %s
// RUN: fusec-opt %s --parameters random -p 'quantize-weights{activations=true}' | filecheck %s --check-prefix=BOTH
// RUN: fusec-opt %s --parameters random -p quantize-weights --pass-statistics -o %t 2>&1 | filecheck %s --check-prefix=WHY

// WHY-DAG: QuantizeLayer did not apply: the weight is too small to matter
// WHY-DAG: QuantizeLayer did not apply: graph.add needs the weight as floats

!w = tensor<128x128xf32>

// CHECK-LABEL: @product
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<128x64xui8>
// CHECK-NEXT:  graph.unpack {{.*}} {signed = true}
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<128x4xf16>
// CHECK-NEXT:  nn.dequantize {{.*}} {axis = -1, block_size = 32}
// CHECK-NEXT:  graph.transpose
// CHECK-NEXT:  graph.matmul %x,
// BOTH-LABEL:  @product
// BOTH:        %[[X:.*]] = nn.dequantize {{.*}} {axis = -1, block_size = 64}
// BOTH-NEXT:   graph.parameter {{.*}} : tensor<128x128xi8>
// BOTH:        graph.matmul %[[X]],
func.func @product(%x: !w) -> !w {
  %w = graph.parameter {key = "w"} : !w
  %y = graph.matmul %x, %w
  func.return %y : !w
}

// CHECK-LABEL: @tied_table_takes_8_bits_once
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<128x128xi8>
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<128xf32>
// CHECK-NEXT:  %[[TABLE:.*]] = nn.dequantize {{.*}} {axis = 0}
// CHECK-NEXT:  graph.gather %[[TABLE]]
// CHECK-NEXT:  graph.transpose %[[TABLE]]
func.func @tied_table_takes_8_bits_once(%ids: tensor<128xi64>) -> !w {
  %w = graph.parameter {key = "table"} : !w
  %rows = graph.gather %w, %ids
  %turned = graph.transpose %w {permutation = [1, 0]}
  %y = graph.matmul %rows, %turned
  func.return %y : !w
}

// CHECK-LABEL: @filters_take_8_bits
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<128x32x2x2xi8>
func.func @filters_take_8_bits(%x: tensor<1x32x2x2xf32>) -> tensor<1x128x1x1xf32> {
  %w = graph.parameter {key = "filters"} : tensor<128x32x2x2xf32>
  %y = nn.conv %x, %w
  func.return %y : tensor<1x128x1x1xf32>
}

// CHECK-LABEL: @few_outputs_take_8_bits
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<16x1024xi8>
func.func @few_outputs_take_8_bits(%x: tensor<1x1024xf32>) -> tensor<1x16xf32> {
  %w = graph.parameter {key = "router"} : tensor<1024x16xf32>
  %y = graph.matmul %x, %w
  func.return %y : tensor<1x16xf32>
}

// CHECK-LABEL: @small_kept_or_needed_whole
// CHECK-NOT:   nn.dequantize
func.func @small_kept_or_needed_whole(%x: !w) -> (tensor<128x8xf32>, !w, !w) {
  %small = graph.parameter {key = "small"} : tensor<128x8xf32>
  %kept = graph.parameter {key = "head.weight"} : !w
  %added = graph.parameter {key = "added"} : !w
  %a = graph.matmul %x, %small
  %b = graph.matmul %x, %kept
  %c = graph.matmul %x, %added
  %d = graph.add %c, %added
  func.return %a, %b, %d : tensor<128x8xf32>, !w, !w
}
