// ReLU of a sum leaves a bit for each element, and a gradient reads such bits.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!t = tensor<?x64xf32, #graph.dims<N>>
!words = tensor<?xui32, #graph.dims<2*N>>

func.func @main(%a: !t, %b: !t, %dy: !t, %earlier: !words) -> (!t, !words, !t) {
  %sum = graph.add %a, %b
  %y, %words = nn.relu_with_mask %sum
  %dx = nn.relu_mask_grad %dy, %earlier
  func.return %y, %words, %dx : !t, !words, !t
}
