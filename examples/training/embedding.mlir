// An embedding, and its gradient: a sum of rows by their labels.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}2 kernels

!table = tensor<100x64xf32>
!rows = tensor<?x64xf32, #graph.dims<N>>

func.func @main(%table: !table, %labels: tensor<?xi32, #graph.dims<N>>, %dy: !rows)
    -> (!rows, !table) {
  %rows = graph.gather %table, %labels
  %gradient = nn.segment_sum %dy, %labels {segments = 100}
  func.return %rows, %gradient : !rows, !table
}
