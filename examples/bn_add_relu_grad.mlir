// The backward pass of relu(batch_norm(x) + z), as in every residual block of a ResNet.
// RUN: fusec-opt %s --pass-pipeline=fuse-bn-add-relu-grad | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=fuse | filecheck %s --check-prefix=KERNEL
// RUN: fusec-opt %s --pass-pipeline=fuse,lower-to-cuda -t ptx | grep .entry
// RUN: fusec run %s --check --size N=2

!image = tensor<?x64x56x56xf32, #graph.dims<N>>
!channels = tensor<64xf32>

func.func @main(%dy: !image, %y: !image, %x: !image,
                %gamma: !channels, %mean: !channels, %inv_std: !channels)
    -> (!image, !channels, !channels, !image) {
  %dz = nn.relu_grad %dy, %y
  %dx, %dgamma, %dbeta = nn.batch_norm_grad %dz, %x, %gamma, %mean, %inv_std
  func.return %dx, %dgamma, %dbeta, %dz : !image, !channels, !channels, !image
}

// CHECK:      %dx, %dgamma, %dbeta, %dz = fused.bn_add_relu_grad %dy, %y, %x, %gamma, %mean, %inv_std
// CHECK-NEXT: func.return %dx, %dgamma, %dbeta, %dz

// KERNEL:     fusion.region {fuses = ["fused.bn_add_relu_grad"]
// KERNEL-NOT: fusion.region
