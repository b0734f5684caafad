// RUN: fusec-opt %s -p copy-library-operands | filecheck %s

// BLAS cannot step along both axes of the first operand. It can read the second transposed.
// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[SLICE:.*]] = graph.slice %x
// CHECK-NEXT:    %[[COPY:.*]] = graph.copy %[[SLICE]] {order = [0, 1]}
// CHECK-NEXT:    fusion.region
// CHECK-NEXT:      %t = graph.transpose %w
// CHECK-NEXT:      graph.matmul %[[COPY]], %t
func.func @main(%x: tensor<4x32xf32>, %w: tensor<8x16xf32>) -> tensor<4x8xf32> {
  %y = fusion.region attributes {placement = "library"} : tensor<4x8xf32> do {
    %s = graph.slice %x {start = [0, 0], size = [4, 16], step = [1, 2]}
    %t = graph.transpose %w {permutation = [1, 0]}
    %p = graph.matmul %s, %t attributes {placement = "library"}
    fusion.yield %p
  }
  func.return %y : tensor<4x8xf32>
}
