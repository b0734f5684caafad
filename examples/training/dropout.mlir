// Dropout after a bias, and a gradient that draws the mask again from the seed.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!t = tensor<?x768xf32, #graph.dims<N>>

func.func @main(%x: !t, %bias: tensor<768xf32>, %dy: !t, %seed: tensor<i64>)
    -> (!t, !t, tensor<768xf32>) {
  %biased = nn.bias_add %x, %bias
  %y, %mask = nn.dropout %biased, %seed {rate = 0.1}
  %dx = nn.dropout_grad %dy, %seed {rate = 0.1}
  %dbias = nn.bias_add_grad %dx
  func.return %y, %dx, %dbias : !t, !t, tensor<768xf32>
}
