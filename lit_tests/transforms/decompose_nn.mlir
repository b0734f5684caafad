// RUN: fusec-opt %s --pass-pipeline=decompose,simplify | filecheck %s
// RUN: fusec-opt %s --pass-pipeline='place{library=matmul}' | filecheck %s --check-prefix=PLACED
// RUN: fusec-opt %s --pass-pipeline='place{library=attention}' | filecheck %s --check-prefix=PLACED
// RUN: fusec-opt %s --pass-pipeline='place{target=cuda}' | filecheck %s --check-prefix=PLACED

// Masks apply in order. The log-sum-exp is not read, so it is not computed.
// CHECK-LABEL: @attention(
// CHECK:       %[[PRODUCT:.*]] = graph.contract
// CHECK:       %[[SCALE:.*]] = graph.fill {value = 0.25}
// CHECK:       %[[SCALED:.*]] = graph.mul %[[PRODUCT]], %[[SCALE]]
// CHECK:       %[[BIASED:.*]] = graph.add %[[SCALED]], %bias
// CHECK:       graph.select %seen, %[[BIASED]]
// CHECK:       graph.shifted_exp
// CHECK-NOT:   graph.log
// CHECK:       graph.contract
// PLACED-LABEL: @attention(
// PLACED-COUNT-2: graph.matmul {{.*}}placement = "library"
func.func @attention(%q: tensor<4x5x16xf32>, %k: tensor<2x7x16xf32>, %v: tensor<2x7x8xf32>, %bias: tensor<5x7xf32>, %seen: tensor<7xi1>) -> tensor<4x5x8xf32> {
  %y, %log = nn.attention %q, %k, %v, %bias, %seen
  func.return %y : tensor<4x5x8xf32>
}

// With the saved results there is no maximum to find. Shared heads add up their gradients.
// CHECK-LABEL: @attention_grad(
// CHECK-NOT:   graph.max
// CHECK:       graph.exp
// CHECK:       graph.sum {{.*}} : tensor<2x7x16xf32>
// CHECK:       graph.sum {{.*}} : tensor<2x7x8xf32>
func.func @attention_grad(%y: tensor<4x5x8xf32>, %q: tensor<4x5x16xf32>, %k: tensor<2x7x16xf32>, %v: tensor<2x7x8xf32>, %log: tensor<4x5xf32>) -> (tensor<4x5x16xf32>, tensor<2x7x16xf32>, tensor<2x7x8xf32>) {
  %dq, %dk, %dv = nn.attention_grad %y, %q, %k, %v, %y, %log {saved = true, causal = true, past = 2}
  func.return %dq, %dk, %dv : tensor<4x5x16xf32>, tensor<2x7x16xf32>, tensor<2x7x8xf32>
}

// At a stride of 1 the input's gradient is one convolution, with the window flipped.
// CHECK-LABEL: @conv_input_grad(
// CHECK-SAME:  -> tensor
// CHECK-NOT:   %x
// CHECK:       graph.slice {{.*}}step = [1, 1, -1]
// CHECK:       graph.contract
// CHECK-NOT:   graph.contract
// CHECK:       return
func.func @conv_input_grad(%dy: tensor<2x16x8xf32>, %x: tensor<2x8x10xf32>, %w: tensor<16x8x3xf32>) -> tensor<2x8x10xf32> {
  %dx = nn.conv_input_grad %dy, %x, %w
  func.return %dx : tensor<2x8x10xf32>
}

// CHECK-LABEL: @conv_weight_grad(
// CHECK:       graph.windows %x
// CHECK:       graph.contract {{.*}} : tensor<1x8x3x16xf32>
func.func @conv_weight_grad(%dy: tensor<2x16x4xf32>, %x: tensor<2x8x10xf32>, %w: tensor<16x8x3xf32>) -> tensor<16x8x3xf32> {
  %dw = nn.conv_weight_grad %dy, %x, %w {stride = [2]}
  func.return %dw : tensor<16x8x3xf32>
}

// Two windows cover each element. Nothing is scattered.
// CHECK-LABEL: @max_pool_grad(
// CHECK-NOT:   scatter
// CHECK:       graph.windows {{.*}}size = [2]
// CHECK-NOT:   scatter
// CHECK:       return
func.func @max_pool_grad(%dy: tensor<2x8x4xf32>, %x: tensor<2x8x10xf32>) -> tensor<2x8x10xf32> {
  %dx = nn.max_pool_grad %dy, %x {size = [3], stride = [2]}
  func.return %dx : tensor<2x8x10xf32>
}

// Windows that lie side by side need no test and no sum.
// CHECK-LABEL: @avg_pool_grad(
// CHECK-SAME:  -> tensor
// CHECK-NOT:   {{graph.select|graph.add|%x}}
// CHECK:       graph.broadcast
func.func @avg_pool_grad(%dy: tensor<2x8x5xf32>, %x: tensor<2x8x10xf32>) -> tensor<2x8x10xf32> {
  %dx = nn.avg_pool_grad %dy, %x {size = [2], stride = [2]}
  func.return %dx : tensor<2x8x10xf32>
}

// Given the statistics, it takes no root.
// CHECK-LABEL: @layer_norm_grad(
// CHECK-NOT:   graph.sqrt
// CHECK:       graph.sub %x, %mean
// CHECK-NOT:   graph.sqrt
func.func @layer_norm_grad(%dy: tensor<2x8xf32>, %x: tensor<2x8xf32>, %gamma: tensor<8xf32>, %mean: tensor<2x1xf32>, %inv_std: tensor<2x1xf32>) -> tensor<2x8xf32> {
  %dx, %dgamma, %dbeta = nn.layer_norm_grad %dy, %x, %gamma, %mean, %inv_std
  func.return %dx : tensor<2x8xf32>
}

// CHECK-LABEL: @activation_grads(
// CHECK:       graph.sum {{.*}}axes = [0]
// CHECK:       graph.exp %y
// CHECK:       graph.erf
func.func @activation_grads(%dy: tensor<2x8xf32>, %y: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %a = nn.softmax_grad %dy, %y {axis = 0}
  %b = nn.log_softmax_grad %a, %y
  %c = nn.gelu_grad %b, %y
  func.return %c : tensor<2x8xf32>
}
