// RUN: fusec-opt %s --pass-pipeline=simplify,fuse-fill-mul | filecheck %s
// RUN: fusec-opt %s --pass-pipeline='builtin.module(simplify, fuse-fill-mul)' | filecheck %s
// RUN: fusec-opt --pass-pipeline 'builtin.module(func.func(cse), fuse-fill-mul)' < %s | filecheck %s
// RUN: xdsl-opt %s -p simplify,fuse-fill-mul | filecheck %s
// RUN: fusec-opt %s -p fuse --pass-statistics -o %t 2>&1 | filecheck %s --check-prefix=STATISTICS
// RUN: fusec-opt %s -p 'fuse,lower-to-cpu{vector-bits=128}' -t llvm-ir | filecheck %s --check-prefix=LLVM
// RUN: xdsl-opt %s -p 'fuse,lower-to-cpu{vector-bits=128}' -t llvm-ir | filecheck %s --check-prefix=LLVM
// RUN: fusec-opt %s -p fuse,lower-to-cpu -t asm | filecheck %s --check-prefix=ASM
// RUN: fusec bench %s | filecheck %s --check-prefix=BENCH
// RUN: fusec explain %s | filecheck %s --check-prefix=EXPLAIN
// RUN: fusec explain %s --dot | filecheck %s --check-prefix=DOT

func.func @main(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %two = graph.fill {value = 2.5} : tensor<f32>
  %y = graph.mul %two, %x
  func.return %y : tensor<1000xf32>
}

// CHECK: fused.scale %x {factor = 2.5}

// STATISTICS:     Pass statistics:
// STATISTICS-DAG: 0 FuseBnAddReluGrad
// STATISTICS-DAG: 1 FuseFillMul

// LLVM: define void @"kernel0"
// LLVM: fmul <16 x float>
// ASM:  kernel0:

// BENCH:      lost time floor floor/time calls kernel
// BENCH-NEXT: % 1 kernel 0 (fused.scale): fused.scale
// BENCH-NEXT: shapes: 1000xf32 -> 1000xf32

// EXPLAIN:      kernel 0 (fused.scale)
// EXPLAIN-NEXT: ops: fused.scale
// EXPLAIN-NEXT: source: {{.*}}pipelines.mlir:15
// DOT:          subgraph cluster_0
