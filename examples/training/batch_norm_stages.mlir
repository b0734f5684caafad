// Batch norm in two stages. Workers would pool the statistics between them.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!image = tensor<?x16x14x14xf32, #graph.dims<N>>
!channels = tensor<16xf32>

func.func @main(%x: !image, %gamma: !channels, %beta: !channels, %m: !channels, %v: !channels)
    -> !image {
  %mean, %variance, %count = nn.batch_norm_reduce %x
  %y, %used_mean, %inv_std, %new_m, %new_v =
      nn.batch_norm_update %x, %gamma, %beta, %m, %v, %mean, %variance, %count
  graph.assign %m, %new_m
  graph.assign %v, %new_v
  func.return %y : !image
}
