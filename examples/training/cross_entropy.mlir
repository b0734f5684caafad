// The loss and its gradient. With a one-hot for its targets, that is never stored.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!logits = tensor<?x1000xf32, #graph.dims<N>>
!rows = tensor<?xf32, #graph.dims<N>>

func.func @main(%logits: !logits, %labels: tensor<?xi32, #graph.dims<N>>, %dloss: !rows)
    -> (!rows, !logits) {
  %on = graph.fill {value = 0.9} : tensor<f32>
  %off = graph.fill {value = 0.0001} : tensor<f32>
  %targets = nn.one_hot %labels, %on, %off {depth = 1000}
  %loss = nn.cross_entropy %logits, %targets
  %gradient = nn.cross_entropy_grad %dloss, %logits, %targets
  func.return %loss, %gradient : !rows, !logits
}
