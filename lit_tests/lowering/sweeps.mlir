// RUN: fusec-opt %s --split-input-file --pass-pipeline='fuse{target=cpu processor=zen5},lower-to-loops' | filecheck %s
// RUN: fusec-opt %s --split-input-file --pass-pipeline='fuse{target=cpu processor=zen5},schedule-for-cpu' | fusec-opt --split-input-file | filecheck %s --check-prefix=TILED

// An online softmax is found from the primitives. Its locals hold one block of a row.
// CHECK:       loop.nest {{.*}}swept
// CHECK:       loop.reduce {{.*}}{kind = "max", online = true}
// CHECK:       loop.reduce {{.*}}{kind = "add", online = true}
// CHECK:       loop.reduce {{.*}}online = true, lanes
// CHECK-LABEL: @online(
// TILED:       loop.for {var = {{.*}}, stop = floordiv({{.*}}, 512)}
// TILED:       math.exp
// TILED-LABEL: @online(
func.func @online(%q: tensor<4x99x64xf32>, %k: tensor<4x64x8192xf32>, %v: tensor<4x8192x64xf32>) -> tensor<4x99x64xf32> {
  %s = graph.matmul %q, %k
  %m = graph.max %s {axes = [-1], keepdims = true}
  %e = graph.shifted_exp %s, %m
  %l = graph.sum %e {axes = [-1], keepdims = true}
  %o = graph.matmul %e, %v
  %y = graph.div %o, %l
  func.return %y : tensor<4x99x64xf32>
}

// -----

// No factor would correct a sum of squares.
// CHECK-NOT:   swept
// CHECK-LABEL: @not_linear(
func.func @not_linear(%q: tensor<4x99x64xf32>, %k: tensor<4x64x8192xf32>, %v: tensor<4x8192x64xf32>) -> tensor<4x99x64xf32> {
  %s = graph.matmul %q, %k
  %m = graph.max %s {axes = [-1], keepdims = true}
  %e = graph.shifted_exp %s, %m
  %square = graph.mul %e, %e
  %o = graph.matmul %square, %v
  func.return %o : tensor<4x99x64xf32>
}

// -----

// Weights that are returned need the final maximum.
// CHECK-NOT:   swept
// CHECK-LABEL: @weights_are_returned(
func.func @weights_are_returned(%q: tensor<4x99x64xf32>, %k: tensor<4x64x8192xf32>, %v: tensor<4x8192x64xf32>) -> (tensor<4x99x64xf32>, tensor<4x99x8192xf32>) {
  %s = graph.matmul %q, %k
  %m = graph.max %s {axes = [-1], keepdims = true}
  %e = graph.shifted_exp %s, %m
  %o = graph.matmul %e, %v
  func.return %o, %e : tensor<4x99x64xf32>, tensor<4x99x8192xf32>
}

// -----

// A causal mask bounds the loop over blocks. The gradients of k and v add up the tiles of queries.
// CHECK:       loop.bounds
// CHECK-LABEL: @causal_gradient(
// TILED:       loop.let {{.*}}{var = [[FIRST:[a-z0-9]*]]}
// TILED:       loop.for {{.*}}floordiv([[FIRST]], 64)
// TILED-COUNT-2: loop.reduce {{.*}}resume = true, lanes
// TILED-LABEL: @causal_gradient(
// TILED-NOT:   1024x1024
// TILED:       func.return
func.func @causal_gradient(%x: tensor<8x1024x64xf32>, %l: tensor<8x1024xf32>) -> (tensor<8x1024x64xf32>, tensor<8x1024x64xf32>, tensor<8x1024x64xf32>) {
  %dq, %dk, %dv = nn.attention_grad %x, %x, %x, %x, %x, %l {causal = true, saved = true}
  func.return %dq, %dk, %dv : tensor<8x1024x64xf32>, tensor<8x1024x64xf32>, tensor<8x1024x64xf32>
}

// -----

// A bias for each head would take too long to search, and a short sequence has little to skip.
// CHECK-NOT:   loop.bounds
// CHECK-LABEL: @unbounded(
func.func @unbounded(%x: tensor<8x1024x64xf32>, %bias: tensor<8x1024x1024xf32>, %short: tensor<8x100x64xf32>) -> (tensor<8x1024x64xf32>, tensor<8x100x64xf32>) {
  %y, %0 = nn.attention %x, %x, %x, %bias
  %z, %1 = nn.attention %short, %short, %short {causal = true}
  func.return %y, %z : tensor<8x1024x64xf32>, tensor<8x100x64xf32>
}
