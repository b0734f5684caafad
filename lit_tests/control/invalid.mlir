// RUN: fusec-opt %s --split-input-file --pass-pipeline=inline-calls --verify-diagnostics

// expected-error @+2 {{graph.iota: the size _n is not a dimension of any argument, nor bound}}
func.func @before_its_binding(%k: tensor<i64>) {
  %0 = graph.iota : tensor<?xf32, #graph.dims<_n>>
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  func.return
}

// -----

// expected-error @+3 {{graph.bind: the size N is defined already}}
func.func @bound_twice(%x: tensor<?xf32, #graph.dims<N>>, %k: tensor<i64>) {
  %n = graph.item %k : i64
  graph.bind %n {size = N}
  func.return
}

// -----

// expected-error @+3 {{scf.if: what it yields must be (tensor<2xf32>), not (tensor<3xf32>)}}
func.func @branches_differ(%a: tensor<2xf32>, %b: tensor<3xf32>, %flag: tensor<i1>) {
  %c = graph.item %flag : i1
  %y = scf.if %c -> (tensor<2xf32>) {
    scf.yield %a : tensor<2xf32>
  } else {
    scf.yield %b : tensor<3xf32>
  }
  func.return
}

// -----

// expected-error @+3 {{scf.for: its step must be a positive constant}}
func.func @no_step() {
  %c0 = arith.constant 0 : index
  scf.for %i = %c0 to %c0 step %c0 {
  }
  func.return
}

// -----

// expected-error @+4 {{graph.assign: the destination must be an argument, outside any loop}}
func.func @assigns_in_a_branch(%x: tensor<2xf32>, %y: tensor<2xf32>, %flag: tensor<i1>) {
  %c = graph.item %flag : i1
  scf.if %c {
    graph.assign %x, %y
  }
  func.return
}

// -----

// expected-error @+3 {{graph.bind_shape: a tensor<?xf32> can be used only once}}
func.func @two_owners(%x: tensor<2xf32>) {
  %u = graph.forget_shape %x : tensor<?xf32>
  %a = graph.bind_shape %u : tensor<?xf32, #graph.dims<_a>>
  %b = graph.bind_shape %u : tensor<?xf32, #graph.dims<_b>>
  func.return
}

// -----

// expected-error @+2 {{func.call: a function cannot call itself}}
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = func.call @main(%x) : (tensor<2xf32>) -> tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// -----

// expected-error @+1 {{func.func: expected a tensor, got index}}
func.func @returns_a_scalar() -> index {
  %n = graph.size {value = 3} : index
  func.return %n : index
}

// -----

!vector = tensor<?xf32, #graph.dims<N>>
func.func @pair(%a: !vector, %b: !vector) {
  func.return
}
// expected-error @+2 {{func.call: f32[3] does not fit f32[N] in @pair}}
func.func @main(%x: tensor<2xf32>, %y: tensor<3xf32>) {
  func.call @pair(%x, %y) : (tensor<2xf32>, tensor<3xf32>) -> ()
  func.return
}
