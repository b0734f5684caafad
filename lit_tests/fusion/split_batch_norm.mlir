// RUN: fusec-opt %s --split-input-file -p split-batch-norm | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse-bn-add-relu-grad,split-batch-norm | filecheck %s

// The statistics of a float16 tensor pass between the stages in float32.
// CHECK-LABEL: func.func @forward
// CHECK-NEXT:    nn.batch_norm_reduce %x {axis = -1} : tensor<3xf32>, tensor<3xf32>, tensor<f32>
// CHECK-NEXT:    nn.batch_norm_update %x, {{.*}} {axis = -1, momentum = 0.5}
// CHECK-NEXT:    nn.relu
!t = tensor<4x5x3xf16>
!c = tensor<3xf16>
func.func @forward(%x: !t, %g: !c) -> !t {
  %y, %mean, %inv, %m, %v = nn.batch_norm %x, %g, %g, %g, %g {axis = -1, momentum = 0.5}
  %out = nn.relu %y
  func.return %out : !t
}

// -----

// CHECK-LABEL: func.func @backward
// CHECK-NEXT:    nn.batch_norm_grad_reduce %dy, %x, %mean, %inv
// CHECK-NEXT:    nn.batch_norm_grad_update %dy, %x, %g, %mean, %inv,
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @backward(%dy: !t, %x: !t, %g: !c, %mean: !c, %inv: !c) -> (!t, !c) {
  %dx, %dg, %db = nn.batch_norm_grad %dy, %x, %g, %mean, %inv
  func.return %dx, %dg : !t, !c
}

// -----

// Near miss: outside training there is one stage.
// CHECK-LABEL: func.func @inference
// CHECK-NEXT:    nn.batch_norm %x
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @inference(%x: !t, %g: !c) -> !t {
  %y, %mean, %inv, %m, %v = nn.batch_norm %x, %g, %g, %g, %g {training = false}
  func.return %y : !t
}
