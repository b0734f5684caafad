// Locations survive fusing, decomposing and lowering.
// RUN: fusec-opt %s -p fuse-bn-add-relu-grad --print-debuginfo | filecheck %s --check-prefix=NAMED
// RUN: fusec-opt %s -p fuse,lower-to-loops --print-debuginfo | filecheck %s --check-prefix=LOOPS
// RUN: fusec-opt %s -p fuse --print-debuginfo | fusec-opt --print-debuginfo | filecheck %s --check-prefix=AGAIN

!t = tensor<2x3x5xf32>
!c = tensor<3xf32>
func.func @main(%dy: !t, %y: !t, %x: !t, %c: !c) -> !t {
  %dz = nn.relu_grad %dy, %y
  %dx, %dgamma, %dbeta = nn.batch_norm_grad %dz, %x, %c, %c, %c
  %e = graph.exp %dx
  func.return %e : !t
}

// NAMED: fused.bn_relu_grad {{.*}} loc(fused[{{.*}}locations.mlir":9:3{{.*}}locations.mlir":10:3
// LOOPS: math.exp {{.*}}locations.mlir":11:3)
// AGAIN: graph.select {{.*}}"nn.relu_grad"{{.*}}locations.mlir":9:3
