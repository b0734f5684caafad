// RUN: fusec-opt %s --split-input-file --verify-diagnostics

// expected-error @+3 {{host.view: f32[10] at 32 leaves its arena}}
func.func @past_the_end() {
  %arena = host.alloc {strides = [1]} : tensor<64xui8>
  %a = host.view %arena {strides = [1], offset = 32} : tensor<10xf32>
  func.return
}

// -----

// expected-error @+2 {{host.view: its operand must be a host.alloc of rank 1 and type ui8}}
func.func @of_an_argument(%x: tensor<64xui8>) {
  %a = host.view %x {strides = [1]} : tensor<10xf32>
  func.return
}

// -----

// expected-error @+2 {{host.define: the size _at1 is not a dimension of any argument, nor bound}}
func.func @out_of_order() {
  host.define {size = _at0, value = _at1 + 64}
  host.define {size = _at1, value = 64}
  func.return
}

// -----

// expected-error @+2 {{host.define: _at0 is defined by itself}}
func.func @circular() {
  host.define {size = _at0, value = _at0 + 64}
  func.return
}

// -----

// expected-error @+2 {{host.check: takes i1[] and has no result, got f32[4]}}
func.func @not_a_flag(%x: tensor<4xf32>) {
  host.check %x {message = "bad"}
  func.return
}

// -----

// expected-error @+2 {{host.gemm: takes floats of one type and has no result, got f32[2, 2], f64[2, 2] and f32[2, 2]}}
func.func @mixed(%a: tensor<2x2xf32>, %b: tensor<2x2xf64>, %c: tensor<2x2xf32>) {
  host.gemm %a, %b, %c {sizes = [2, 2, 2], offsets = [0, 0], strides = [[2, 1], [2, 1]]}
  func.return
}

// -----

// expected-error @+2 {{host.gemm: takes floats of one type}}
func.func @integers(%a: tensor<2x2xi32>, %c: tensor<2x2xi32>) {
  host.gemm %a, %a, %c {sizes = [2, 2, 2], offsets = [0, 0], strides = [[2, 1], [2, 1]]}
  func.return
}

// -----

// expected-error @+2 {{host.gemm: a product of shape [2, 2] cannot be stored in f32[3]}}
func.func @short_result(%a: tensor<2x2xf32>, %c: tensor<3xf32>) {
  host.gemm %a, %a, %c {sizes = [2, 2, 2], offsets = [0, 0], strides = [[2, 1], [2, 1]]}
  func.return
}
