// RUN: fusec-opt %s -p 'place{unfused=exp,"nn.relu" native=matmul target=cuda}' | filecheck %s --check-prefix=CHOSEN
// RUN: fusec-opt %s -p 'place{target=cuda}' --pass-statistics 2>&1 | filecheck %s --check-prefix=GPU
// RUN: fusec-opt %s -p place | filecheck %s --check-prefix=CPU
// RUN: not fusec-opt %s -p 'place{library=matmul}' 2>&1 | filecheck %s --check-prefix=LACKING
// RUN: not fusec-opt %s -p 'place{native=exp unfused=exp}' 2>&1 | filecheck %s --check-prefix=BOTH

// CHOSEN:      graph.matmul %x, %x attributes {placement = "native"}
// CHOSEN-NEXT: nn.relu %p attributes {placement = "unfused"}
// CHOSEN-NEXT: graph.exp %r attributes {placement = "native"}

// GPU:      graph.matmul %x, %x attributes {placement = "library"}
// GPU:      graph.matmul %n, %n :
// GPU:      PlaceOnLibrary did not apply: it runs natively, since cuBLAS has graph.matmul for f16, bf16, f32, f64, but not for i32

// CPU: graph.matmul %x, %x :

// LACKING: error: {{.*}}place.mlir:21:3: graph.matmul cannot be placed on a library: BLAS has graph.matmul for f32, f64, but not for f16

// BOTH: error: the pass place: 'exp' is placed both native and unfused
func.func @main(%x: tensor<8x8xf16>, %n: tensor<8x8xi32>) -> (tensor<8x8xf16>, tensor<8x8xi32>) {
  %p = graph.matmul %x, %x
  %r = nn.relu %p
  %e = graph.exp %r attributes {placement = "native"}
  %q = graph.matmul %n, %n
  func.return %e, %q : tensor<8x8xf16>, tensor<8x8xi32>
}
