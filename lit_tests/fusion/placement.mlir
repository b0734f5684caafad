// RUN: fusec-opt %s --split-input-file -p fuse | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse | fusec-opt --split-input-file -p fuse | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse --pass-statistics 2>&1 | filecheck %s --check-prefix=WHY

// Views of the operands go with the call. The ops on either side do not.
// CHECK-LABEL: @library
// CHECK:      fusion.region {stored = ["graph.matmul is placed on a library, and ops of different placement do not fuse"]} :
// CHECK-NEXT:   graph.tanh
// CHECK:      fusion.region {{.*}} attributes {placement = "library"}
// CHECK-NEXT:   graph.transpose
// CHECK-NEXT:   graph.matmul {{.*}} attributes {placement = "library"}
// CHECK-NEXT:   fusion.yield
// CHECK:      fusion.region
// CHECK-NEXT:   graph.exp
func.func @library(%x: tensor<8x16xf32>, %w: tensor<32x16xf32>) -> tensor<8x32xf32> {
  %a = graph.tanh %x
  %t = graph.transpose %w {permutation = [1, 0]}
  %p = graph.matmul %a, %t attributes {placement = "library"}
  %y = graph.exp %p
  func.return %y : tensor<8x32xf32>
}

// -----

// A composite's parts stay together, and take in nothing else.
// CHECK-LABEL: @unfused_composite
// CHECK:      graph.tanh
// CHECK-NEXT: fusion.yield
// CHECK:      fusion.region {stored = ["nn.softmax is placed unfused, so it has kernels of its own"]} attributes {placement = "unfused"}
// CHECK-NOT:  fusion.region
// CHECK:        graph.exp
// CHECK-NOT:  graph.neg
// CHECK:      fusion.region
// CHECK-NEXT:   graph.neg
func.func @unfused_composite(%x: tensor<8x16xf32>) -> tensor<8x16xf32> {
  %a = graph.tanh %x
  %p = nn.softmax %a attributes {placement = "unfused"}
  %y = graph.neg %p
  func.return %y : tensor<8x16xf32>
}

// -----

// CHECK-LABEL: @no_named_fusion
// CHECK-NOT:  fused.bn_relu
// CHECK:      attributes {placement = "unfused"}
// CHECK-NOT:  fused.bn_relu
// WHY: did not apply: nn.batch_norm is placed unfused, so it has kernels of its own
func.func @no_named_fusion(%x: tensor<8x4xf32>, %c: tensor<4xf32>) -> tensor<8x4xf32> {
  %y, %m, %s, %rm, %rv = nn.batch_norm %x, %c, %c, %c, %c attributes {placement = "unfused"}
  %z = nn.relu %y
  func.return %z : tensor<8x4xf32>
}

// -----

// Native is what an op without a placement is.
// CHECK-LABEL: @native_fuses
// CHECK:      fusion.region {fuses = ["fused.bn_relu"]
// CHECK-NOT:  fusion.region
func.func @native_fuses(%x: tensor<8x4xf32>, %c: tensor<4xf32>) -> tensor<8x4xf32> {
  %y, %m, %s, %rm, %rv = nn.batch_norm %x, %c, %c, %c, %c attributes {placement = "native"}
  %z = nn.relu %y
  func.return %z : tensor<8x4xf32>
}

// -----

// No identity removes a placed op or looks through it, and only ops placed alike are merged.
// CHECK-LABEL: @simplified
// CHECK:      attributes {placement = "unfused"}
// CHECK-NEXT:   graph.neg
// CHECK-NOT:  placement
// CHECK:      graph.neg
// CHECK:      graph.add
func.func @simplified(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = graph.neg %x attributes {placement = "unfused"}
  %b = graph.neg %x attributes {placement = "unfused"}
  %c = graph.neg %a
  %y = graph.add %b, %c
  func.return %y : tensor<8xf32>
}
