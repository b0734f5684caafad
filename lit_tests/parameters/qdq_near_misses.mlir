// RUN: fusec-opt %s -p fold-qdq --pass-statistics -o %t 2>&1 | filecheck %s
// RUN: not grep 'xi32' %t

// CHECK-DAG: 0 FormIntegerMatMul

!q = tensor<2x2xi8>
!y = tensor<2x2xf32>

// CHECK-DAG: did not apply: a scale varies along the terms of a sum
func.func @scale_along_terms(%q: !q) -> !y {
  %s = graph.constant {values = [1.0, 2.0]} : tensor<2xf32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: a scale is infinite or NaN
func.func @infinite_scale(%q: !q) -> !y {
  %s = graph.fill {value = 1.0e30} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: a scale is zero or subnormal
func.func @vanishing_scale(%q: !q) -> !y {
  %s = graph.fill {value = 1.0e-20} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: a scale is negative
func.func @negative_scale(%q: !q) -> !y {
  %s = graph.fill {value = -1.0} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: a scale is not a constant
func.func @unknown_scale(%q: !q, %s: tensor<f32>) -> !y {
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: i16 has more than 8 bits
func.func @wide(%q: tensor<2x2xi16>) -> !y {
  %s = graph.fill {value = 1.0} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : !y
}

// CHECK-DAG: did not apply: its sums have N terms, and over 131071 could overflow
func.func @unknown_length(%q: tensor<?x?xi8, #graph.dims<N, N>>) -> tensor<?x?xf32, #graph.dims<N, N>> {
  %s = graph.fill {value = 1.0} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = graph.matmul %x, %x
  func.return %y : tensor<?x?xf32, #graph.dims<N, N>>
}
