// dx, dgamma and dbeta from one pass over the rows.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!rows = tensor<?x768xf32, #graph.dims<N>>
!weights = tensor<768xf32>

func.func @main(%dy: !rows, %x: !rows, %gamma: !weights) -> (!rows, !weights, !weights) {
  %dx, %dgamma, %dbeta = nn.layer_norm_grad %dy, %x, %gamma
  func.return %dx, %dgamma, %dbeta : !rows, !weights, !weights
}
