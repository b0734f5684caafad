// RUN: fusec-opt %s --split-input-file --pass-pipeline='set-target{processor=zen5},raise-composites,bound-attention' | filecheck %s
// RUN: fusec-opt %s --split-input-file --pass-pipeline='fuse{target=cpu processor=zen5},schedule-for-cpu' | fusec-opt --split-input-file | filecheck %s --check-prefix=TILED

!cache = tensor<2x?x64xbf16, #graph.dims<N>>

// Repeated heads become rows. The kernel takes dot products of the keys where they lie, and is
// called a second time to merge its parts.
// CHECK-LABEL: @repeated(
// CHECK-NOT:   graph.copy
// CHECK:       nn.attention {{.*}}cached = true{{.*}} : tensor<2x1x3x64xbf16>
// TILED:       loop.reduce {{.*}}lanes = 4
// TILED-LABEL: @repeated(
// TILED-NOT:   host.alloc {{.*}}xbf16, #graph.dims
// TILED:       host.call {{.*}}kernel = [[KERNEL:"[a-z0-9]*"]]
// TILED:       host.call {{.*}}kernel = [[KERNEL]]
// TILED-NOT:   host.call
// TILED:       func.return
func.func @repeated(%q: tensor<6x1x64xbf16>, %cache: !cache) -> tensor<6x1x64xbf16> {
  %0 = graph.reshape %cache : tensor<2x1x?x64xbf16, #graph.dims<N>>
  %1 = graph.broadcast %0 : tensor<2x3x?x64xbf16, #graph.dims<N>>
  %2 = graph.copy %1
  %k = graph.reshape %2 : tensor<6x?x64xbf16, #graph.dims<N>>
  %y, %l = nn.attention %q, %k, %k
  func.return %y : tensor<6x1x64xbf16>
}

// -----

!cache = tensor<2x?x64xf32, #graph.dims<N>>

// Heads that are tiled are not consecutive, so they make no groups.
// CHECK-LABEL: @tiled(
// CHECK:       nn.attention {{.*}}cached = true{{.*}} : tensor<6x1x64xf32>
func.func @tiled(%q: tensor<6x1x64xf32>, %cache: !cache) -> tensor<6x1x64xf32> {
  %0 = graph.broadcast %cache : tensor<3x2x?x64xf32, #graph.dims<N>>
  %k = graph.reshape %0 : tensor<6x?x64xf32, #graph.dims<N>>
  %y, %l = nn.attention %q, %k, %k
  func.return %y : tensor<6x1x64xf32>
}

// -----

!queries = tensor<2x?x64xf32, #graph.dims<Q>>
!cache = tensor<2x?x64xf32, #graph.dims<N>>

// Any number of queries gets a version that packs the keys, and one that does not.
// CHECK-LABEL: @any_queries(
// CHECK:       nn.attention {{.*}}bounded = true, cached = true
// TILED-LABEL: @tiled(
// TILED:       loop.nest {{.*}}packed_terms
// TILED:       loop.reduce {{.*}}lanes = 4
// TILED-LABEL: @any_queries(
func.func @any_queries(%q: !queries, %k: !cache) -> !queries {
  %y, %l = nn.attention %q, %k, %k {causal = true, past = N - Q}
  func.return %y : !queries
}

// -----

// Many queries repay a pass over the keys, and so keep the rule that a hidden NaN spreads.
// CHECK-LABEL: @many_queries(
// CHECK-NOT:   cached
// CHECK:       func.return
func.func @many_queries(%q: tensor<2x512x64xf32>, %k: tensor<2x1024x64xf32>) -> tensor<2x512x64xf32> {
  %y, %l = nn.attention %q, %k, %k {causal = true}
  func.return %y : tensor<2x512x64xf32>
}

// -----

// A bias with its heads innermost is copied if a batch shares it, and not if it is read once.
// CHECK-LABEL: @bias(
// CHECK:       %[[ROWS:.*]] = graph.copy %bias {order = [0, 1, 2]}
// CHECK:       nn.attention %x, %x, %x, %[[ROWS]]
// CHECK:       nn.attention %one, %one, %one, %bias
func.func @bias(%x: tensor<8x3x49x24xf32>, %one: tensor<3x49x24xf32>, %table: tensor<49x49x3xf32>) -> (tensor<8x3x49x24xf32>, tensor<3x49x24xf32>) {
  %bias = graph.transpose %table {permutation = [2, 0, 1]}
  %y, %0 = nn.attention %x, %x, %x, %bias
  %z, %1 = nn.attention %one, %one, %one, %bias
  func.return %y, %z : tensor<8x3x49x24xf32>, tensor<3x49x24xf32>
}

// -----

// A factor of a cache joins the scale. One of computed keys stays with the op that computes them.
// CHECK-LABEL: @scaled(
// CHECK:       nn.attention {{.*}}scale = 0.5
// CHECK:       graph.mul
// CHECK:       nn.attention {{.*}}scale = 1.0
func.func @scaled(%q: tensor<2x1x8xf32>, %k: tensor<2x8x9xf32>, %v: tensor<2x9x8xf32>) -> (tensor<2x1x8xf32>, tensor<2x1x8xf32>) {
  %half = graph.fill {value = 0.5} : tensor<f32>
  %0 = graph.mul %k, %half
  %1 = graph.matmul %q, %0
  %2 = nn.softmax %1 {axis = -1}
  %y = graph.matmul %2, %v
  %3 = graph.tanh %k
  %4 = graph.mul %3, %half
  %5 = graph.matmul %q, %4
  %6 = nn.softmax %5 {axis = -1}
  %z = graph.matmul %6, %v
  func.return %y, %z : tensor<2x1x8xf32>, tensor<2x1x8xf32>
}

// -----

// The weights of many queries are rounded for the dot instruction, and those of one are not.
// CHECK-LABEL: @rounded(
// CHECK:       nn.attention %x, {{.*}}narrow = true
// CHECK-NOT:   narrow
func.func @rounded(%x: tensor<2x32x8xbf16>, %one: tensor<2x1x8xbf16>) -> (tensor<2x32x8xbf16>, tensor<2x1x8xbf16>) {
  %y, %0 = nn.attention %x, %x, %x {narrow = true}
  %z, %1 = nn.attention %one, %x, %x {narrow = true}
  func.return %y, %z : tensor<2x32x8xbf16>, tensor<2x1x8xbf16>
}
