// RUN: fusec-opt %s -p 'set-target{processor=neon}' | fusec-opt -p 'fuse,lower-to-cpu' -t asm | filecheck %s --check-prefix=NEON
// RUN: fusec-opt %s -p 'fuse,lower-to-cpu{processor=avx512}' -t asm | filecheck %s --check-prefix=AVX512
// RUN: fusec-opt %s -p 'fuse{processor=zen5},lower-to-cpu{vector-bits=256}' | filecheck %s --check-prefix=NARROWED
// RUN: fusec-opt %s -p 'fuse{processor=zen5},lower-to-cuda' | filecheck %s --check-prefix=GPU
// RUN: not fusec-opt %s -p 'lower-to-cpu{processor=h100}' 2>&1 | filecheck %s --check-prefix=UNKNOWN

// NEON: fmul v{{[0-9]+}}.4s
// AVX512: vmulps {{.*}}%zmm
// NARROWED: name = "zen5", {{.*}}vector_bits = 256, registers = 16, {{.*}}cache_bytes = [49152,
// GPU: name = "h100"
// UNKNOWN: unknown processor 'h100' (there are: sse, avx2,
func.func @main(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %y = graph.mul %x, %x
  func.return %y : tensor<1000xf32>
}
