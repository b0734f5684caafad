// RUN: fusec-opt %s --split-input-file -p pool-totals | filecheck %s

// Sums that are added up are one sum. Any other term is added afterwards.
// CHECK-LABEL: func.func @added
// CHECK-NEXT:    %[[P:.*]] = graph.partial_sums %b, %a, %c, %d {slots = 256}
// CHECK-NEXT:    %[[S:.*]] = graph.sum %[[P]]
// CHECK-NEXT:    graph.add %[[S]], %other
!t = tensor<100xf32>
func.func @added(%a: !t, %b: !t, %c: !t, %d: tensor<3x4xf32>, %other: tensor<f32>) -> tensor<f32> {
  %0 = graph.sum %a
  %1 = graph.sum %b
  %2 = graph.sum %c
  %3 = graph.sum %d
  %4 = graph.add %0, %other
  %5 = graph.add %1, %4
  %6 = graph.add %2, %3
  %7 = graph.add %5, %6
  func.return %7 : tensor<f32>
}

// -----

// Separate sums are rows. One that needs another's total is not among them.
// CHECK-LABEL: func.func @separate
// CHECK:         %[[P:.*]] = graph.partial_sums %a, %b, %c, %d {
// CHECK:         graph.sum %[[P]] {axes = [1]}
// CHECK:         %scaled = graph.mul %e,
// CHECK:         graph.sum %scaled
!t = tensor<100xf32>
!s = tensor<f32>
func.func @separate(%a: !t, %b: !t, %c: !t, %d: !t, %e: !t) -> (!s, !s, !s, !s) {
  %0 = graph.sum %a
  %scaled = graph.mul %e, %0
  %1 = graph.sum %scaled
  %2 = graph.sum %b
  %3 = graph.sum %c
  %4 = graph.sum %d
  func.return %1, %2, %3, %4 : !s, !s, !s, !s
}

// -----

// CHECK-LABEL: func.func @all_true
// CHECK:         %[[ANY:.*]] = graph.any_of %{{.*}}, %{{.*}}, %{{.*}}, %d :
// CHECK-NEXT:    graph.not %[[ANY]]
!t = tensor<100xi1>
func.func @all_true(%a: !t, %b: !t, %c: !t, %d: !t) -> tensor<i1> {
  %0 = graph.all %a
  %1 = graph.all %b
  %2 = graph.all %c
  %3 = graph.any %d
  %4 = graph.not %3
  %5 = graph.and %0, %1
  %6 = graph.and %2, %4
  %7 = graph.and %5, %6
  func.return %7 : tensor<i1>
}

// -----

// Near miss: each float16 total is rounded, and may overflow.
// CHECK-LABEL: func.func @rounded
// CHECK-NOT:     partial_sums
!t = tensor<100xf16>
func.func @rounded(%a: !t, %b: !t, %c: !t, %d: !t) -> tensor<f16> {
  %0 = graph.sum %a
  %1 = graph.sum %b
  %2 = graph.sum %c
  %3 = graph.sum %d
  %4 = graph.add %0, %1
  %5 = graph.add %2, %3
  %6 = graph.add %4, %5
  func.return %6 : tensor<f16>
}

// -----

// Near miss: sums over one tensor are siblings, which read it once.
// CHECK-LABEL: func.func @siblings
// CHECK-NOT:     partial_sums
!s = tensor<f32>
func.func @siblings(%x: tensor<100xf32>) -> (!s, !s, !s, !s) {
  %x2 = graph.mul %x, %x
  %x3 = graph.mul %x2, %x
  %x4 = graph.mul %x2, %x2
  %0 = graph.sum %x
  %1 = graph.sum %x2
  %2 = graph.sum %x3
  %3 = graph.sum %x4
  func.return %0, %1, %2, %3 : !s, !s, !s, !s
}
