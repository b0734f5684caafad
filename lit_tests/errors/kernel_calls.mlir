// RUN: fusec-opt %s --split-input-file --verify-diagnostics

// This is a near miss: a kernel's integers are signless.
loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    host.call %a {kernel = "clear", sizes = [4], writes = [0]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{there is no kernel 'fill'}}
    host.call %a {kernel = "fill", sizes = [4], writes = [0]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{'clear' takes 1 buffers, got 2}}
    host.call %a, %b {kernel = "clear", sizes = [4], writes = [0]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{buffer 0 of 'clear' is memref<?xi32>, got f32[4]}}
    host.call %b {kernel = "clear", sizes = [4], writes = [0]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{'clear' takes 1 sizes, got 0}}
    host.call %a {kernel = "clear", writes = [0]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{'clear' stores to buffer 0, so 'writes' must list it}}
    host.call %a {kernel = "clear", sizes = [4]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  host.launch do {
    // expected-error @below {{'writes' lists 1, but there are 1 operands}}
    host.call %a {kernel = "clear", sizes = [4], writes = [0, 1]}
  }
  func.return
}

// -----

loop.kernel @clear(%y: memref<?xi32>) {sizes = [n], grid = [[i, n]]} do {
  %zero = arith.constant 0 : i32
  loop.store %zero, %y[i]
}
func.func @main(%a: tensor<4xui32>, %b: tensor<4xf32>) {
  %c = graph.constant {values = [1, 2]} : tensor<2xi32>
  host.launch do {
    // expected-error @below {{operand 0 is a constant, so it cannot be written}}
    host.call %c {kernel = "clear", sizes = [2], writes = [0]}
  }
  func.return
}

// -----

loop.kernel @twice() do {}
// expected-error @below {{'twice' is defined twice}}
loop.kernel @twice() do {}
