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
