// Two norms that do not depend on each other share a launch.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!image = tensor<?x32x9x9xf32, #graph.dims<N>>
!rows = tensor<100x512xf32>

func.func @main(%x: !image, %gamma: tensor<32xf32>, %rows: !rows) -> (!image, !rows) {
  %y = nn.group_norm %x, %gamma {groups = 8}
  %z = nn.rms_norm %rows
  func.return %y, %z : !image, !rows
}
