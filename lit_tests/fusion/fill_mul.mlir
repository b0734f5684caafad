// RUN: fusec-opt %s --pass-pipeline=fuse-fill-mul | filecheck %s

// The factor is rounded to the fill's type.
// CHECK-LABEL: @fill_first(
// CHECK-NEXT:  fused.scale %x {factor = 0.0999755859375} : tensor<2x3xf16>
func.func @fill_first(%x: tensor<2x3xf16>) -> tensor<2x3xf16> {
  %fill = graph.fill {value = 0.1} : tensor<3xf16>
  %y = graph.mul %fill, %x
  func.return %y : tensor<2x3xf16>
}

// CHECK-LABEL: @integer(
// CHECK-NEXT:  fused.scale %x {factor = 9007199254740993}
func.func @integer(%x: tensor<3xi64>) -> tensor<3xi64> {
  %fill = graph.fill {value = 9007199254740993} : tensor<3xi64>
  %y = graph.mul %x, %fill
  func.return %y : tensor<3xi64>
}

// CHECK-LABEL: @shared_fill(
// CHECK-NEXT:  %fill = graph.fill
// CHECK-NEXT:  %y = fused.scale
// CHECK-NEXT:  return %y, %fill
func.func @shared_fill(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %fill = graph.fill {value = 3.0} : tensor<3xf32>
  %y = graph.mul %x, %fill
  func.return %y, %fill : tensor<3xf32>, tensor<3xf32>
}

// CHECK-LABEL: @fill_is_larger(
// CHECK-NOT:   fused
func.func @fill_is_larger(%x: tensor<3xf32>) -> tensor<2x3xf32> {
  %fill = graph.fill {value = 3.0} : tensor<2x3xf32>
  %y = graph.mul %x, %fill
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @not_uniform(
// CHECK-NOT:   fused
func.func @not_uniform(%x: tensor<2xf32>) -> tensor<2xf32> {
  %factors = graph.constant {values = [3.0, 4.0]} : tensor<2xf32>
  %y = graph.mul %x, %factors
  func.return %y : tensor<2xf32>
}
