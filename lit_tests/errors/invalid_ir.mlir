// RUN: fusec-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: invalid_ir.mlir:5:18: graph.add: the shapes [3] and [4] do not broadcast
func.func @shapes(%a: tensor<3xf32>, %b: tensor<4xf32>) {
  %c = graph.add %a, %b
  func.return
}

// -----

// CHECK: invalid_ir.mlir:13:18: %late is used before its definition
func.func @order(%a: tensor<3xf32>) {
  %b = graph.neg %late
  %late = graph.neg %a
  func.return
}

// -----

// CHECK: invalid_ir.mlir:22:20: %late is used before its definition
func.func @generic_order(%a: tensor<3xf32>) {
  %b = "graph.neg"(%late) : (tensor<3xf32>) -> tensor<3xf32>
  %late = graph.neg %a
  func.return
}

// -----

// CHECK: invalid_ir.mlir:31:{{[0-9]+}}: Expected
func.func @syntax(%a: tensor<3xf32>) {
  %b = graph.sum %a {axes [0]}
  func.return
}

// -----

// CHECK: graph.neg: gives f32[3], but is declared to give f32[4]
func.func @declared(%a: tensor<3xf32>) {
  %b = graph.neg %a : tensor<4xf32>
  func.return
}

// -----

// CHECK: graph.mul: the element types of f32[3] and f64[3] differ; add a graph.cast
func.func @types(%a: tensor<3xf32>, %b: tensor<3xf64>) {
  %c = graph.mul %a, %b
  func.return
}

// -----

// CHECK: graph.add: the shapes [N] and [M] do not broadcast
func.func @symbols(%a: tensor<?xf32, #graph.dims<N>>, %b: tensor<?xf32, #graph.dims<M>>) {
  %c = graph.add %a, %b
  func.return
}

// -----

// CHECK: tensor<?xf32> needs one name for each '?'
func.func @unnamed(%a: tensor<?xf32>) {
  func.return
}

// -----

// CHECK: graph.fill: the size K is not a dimension of any argument
func.func @unbound() {
  %a = graph.fill {value = 0.0} : tensor<?xf32, #graph.dims<K>>
  func.return
}

// -----

// CHECK: graph.sum: has no parameter 'axis' (it has: axes, keepdims, plain)
func.func @parameter(%a: tensor<3xf32>) {
  %b = graph.sum %a {axis = 0}
  func.return
}

// -----

// CHECK: graph.slice: [3] elements from [1] leave f32[3]
func.func @window(%a: tensor<3xf32>) {
  %b = graph.slice %a {start = [1], size = [3]}
  func.return
}

// -----

// CHECK: graph.fill: 300 is not a value of type i8
func.func @range() {
  %a = graph.fill {value = 300} : tensor<i8>
  func.return
}

// -----

// CHECK: graph.assign: this argument is already assigned
func.func @assigned_twice(%a: tensor<3xf32>, %b: tensor<3xf32>) {
  graph.assign %a, %b
  graph.assign %a, %b
  func.return
}

// -----

// CHECK: nn.batch_norm: f32[2, 3] needs one value per channel on axis 1, got f32[2]
func.func @channels(%x: tensor<2x3xf32>, %c: tensor<2xf32>) {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  func.return
}

// -----

// CHECK: invalid_ir.mlir:{{[0-9]+}}:3: func.return:
func.func @returns(%a: tensor<3xf32>) -> tensor<4xf32> {
  func.return %a : tensor<3xf32>
}
