// RUN: fusec-opt %s --pass-pipeline=fuse-bn-add-relu-grad | filecheck %s

!t = tensor<?x3x5x5xf32, #graph.dims<N>>
!nhwc = tensor<?x5x5x3xf32, #graph.dims<N>>
!c = tensor<3xf32>

// CHECK-LABEL: @forward(
// CHECK-NEXT:  %out, %mean, %r, %m, %v = fused.bn_relu %x, %c, %c, %c, %c {epsilon = 0.5, momentum = 0.25}
// CHECK-NEXT:  return %out, %m, %v
func.func @forward(%x: !t, %c: !c) -> (!t, !c, !c) {
  %y, %mean, %r, %m, %v = nn.batch_norm %x, %c, %c, %c, %c {epsilon = 0.5, momentum = 0.25}
  %out = nn.relu %y
  func.return %out, %m, %v : !t, !c, !c
}

// CHECK-LABEL: @residual_first(
// CHECK-NEXT:  fused.bn_add_relu %x, %c, %c, %c, %c, %z {axis = -1}
// CHECK-NEXT:  return
func.func @residual_first(%x: !nhwc, %z: !nhwc, %c: !c) -> !nhwc {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c {axis = -1}
  %sum = graph.add %z, %y#0
  %out = nn.relu %sum
  func.return %out : !nhwc
}

// A reader of the statistics moves below the fused op, and the residual stays above it.
// CHECK-LABEL: @reorders(
// CHECK-NEXT:  %z = graph.neg %x
// CHECK-NEXT:  fused.bn_add_relu %x, %c, %c, %c, %c, %z
// CHECK-NEXT:  graph.assign %c, %m
func.func @reorders(%x: !t, %c: !c) -> !t {
  %y, %mean, %r, %m, %v = nn.batch_norm %x, %c, %c, %c, %c
  graph.assign %c, %m
  %z = graph.neg %x
  %sum = graph.add %y, %z
  %out = nn.relu %sum
  func.return %out : !t
}

// Of two batch norms, the one whose result is private is fused.
// CHECK-LABEL: @two_norms(
// CHECK-NEXT:  %[[Y:[a-z]+]], {{.*}} = nn.batch_norm %a
// CHECK-NEXT:  fused.bn_add_relu %b, %c, %c, %c, %c, %[[Y]]
func.func @two_norms(%a: !t, %b: !t, %c: !c) -> (!t, !t) {
  %p:5 = nn.batch_norm %a, %c, %c, %c, %c
  %q:5 = nn.batch_norm %b, %c, %c, %c, %c
  %sum = graph.add %p#0, %q#0
  %out = nn.relu %sum
  func.return %out, %p#0 : !t, !t
}

// CHECK-LABEL: @gradient(
// CHECK-NEXT:  %dx, %dgamma, %dbeta = fused.bn_relu_grad %dy, %y, %x, %c, %c, %c {axis = 3}
// CHECK-NEXT:  return %dx
func.func @gradient(%dy: !nhwc, %y: !nhwc, %x: !nhwc, %c: !c) -> !nhwc {
  %dz = nn.relu_grad %dy, %y
  %dx, %dgamma, %dbeta = nn.batch_norm_grad %dz, %x, %c, %c, %c {axis = 3}
  func.return %dx : !nhwc
}

// The residual branch reads dz early and twice, and results are used out of order.
// CHECK-LABEL: @residual_gradient(
// CHECK-NEXT:  %dx, %dgamma, %dbeta, %dz = fused.bn_add_relu_grad %dy, %y, %x, %c, %c, %c
// CHECK-NEXT:  %twice = graph.add %dz, %dz
// CHECK-NEXT:  return %dbeta, %dx, %dx, %twice
func.func @residual_gradient(%dy: !t, %y: !t, %x: !t, %c: !c) -> (!c, !t, !t, !t) {
  %dz = nn.relu_grad %dy, %y
  %twice = graph.add %dz, %dz
  %dx, %dgamma, %dbeta = nn.batch_norm_grad %dz, %x, %c, %c, %c
  func.return %dbeta, %dx, %dx, %twice : !c, !t, !t, !t
}
