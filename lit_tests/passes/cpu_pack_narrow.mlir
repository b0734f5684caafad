// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen3},decompose,cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX2
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},decompose,cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX512
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=neoverse-v2},decompose,cpu-pack' | filecheck %s --check-prefixes=CHECK,ARM

// With no instruction for bf16, only the first operand is widened in memory.
// CHECK-LABEL: func.func @bf16
// AVX2: graph.cast %a : tensor<50x64xf32>
// AVX2-NOT: graph.cast
// AVX2: graph.contract {{.*}}accumulator = "f32"
// AVX2-NOT: dot =
// AVX512-NOT: graph.cast
// AVX512: graph.contract {{.*}}dot = "bf16"
// ARM: graph.contract {{.*}}dot = "bf16"
func.func @bf16(%a: tensor<50x64xbf16>, %b: tensor<64x128xbf16>) -> tensor<50x128xbf16> {
  %y = graph.matmul %a, %b
  func.return %y : tensor<50x128xbf16>
}

// -----

// Near miss: an f32 product keeps its subnormals, which the instruction would flush.
// CHECK-LABEL: func.func @cast_to_f32
// CHECK: graph.contract {{.*}}accumulator = "f32"
// CHECK-NOT: dot =
func.func @cast_to_f32(%a: tensor<50x64xbf16>, %b: tensor<64x128xbf16>) -> tensor<50x128xf32> {
  %x = graph.cast %a : tensor<50x64xf32>
  %w = graph.cast %b : tensor<64x128xf32>
  %y = graph.matmul %x, %w
  func.return %y : tensor<50x128xf32>
}

// -----

// The zero point comes off the sums, unless 16 bits have room for it. Arm needs signed bytes.
// CHECK-LABEL: func.func @bytes
// AVX2: graph.contract {{.*}}dot = "i16"
// AVX2-NOT: graph.sum
// AVX512-NOT: graph.xor
// AVX512: graph.contract {{.*}}dot = "ui8_i8"
// AVX512: graph.sum
// ARM: graph.xor %a
// ARM: graph.contract {{.*}}dot = "i8"
func.func @bytes(%a: tensor<50x64xui8>, %zero: tensor<ui8>, %b: tensor<64x128xi8>) -> tensor<50x128xi32> {
  %wide = graph.cast %a : tensor<50x64xi32>
  %z = graph.cast %zero : tensor<i32>
  %x = graph.sub %wide, %z
  %w = graph.cast %b : tensor<64x128xi32>
  %y = graph.matmul %x, %w
  func.return %y : tensor<50x128xi32>
}

// -----

// Near miss: a zero point for each term cannot come off the sums.
// CHECK-LABEL: func.func @zero_for_each_term
// CHECK: graph.contract {{.*}}dot = "i16"
func.func @zero_for_each_term(%a: tensor<50x64xui8>, %zero: tensor<64xui8>, %b: tensor<64x128xi8>) -> tensor<50x128xi32> {
  %wide = graph.cast %a : tensor<50x64xi32>
  %z = graph.cast %zero : tensor<64xi32>
  %x = graph.sub %wide, %z
  %w = graph.cast %b : tensor<64x128xi32>
  %y = graph.matmul %x, %w
  func.return %y : tensor<50x128xi32>
}

// -----

// Near miss: these integers fit no instruction.
// CHECK-LABEL: func.func @too_wide
// CHECK: graph.contract
// CHECK-NOT: dot =
func.func @too_wide(%a: tensor<50x64xui16>, %b: tensor<64x128xi8>) -> tensor<50x128xi32> {
  %x = graph.cast %a : tensor<50x64xi32>
  %w = graph.cast %b : tensor<64x128xi32>
  %y = graph.matmul %x, %w
  func.return %y : tensor<50x128xi32>
}
