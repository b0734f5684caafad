// RUN: fusec-opt %s --split-input-file --verify-diagnostics

func.func @shapes(%a: tensor<3xf32>, %b: tensor<4xf32>) {
  // expected-error @below {{graph.add: the shapes [3] and [4] do not broadcast}}
  %c = graph.add %a, %b
  func.return
}

// -----

func.func @order(%a: tensor<3xf32>) {
  // expected-error @below {{%late is used before its definition}}
  %b = graph.neg %late
  %late = graph.neg %a
  func.return
}

// -----

func.func @generic_order(%a: tensor<3xf32>) {
  // expected-error @below {{%late is used before its definition}}
  %b = "graph.neg"(%late) : (tensor<3xf32>) -> tensor<3xf32>
  %late = graph.neg %a
  func.return
}

// -----

func.func @syntax(%a: tensor<3xf32>) {
  // expected-error @below {{Expected '='}}
  %b = graph.sum %a {axes [0]}
  func.return
}

// -----

func.func @declared(%a: tensor<3xf32>) {
  // expected-error @below {{graph.neg: gives f32[3], but is declared to give f32[4]}}
  %b = graph.neg %a : tensor<4xf32>
  func.return
}

// -----

func.func @types(%a: tensor<3xf32>, %b: tensor<3xf64>) {
  // expected-error @below {{graph.mul: the element types of f32[3] and f64[3] differ; add a graph.cast}}
  %c = graph.mul %a, %b
  func.return
}

// -----

func.func @symbols(%a: tensor<?xf32, #graph.dims<N>>, %b: tensor<?xf32, #graph.dims<M>>) {
  // expected-error @below {{graph.add: the shapes [N] and [M] do not broadcast}}
  %c = graph.add %a, %b
  func.return
}

// -----

// expected-error @below {{func.func: tensor<?xf32> needs one name for each '?'}}
func.func @unnamed(%a: tensor<?xf32>) {
  func.return
}

// -----

func.func @unbound() {
  // expected-error @below {{graph.fill: the size K is not a dimension of any argument, nor bound}}
  %a = graph.fill {value = 0.0} : tensor<?xf32, #graph.dims<K>>
  func.return
}

// -----

func.func @parameter(%a: tensor<3xf32>) {
  // expected-error @below {{graph.sum: has no parameter 'axis'}}
  %b = graph.sum %a {axis = 0}
  func.return
}

// -----

func.func @window(%a: tensor<3xf32>) {
  // expected-error @below {{graph.slice: [3] elements from [1] leave f32[3]}}
  %b = graph.slice %a {start = [1], size = [3]}
  func.return
}

// -----

func.func @range() {
  // expected-error @below {{graph.fill: 300 is not a value of type i8}}
  %a = graph.fill {value = 300} : tensor<i8>
  func.return
}

// -----

func.func @assigned_twice(%a: tensor<3xf32>, %b: tensor<3xf32>) {
  graph.assign %a, %b
  // expected-error @below {{graph.assign: this argument is already assigned}}
  graph.assign %a, %b
  func.return
}

// -----

func.func @channels(%x: tensor<2x3xf32>, %c: tensor<2xf32>) {
  // expected-error @below {{nn.batch_norm: f32[2, 3] needs one value per channel on axis 1, got f32[2]}}
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  func.return
}

// -----

func.func @returns(%a: tensor<3xf32>) -> tensor<4xf32> {
  // expected-error @below {{expected [tensor<4xf32>], got [tensor<3xf32>]}}
  func.return %a : tensor<3xf32>
}
