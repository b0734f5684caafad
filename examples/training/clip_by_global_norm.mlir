// Three launches: one reads all the gradients, one finishes the norm, and one scales them.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}2 kernels

!a = tensor<300x200xf32>
!b = tensor<200xf32>
!c = tensor<?xf32, #graph.dims<N>>

func.func @main(%a: !a, %b: !b, %c: !c, %d: !a) -> tensor<f32> {
  %squares = nn.square_sum %a, %b, %c, %d
  %norm = graph.sqrt %squares
  %limit = graph.fill {value = 1.0} : tensor<f32>
  %factor = nn.clip_factor %norm, %limit
  %new_a = graph.mul %a, %factor
  %new_b = graph.mul %b, %factor
  %new_c = graph.mul %c, %factor
  %new_d = graph.mul %d, %factor
  graph.assign %a, %new_a
  graph.assign %b, %new_b
  graph.assign %c, %new_c
  graph.assign %d, %new_d
  func.return %norm : tensor<f32>
}
