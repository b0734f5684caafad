// RUN: fusec-opt %s --parameters random -p fold-dequantize,fold-constants | filecheck %s
// RUN: fusec-opt %s --parameters random -p fold-parameters --pass-statistics -o %t 2>&1 | filecheck %s --check-prefix=STATISTICS

// STATISTICS-DAG: 2 FoldConstantExpression
// STATISTICS-DAG: 1 FoldDequantizedWeights
// STATISTICS-DAG: FoldDequantizedWeights did not apply: a gather reads only some rows of it

!w = tensor<512x512xf32>
!q = tensor<512x512xi8>
!c = tensor<512xf32>

// CHECK-LABEL: @expression
// CHECK-NEXT:  %sum = graph.parameter {key = "w#
// CHECK-NEXT:  graph.transpose %sum
// CHECK-NEXT:  graph.mul %x,
func.func @expression(%x: !w) -> !w {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %root = graph.sqrt %w
  %sum = graph.add %root, %c
  %view = graph.transpose %sum {permutation = [1, 0]}
  %y = graph.mul %x, %view
  func.return %y : !w
}

// CHECK-LABEL: @expansion
// CHECK:       %root = graph.parameter
// CHECK:       graph.mul %column, %root
func.func @expansion(%x: !w) -> !w {
  %c = graph.parameter {key = "c"} : !c
  %column = graph.reshape %c : tensor<512x1xf32>
  %root = graph.sqrt %c
  %outer = graph.mul %column, %root
  %y = graph.add %x, %outer
  func.return %y : !w
}

// CHECK-LABEL: @tied_embedding
// CHECK-NEXT:  %w = graph.parameter {key = "w"}
// CHECK-NOT:   graph.parameter
// CHECK:       func.return
func.func @tied_embedding(%ids: tensor<512xi64>) -> !w {
  %w = graph.parameter {key = "w"} : !w
  %squared = graph.mul %w, %w
  %rows = graph.gather %squared, %ids
  %turned = graph.transpose %w {permutation = [1, 0]}
  %y = graph.matmul %rows, %turned
  func.return %y : !w
}

// CHECK-LABEL: @dequantized
// CHECK-NEXT:  %w = graph.parameter {key = "q#{{.*}}"} : tensor<512x512xf32>
// CHECK-NEXT:  graph.round %x
// CHECK-NEXT:  graph.matmul %{{.*}}, %w
func.func @dequantized(%x: !w) -> !w {
  %q = graph.parameter {key = "q"} : !q
  %zero = graph.parameter {key = "zero"} : tensor<512xi8>
  %scale = graph.parameter {key = "c"} : !c
  %wide = graph.cast %q : !w
  %offset = graph.cast %zero : !c
  %centred = graph.sub %wide, %offset
  %w = graph.mul %centred, %scale
  %steps = graph.round %x
  %y = graph.matmul %steps, %w
  func.return %y : !w
}

// CHECK-LABEL: @quantized_table
// CHECK:       graph.cast %q
// CHECK-NEXT:  graph.mul
// CHECK-NEXT:  graph.gather
func.func @quantized_table(%ids: tensor<8xi64>) -> tensor<8x8xf32> {
  %q = graph.parameter {key = "table"} : tensor<8x8xi8>
  %scale = graph.parameter {key = "scale"} : tensor<f32>
  %wide = graph.cast %q : tensor<8x8xf32>
  %table = graph.mul %wide, %scale
  %y = graph.gather %table, %ids
  func.return %y : tensor<8x8xf32>
}

// CHECK-LABEL: @integer_matmul
// CHECK:       graph.cast %q
// CHECK-NEXT:  graph.sub
// CHECK-NEXT:  graph.matmul
func.func @integer_matmul(%x: tensor<8x8xi32>) -> tensor<8x8xi32> {
  %q = graph.parameter {key = "table"} : tensor<8x8xi8>
  %zero = graph.fill {value = 3} : tensor<i32>
  %wide = graph.cast %q : tensor<8x8xi32>
  %w = graph.sub %wide, %zero
  %y = graph.matmul %x, %w
  func.return %y : tensor<8x8xi32>
}

// CHECK-LABEL: @behind_a_barrier
// CHECK:       graph.sqrt
func.func @behind_a_barrier() -> !c {
  %c = graph.parameter {key = "c"} : !c
  %hidden = graph.barrier %c
  %y = graph.sqrt %hidden
  func.return %y : !c
}
