// RUN: fusec-opt %s --parameters random -p 'set-target{processor=avx512},cpu-pack-weights' | filecheck %s

!table = tensor<1024x64xf32>
!logits = tensor<4x1024xf32>

// CHECK-LABEL: @tied
// CHECK-NOT:   key = "w"}
// CHECK:       graph.parameter {key = "[[PACKED:w#.*]]"}
// CHECK:       graph.gather
// CHECK:       graph.parameter {key = "[[PACKED]]"}
// CHECK:       graph.contract
func.func @tied(%ids: tensor<4xi64>) -> !logits {
  %w = graph.parameter {key = "w"} : !table
  %rows = graph.gather %w, %ids
  %turned = graph.transpose %w {permutation = [1, 0]}
  %y = graph.matmul %rows, %turned
  func.return %y : !logits
}

// CHECK-LABEL: @the_layer_has_only_some_rows
// CHECK:       %w = graph.parameter {key = "v"}
// CHECK-NEXT:  graph.gather %w
func.func @the_layer_has_only_some_rows(%ids: tensor<4xi64>) -> tensor<4x512xf32> {
  %w = graph.parameter {key = "v"} : !table
  %rows = graph.gather %w, %ids
  %half = graph.slice %w {start = [0, 0], size = [512, 64]}
  %turned = graph.transpose %half {permutation = [1, 0]}
  %y = graph.matmul %rows, %turned
  func.return %y : tensor<4x512xf32>
}
