// RUN: fusec-opt %s --pass-pipeline=fuse-float-status-addn | filecheck %s

!a = tensor<?xf32, #graph.dims<N>>
!b = tensor<3x4xf64>
!s = tensor<1xf32>

// A chain of additions counts too, and a repeated status counts twice.
// CHECK-LABEL: @count(
// CHECK-NEXT:  %count = fused.float_status_count %a, %b, %a : tensor<1xf32>
// CHECK-NEXT:  return %count
func.func @count(%a: !a, %b: !b) -> !s {
  %p = nn.float_status %a
  %q = nn.float_status %b
  %two = graph.add_n %p, %q
  %count = graph.add %two, %p
  func.return %count : !s
}

// CHECK-LABEL: @flag(
// CHECK:       fused.float_status_flag %a, %b : tensor<1xf32>
func.func @flag(%a: !a, %b: !b) -> (tensor<1xi1>, tensor<1xi1>) {
  %p = nn.float_status %a
  %q = nn.float_status %b
  %count = graph.add_n %p, %q
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %clean = graph.eq %zero, %count
  %dirty = graph.cast %count : tensor<1xi1>
  func.return %clean, %dirty : tensor<1xi1>, tensor<1xi1>
}

// CHECK-LABEL: @compared_with_one(
// CHECK:       fused.float_status_count
func.func @compared_with_one(%a: !a, %b: !b) -> tensor<1xi1> {
  %p = nn.float_status %a
  %q = nn.float_status %b
  %count = graph.add_n %p, %q
  %one = graph.fill {value = 1.0} : tensor<f32>
  %several = graph.gt %count, %one
  func.return %several : tensor<1xi1>
}

// CHECK-LABEL: @tested_and_returned(
// CHECK:       fused.float_status_count
func.func @tested_and_returned(%a: !a, %b: !b) -> (tensor<1xi1>, !s) {
  %p = nn.float_status %a
  %q = nn.float_status %b
  %count = graph.add_n %p, %q
  %dirty = graph.cast %count : tensor<1xi1>
  func.return %dirty, %count : tensor<1xi1>, !s
}

// CHECK-LABEL: @status_escapes(
// CHECK-NOT:   fused
func.func @status_escapes(%a: !a, %b: !b) -> (!s, !s) {
  %p = nn.float_status %a
  %q = nn.float_status %b
  %count = graph.add_n %p, %q
  func.return %count, %p : !s, !s
}

// CHECK-LABEL: @other_term(
// CHECK-NOT:   fused
func.func @other_term(%a: !a, %other: !s) -> !s {
  %p = nn.float_status %a
  %count = graph.add_n %p, %other
  func.return %count : !s
}
