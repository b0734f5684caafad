// Each stage prints, parses back unchanged, and can be taken further from its text.
// RUN: fusec-opt %s -p fuse > %t.1 && fusec-opt %t.1 > %t.same && diff %t.1 %t.same
// RUN: fusec-opt %t.1 -p lower-to-loops > %t.2 && fusec-opt %t.2 > %t.same && diff %t.2 %t.same
// RUN: fusec-opt %t.2 -p cpu-tile,cpu-stream,share-kernels > %t.3 && fusec-opt %t.3 > %t.same && diff %t.3 %t.same
// RUN: fusec-opt %t.3 -p cpu-vectorize,expand-math > %t.4 && fusec-opt %t.4 > %t.same && diff %t.4 %t.same
// RUN: fusec-opt %t.4 --print-op-generic | fusec-opt > %t.same && diff %t.4 %t.same
// RUN: fusec-opt %t.4 -t llvm-ir > %t.pieces && fusec-opt %s -p fuse,lower-to-cpu -t llvm-ir > %t.whole
// RUN: diff %t.pieces %t.whole
// RUN: fusec-opt %t.4 --print-debuginfo | fusec-opt > %t.same && diff %t.4 %t.same
// RUN: fusec-opt %t.2 -p cuda-split,share-kernels > %t.5 && fusec-opt %t.5 > %t.same && diff %t.5 %t.same
// RUN: fusec-opt %t.5 -p cuda-map-threads > %t.6 && fusec-opt %t.6 > %t.same && diff %t.6 %t.same
// RUN: fusec-opt %t.6 -t numba-cuda > %t.pieces
// RUN: fusec-opt %t.2 -p cuda-split,share-kernels,cuda-map-threads -t numba-cuda | diff - %t.pieces
// RUN: filecheck %s < %t.4
// RUN: fusec run %t.1 --check --size N=37

!rows = tensor<?x100xf32, #graph.dims<N>>
!labels = tensor<?xi32, #graph.dims<N>>

func.func @main(%x: !rows, %labels: !labels, %total: tensor<100xf32>) -> (!rows, tensor<f32>) {
  %zero = graph.fill {value = -0.0} : tensor<f32>
  %least = graph.fill {value = -inf} : tensor<f32>
  %negative = graph.lt %x, %zero
  %masked = graph.select %negative, %least, %x
  %p = nn.softmax %masked
  %running = graph.cumsum %p {axis = 1}
  %losses = nn.cross_entropy %x, %labels
  %loss = graph.mean %losses
  %columns = graph.sum %p {axes = [0]}
  graph.assign %total, %columns
  func.return %running, %loss : !rows, tensor<f32>
}

// CHECK:     loop.kernel
// CHECK-DAG: arith.constant -0.000000e+00 : f32
// CHECK-DAG: arith.constant 0xff800000 : f32
// CHECK:     func.func @main
