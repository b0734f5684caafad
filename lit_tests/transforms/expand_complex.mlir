// RUN: fusec-opt %s --split-input-file -p expand-complex,simplify | filecheck %s
// RUN: fusec-opt %s --split-input-file -p lower-to-cpu > /dev/null

// Arithmetic is on planes, and the result is interleaved again.
// CHECK-LABEL: @product(
// CHECK-SAME:  tensor<8x2xf32>
// CHECK-SAME:  graph.complex_arguments = #graph.literal<[0, 1]>, graph.complex_results = #graph.literal<[0]>
// CHECK-COUNT-2: graph.fma {{.*}} : tensor<8xf32>
// CHECK:       %[[Y:.*]] = graph.concat {{.*}} {axis = 1, order = [0, 1]}
// CHECK-NEXT:  func.return %[[Y]]
!z = tensor<8xcomplex<f32>>
func.func @product(%a: !z, %b: !z) -> !z {
  %y = graph.mul %a, %b
  func.return %y : !z
}

// -----

// An update of an argument stays on pairs, so only its window is stored.
// CHECK-LABEL: @update(
// CHECK-NEXT:  %[[WINDOW:.*]] = graph.slice %z {start = [3, 0], size = [2, 2]}
// CHECK-NEXT:  graph.assign %[[WINDOW]], %part
func.func @update(%z: tensor<99xcomplex<f64>>, %part: tensor<2xcomplex<f64>>) {
  %new = graph.update_slice %z, %part {start = [3]}
  graph.assign %z, %new
  func.return
}

// -----

// CHECK-LABEL: @matrices(
// CHECK:       graph.matmul {{.*}} : tensor<64x32xf32>
// CHECK-NOT:   graph.matmul
func.func @matrices(%a: tensor<64x20xcomplex<f32>>, %b: tensor<20x16xcomplex<f32>>)
    -> tensor<64x16xcomplex<f32>> {
  %y = graph.matmul %a, %b
  func.return %y : tensor<64x16xcomplex<f32>>
}

// -----

// A product with few terms is two plain sums.
// CHECK-LABEL: @few_terms(
// CHECK-NOT:   graph.matmul
// CHECK-COUNT-2: graph.sum
func.func @few_terms(%a: tensor<64x3xcomplex<f32>>, %b: tensor<3x16xcomplex<f32>>)
    -> tensor<64x16xcomplex<f32>> {
  %y = graph.matmul %a, %b
  func.return %y : tensor<64x16xcomplex<f32>>
}

// -----

// The real part of i*x is 0 or NaN, so it needs no exponential.
// CHECK-LABEL: @imaginary(
// CHECK-NOT:   graph.exp
// CHECK-LABEL: @general(
// CHECK:       graph.exp
!z = tensor<8xcomplex<f64>>
func.func @imaginary(%x: tensor<8xf64>) -> !z {
  %zero = graph.fill {value = 0.0} : tensor<f64>
  %one = graph.fill {value = 1.0} : tensor<f64>
  %i = graph.complex %zero, %one
  %z = graph.cast %x : !z
  %angle = graph.mul %i, %z
  %y = graph.exp %angle
  func.return %y : !z
}
func.func @general(%z: !z) -> !z {
  %y = graph.exp %z
  func.return %y : !z
}

// -----

// CHECK-LABEL: @loop(
// CHECK:       scf.for {{.*}} -> (tensor<8xf64>, tensor<8xf64>)
!z = tensor<8xcomplex<f64>>
func.func @loop(%z: !z) -> !z {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%w = %z) -> (!z) {
    %square = graph.mul %w, %w
    scf.yield %square : !z
  }
  func.return %y : !z
}
