// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-cpu | fusec-opt --split-input-file | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-cuda | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'compile{target=numba}' | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse-regions | filecheck %s --check-prefix=PLANNED

// CHECK-LABEL: func.func @in_place
// CHECK-NEXT: %[[C:.*]] = host.alloc
// CHECK-NEXT: host.gemm %x, %w, %[[C]] {sizes = [3, N, 8, 16], offsets = [0, 32], strides = {{\[\[}}16*N, 16, 1], [0, 1, 16]]}
// CHECK-NEXT: func.return %[[C]]
func.func @in_place(%x: tensor<3x?x16xf32, #graph.dims<N>>, %w: tensor<10x16xf32>) -> tensor<3x?x8xf32, #graph.dims<N>> {
  %s = graph.slice %w {start = [2, 0], size = [8, 16]}
  %t = graph.transpose %s {permutation = [1, 0]}
  %p = graph.matmul %x, %t attributes {placement = "library"}
  func.return %p : tensor<3x?x8xf32, #graph.dims<N>>
}

// -----

// BLAS cannot step along both axes.
// CHECK-LABEL: func.func @copied
// CHECK:      host.call %x, %[[COPY:[a-z0-9]+]]
// CHECK:      host.gemm %[[COPY]], %w,
// PLANNED-LABEL: func.func @in_place
// PLANNED-NOT:   graph.copy
// PLANNED-LABEL: func.func @copied
// PLANNED-NEXT:  fusion.region {stored = ["the library cannot read it as it lies"]}
// PLANNED:       graph.copy {{.*}} #fusion.plan
func.func @copied(%x: tensor<4x32xf32>, %w: tensor<16x8xf32>) -> tensor<4x8xf32> {
  %s = graph.slice %x {start = [0, 0], size = [4, 16], step = [1, 2]}
  %p = graph.matmul %s, %w attributes {placement = "library"}
  func.return %p : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: func.func @no_terms
// CHECK-NEXT: host.alloc {strides = [8, 1], zeroed = true}
// CHECK-NEXT: func.return
func.func @no_terms(%x: tensor<4x0xf32>, %w: tensor<0x8xf32>) -> tensor<4x8xf32> {
  %p = graph.matmul %x, %w attributes {placement = "library"}
  func.return %p : tensor<4x8xf32>
}
