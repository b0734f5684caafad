// LARS: both norms in one pass, and then momentum in place.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}2 kernels

!t = tensor<?xf32, #graph.dims<N>>
!number = tensor<f32>

func.func @main(%w: !t, %g: !t, %velocity: !t, %rate: !number, %momentum: !number) {
  %decay = graph.fill {value = 0.0001} : !number
  %trust = graph.fill {value = 0.001} : !number
  %epsilon = graph.fill {value = 1.0e-5} : !number
  %gradient = nn.lars_gradient %w, %g, %decay, %trust, %epsilon
  %new_w, %new_velocity = nn.momentum %w, %gradient, %velocity, %rate, %momentum
  graph.assign %w, %new_w
  graph.assign %velocity, %new_velocity
  func.return
}
