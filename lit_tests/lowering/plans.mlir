// RUN: fusec-opt %s --split-input-file -p 'lower-to-loops{policy=all}' | filecheck %s

// The plan stands, although the policy would make one nest of the two.
// CHECK-LABEL: func.func @two_waves
// CHECK-COUNT-2: host.launch
// CHECK-NOT:     host.launch
!t = tensor<64x512xf32>
func.func @two_waves(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %s = graph.sum %x {axes = [1], keepdims = true} attributes {plan = #fusion.plan<{shared = ["i.0"]}>}
    %q = graph.div %x, %s attributes {plan = #fusion.plan<{wave = 1, shared = ["i.0", "i.1"]}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// The two stages could share a loop body, but the plan parts them, and keeps the row in a local.
// CHECK-LABEL: loop.kernel
// CHECK-NEXT:    %[[ROW:.*]] = loop.local {size = 512}
// CHECK:         loop.store %{{.*}}, %[[ROW]][i.0]
// CHECK:         loop.nest
// CHECK-NEXT:      loop.load %[[ROW]][i.0]
!t = tensor<64x512xf32>
func.func @kept(%x: !t) -> (!t, !t) {
  %a, %b = fusion.region : !t, !t do {
    %e = graph.exp %x attributes {plan = #fusion.plan<{shared = ["i.0"], local = true}>}
    %n = graph.neg %e attributes {plan = #fusion.plan<{shared = ["i.0"], body = 1}>}
    fusion.yield %e, %n
  }
  func.return %a, %b : !t, !t
}
