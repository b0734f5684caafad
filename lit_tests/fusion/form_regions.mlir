// RUN: fusec-opt %s --split-input-file -p form-regions --pass-statistics 2> %t | filecheck %s
// RUN: filecheck %s --check-prefix=STATISTICS < %t

// STATISTICS:      2 CopyIntoRegions
// STATISTICS-NEXT: 2 FuseIntoRegion
// STATISTICS-NEXT: 2 OpenRegion

// The plan is followed as it stands. Both kernels negate, and only the first keeps the product.
// CHECK-LABEL: func.func @planned
// CHECK-NEXT:    %e, %s = fusion.region {stored = ["asked for", "needed later"]}
// CHECK-NEXT:      %[[N:.*]] = graph.neg %x : tensor
// CHECK-NEXT:      %[[P:.*]] = graph.mul %[[N]], %x attributes {plan = #fusion.plan<{shared = ["i.0"]}>}
// CHECK-NEXT:      %[[E:.*]] = graph.exp %[[P]] attributes {plan = #fusion.plan<{shared = ["i.0"]}>}
// CHECK-NEXT:      %[[S:.*]] = graph.sum %[[P]]
// CHECK-NEXT:      fusion.yield %[[E]], %[[S]]
// CHECK:         %y = fusion.region
// CHECK-NEXT:      %[[M:.*]] = graph.neg %x : tensor
// CHECK-NEXT:      %[[Q:.*]] = graph.mul %[[M]], %x : tensor
// CHECK-NEXT:      graph.add %[[Q]], %s : tensor
// CHECK-NEXT:      graph.tanh
// CHECK:         func.return %e, %y
!t = tensor<100xf32>
func.func @planned(%x: !t) -> (!t, !t) {
  %n = graph.neg %x
  %p = graph.mul %n, %x attributes {plan = #fusion.plan<{kernel = 0, shared = ["i.0"]}>}
  %e = graph.exp %p attributes {plan = #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "asked for"}>}
  %s = graph.sum %p attributes {plan = #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "needed later"}>}
  %a = graph.add %p, %s
  %y = graph.tanh %a attributes {plan = #fusion.plan<{kernel = 1, shared = ["i.0"], stored = "asked for"}>}
  func.return %e, %y : !t, !t
}

// -----

// Without a plan, nothing is fused.
// CHECK-LABEL: func.func @unplanned
// CHECK-NOT:     fusion.region
func.func @unplanned(%x: tensor<100xf32>) -> tensor<100xf32> {
  %n = graph.neg %x
  %y = graph.exp %n
  func.return %y : tensor<100xf32>
}
