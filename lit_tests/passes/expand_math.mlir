// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=avx2},expand-math' | filecheck %s --check-prefixes=CHECK,AVX2
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=sse},expand-math' | filecheck %s --check-prefixes=CHECK,SSE
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=avx512},expand-math' | filecheck %s --check-prefix=AVX512

// AVX-512 scales by a power of two in one instruction, but only in whole registers.
// AVX512-LABEL: loop.kernel @scaled
// AVX512: loop.scale {{.*}} : vector<16xf32>
// AVX512-LABEL: loop.kernel @exp
// AVX512-NOT: loop.scale
// CHECK-LABEL: loop.kernel @scaled
// CHECK-NOT: loop.scale
loop.kernel @scaled(%x: memref<?xf32>, %y: memref<?xf32>) do {
  %v = loop.load %x[lane] : vector<16xf32>
  %e = math.exp %v : vector<16xf32>
  loop.store %e, %y[lane]
}

// -----

// CHECK-LABEL: loop.kernel @exp
// CHECK-NOT: math.exp
// AVX2: math.fma {{.*}} : vector<8xf32>
// SSE-NOT: math.fma
// SSE: arith.mulf {{.*}} : vector<8xf64>
// SSE-NOT: math.fma
// CHECK-NOT: math.exp
// CHECK: loop.store
loop.kernel @exp(%x: memref<?xf32>, %y: memref<?xf32>) do {
  %v = loop.load %x[lane] : vector<8xf32>
  %e = math.exp %v : vector<8xf32>
  loop.store %e, %y[lane]
}

// -----

// Near miss: every processor has an instruction for this.
// CHECK-LABEL: loop.kernel @sqrt
// CHECK: %[[ROOT:.*]] = math.sqrt %v
// CHECK-NEXT: loop.store %[[ROOT]]
loop.kernel @sqrt(%x: memref<?xf32>, %y: memref<?xf32>) do {
  %v = loop.load %x[lane] : vector<8xf32>
  %r = math.sqrt %v : vector<8xf32>
  loop.store %r, %y[lane]
}

// -----

// A conversion from f16 is expanded only for a target that lacks it.
// CHECK-LABEL: loop.kernel @float16
// AVX2: arith.extf %v
// SSE-NOT: arith.extf
// SSE: arith.bitcast %v : vector<8xf16> to vector<8xi16>
// SSE-NOT: arith.extf
// CHECK: loop.store
loop.kernel @float16(%x: memref<?xf16>, %y: memref<?xf32>) do {
  %v = loop.load %x[lane] : vector<8xf16>
  %w = arith.extf %v : vector<8xf16> to vector<8xf32>
  loop.store %w, %y[lane]
}

// -----

// Only a value that may come from any f32 is tested for NaN, and only arithmetic is rounded.
// CHECK-LABEL: loop.kernel @to_bfloat16
// CHECK: arith.negf
// CHECK-NOT: arith.addi
// CHECK: arith.mulf
// CHECK-NOT: loop.compare
// CHECK: arith.addi
// CHECK-NOT: loop.compare
// CHECK: arith.addf
// CHECK: loop.compare
loop.kernel @to_bfloat16(%x: memref<?xbf16>, %any: memref<?xf32>, %y: memref<?xbf16>) do {
  %v = loop.load %x[lane] : vector<8xbf16>
  %w = arith.extf %v : vector<8xbf16> to vector<8xf32>
  %negated = arith.negf %w : vector<8xf32>
  %a = arith.truncf %negated : vector<8xf32> to vector<8xbf16>
  loop.store %a, %y[lane]
  %square = arith.mulf %w, %w : vector<8xf32>
  %b = arith.truncf %square : vector<8xf32> to vector<8xbf16>
  loop.store %b, %y[lane + 8]
  %wide = loop.load %any[lane] : vector<8xf32>
  %sum = arith.addf %w, %wide : vector<8xf32>
  %c = arith.truncf %sum : vector<8xf32> to vector<8xbf16>
  loop.store %c, %y[lane + 16]
}

// -----

// One from bf16 is a shift on any target.
// CHECK-LABEL: loop.kernel @bfloat16
// CHECK: %[[BITS:.*]] = arith.shli
// CHECK-NEXT: arith.bitcast %[[BITS]] : vector<8xi32> to vector<8xf32>
loop.kernel @bfloat16(%x: memref<?xbf16>, %y: memref<?xf32>) do {
  %v = loop.load %x[lane] : vector<8xbf16>
  %w = arith.extf %v : vector<8xbf16> to vector<8xf32>
  loop.store %w, %y[lane]
}
