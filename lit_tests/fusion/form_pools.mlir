// RUN: fusec-opt %s --split-input-file -p plan-pools | filecheck %s --check-prefix=PLAN
// RUN: fusec-opt %s --split-input-file -p form-pools --pass-statistics 2> %t | filecheck %s --check-prefix=FORM
// RUN: filecheck %s --check-prefix=STATISTICS < %t

// STATISTICS: 1 PoolSeparateTotals

// The sums of a pool come to stand side by side. One that needs another's total is not among them.
// PLAN-LABEL: func.func @unmarked
// PLAN-NEXT:    graph.sum %a attributes {pool = 0 : i64}
// PLAN-NEXT:    graph.sum %b attributes {pool = 0 : i64}
// PLAN-NEXT:    graph.sum %c attributes {pool = 0 : i64}
// PLAN-NEXT:    graph.sum %d attributes {pool = 0 : i64}
// PLAN-NEXT:    %scaled = graph.mul
// PLAN-NEXT:    graph.sum %scaled : tensor
// FORM-LABEL: func.func @unmarked
// FORM-NOT:     graph.partial_sums
!t = tensor<100xf32>
!s = tensor<f32>
func.func @unmarked(%a: !t, %b: !t, %c: !t, %d: !t) -> (!s, !s, !s, !s) {
  %0 = graph.sum %a
  %scaled = graph.mul %d, %0
  %1 = graph.sum %scaled
  %2 = graph.sum %b
  %3 = graph.sum %c
  %4 = graph.sum %d
  func.return %1, %2, %3, %4 : !s, !s, !s, !s
}

// -----

// The marks are followed, however few the sums are.
// FORM-LABEL: func.func @marked
// FORM-NEXT:    %[[P:.*]] = graph.partial_sums %a, %b {
// FORM-NEXT:    graph.sum %[[P]] {axes = [1]}
// FORM:         graph.sum %c : tensor
!t = tensor<100xf32>
!s = tensor<f32>
func.func @marked(%a: !t, %b: !t, %c: !t) -> (!s, !s, !s) {
  %0 = graph.sum %a attributes {pool = 0}
  %1 = graph.sum %b attributes {pool = 0}
  %2 = graph.sum %c
  func.return %0, %1, %2 : !s, !s, !s
}
