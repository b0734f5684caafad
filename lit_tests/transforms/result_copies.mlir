// RUN: fusec-opt %s --split-input-file -p drop-result-copies | filecheck %s

// CHECK-LABEL: @returned(
// CHECK:      %[[JOINED:.*]] = graph.concat %past, %new {order = [0, 1]}
// CHECK-NEXT: %[[Y:.*]] = graph.matmul %q, %[[JOINED]]
// CHECK-NEXT: func.return %[[Y]], %[[JOINED]]
func.func @returned(%q: tensor<1x9xf32>, %past: tensor<8x4xf32>, %new: tensor<1x4xf32>)
    -> (tensor<1x4xf32>, tensor<9x4xf32>) {
  %joined = graph.concat %past, %new
  %y = graph.matmul %q, %joined
  %present = graph.copy %joined {order = [0, 1]}
  func.return %y, %present : tensor<1x4xf32>, tensor<9x4xf32>
}

// -----

// A copy that is no result may yet be fused away.
// CHECK-LABEL: @not_returned(
// CHECK:      graph.copy
func.func @not_returned(%q: tensor<1x9xf32>, %past: tensor<8x4xf32>, %new: tensor<1x4xf32>)
    -> (tensor<1x4xf32>, tensor<9x4xf32>) {
  %joined = graph.concat %past, %new
  %y = graph.matmul %q, %joined
  %copy = graph.copy %joined {order = [0, 1]}
  %z = graph.neg %copy
  func.return %y, %z : tensor<1x4xf32>, tensor<9x4xf32>
}

// -----

// Two results keep their own memory.
// CHECK-LABEL: @twice(
// CHECK:       graph.copy
// CHECK-NOT:   graph.copy
func.func @twice(%a: tensor<2x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %joined = graph.concat %a, %a
  %y = graph.copy %joined {order = [0, 1]}
  %z = graph.copy %joined {order = [1, 0]}
  func.return %y, %z : tensor<4x4xf32>, tensor<4x4xf32>
}
