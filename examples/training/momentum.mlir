// Nesterov momentum on a float16 gradient, with weight decay and a loss scale, in place.
// RUN: fusec explain %s | filecheck %s
// RUN: fusec run %s --check
// CHECK: {{^}}1 kernel

!t = tensor<?xf32, #graph.dims<N>>
!number = tensor<f32>

func.func @main(%w: !t, %g: tensor<?xf16, #graph.dims<N>>, %velocity: !t,
                %rate: !number, %momentum: !number, %decay: !number, %scale: !number) {
  %wide = graph.cast %g : !t
  %unscaled = graph.mul %scale, %wide
  %pull = graph.mul %w, %decay
  %gradient = graph.add %pull, %unscaled
  %new_w, %new_velocity = nn.momentum %w, %gradient, %velocity, %rate, %momentum {nesterov = true}
  graph.assign %w, %new_w
  graph.assign %velocity, %new_velocity
  func.return
}
