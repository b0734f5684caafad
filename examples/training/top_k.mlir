// The five likeliest of a thousand classes.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}5 kernels

!best = tensor<?x5xf32, #graph.dims<N>>
!classes = tensor<?x5xi64, #graph.dims<N>>

func.func @main(%scores: tensor<?x1000xf32, #graph.dims<N>>) -> (!best, !classes) {
  %best, %classes = graph.top_k %scores {k = 5}
  func.return %best, %classes : !best, !classes
}
