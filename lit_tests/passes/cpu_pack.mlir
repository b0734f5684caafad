// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen3},cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX2
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX512

// The second operand is copied into panels that are as wide as a tile of registers.
// CHECK-LABEL: func.func @many_rows
// AVX2: graph.copy {{.*}} : tensor<1x8x256x16xf32>
// AVX2: graph.contract %a, %{{[0-9]+}} {axes = [2], lanes = 16}
// AVX512: graph.copy {{.*}} : tensor<1x2x256x64xf32>
// AVX512: graph.contract %a, %{{[0-9]+}} {axes = [2], lanes = 64}
func.func @many_rows(%a: tensor<2000x1x256xf32>, %b: tensor<1x128x256xf32>) -> tensor<2000x128xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2000x128xf32>
}

// -----

// These rows pay for a copy only where arithmetic is slow beside memory.
// CHECK-LABEL: func.func @thousand_rows
// AVX2: graph.copy {{.*}} : tensor<1x32x256x16xf32>
// AVX512-NOT: graph.copy
// AVX512: graph.contract %a, %b {axes = [1], lanes = 64}
func.func @thousand_rows(%a: tensor<1000x256x1xf32>, %b: tensor<1x256x512xf32>) -> tensor<1000x512xf32> {
  %y = graph.contract %a, %b {axes = [1]}
  func.return %y : tensor<1000x512xf32>
}

// -----

// Three vectors hold these columns.
// CHECK-LABEL: func.func @odd_columns
// CHECK-NOT: graph.pad
// AVX2: lanes = 16
// AVX512: lanes = 48
func.func @odd_columns(%a: tensor<500x256x1xf32>, %b: tensor<1x256x48xf32>) -> tensor<500x48xf32> {
  %y = graph.contract %a, %b {axes = [1]}
  func.return %y : tensor<500x48xf32>
}

// -----

// A few long dot products become a sum, and nothing is packed.
// CHECK-LABEL: func.func @long_dots
// CHECK-NOT: graph.copy
// CHECK: %[[TERMS:.*]] = graph.mul
// CHECK-NEXT: graph.sum %[[TERMS]] {axes = [-1], plain = true}
func.func @long_dots(%a: tensor<2x1x1024xf32>, %b: tensor<1x100x1024xf32>) -> tensor<2x100xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2x100xf32>
}

// -----

// Near miss: short ones stay a contraction.
// CHECK-LABEL: func.func @short_dots
// CHECK-NOT: graph.sum
// CHECK: graph.contract {{.*}}lanes =
func.func @short_dots(%a: tensor<2x1x64xf32>, %b: tensor<1x100x64xf32>) -> tensor<2x100xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2x100xf32>
}
