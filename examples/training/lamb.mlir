// LAMB: the norms first, and then the update in place.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}2 kernels

!t = tensor<?xf32, #graph.dims<N>>
!number = tensor<f64>

func.func @main(%w: !t, %g: !t, %m: !t, %v: !t) {
  %step = graph.fill {value = 3} : tensor<i64>
  %rate = graph.fill {value = 0.001} : !number
  %beta1 = graph.fill {value = 0.9} : !number
  %beta2 = graph.fill {value = 0.999} : !number
  %epsilon = graph.fill {value = 1.0e-8} : !number
  %decay = graph.fill {value = 0.01} : !number
  %positive = graph.abs %v
  %new_w, %new_m, %new_v =
      nn.lamb %w, %g, %m, %positive, %step, %rate, %beta1, %beta2, %epsilon, %decay
  graph.assign %w, %new_w
  graph.assign %m, %new_m
  graph.assign %v, %new_v
  func.return
}
