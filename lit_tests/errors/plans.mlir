// RUN: fusec-opt %s --split-input-file -p form-regions,lower-to-loops --verify-diagnostics

// expected-error @+5 {{graph.div: its plan is not legal: it depends on graph.sum across a shared loop}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %s = graph.sum %x {axes = [1], keepdims = true} attributes {plan = #fusion.plan<{shared = ["i.1"]}>}
    %q = graph.div %x, %s attributes {plan = #fusion.plan<{shared = ["i.1"]}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+5 {{graph.div: its plan is not legal: it must be in a later wave than graph.sum}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %s = graph.sum %x {axes = [1], keepdims = true} attributes {plan = #fusion.plan<{}>}
    %q = graph.div %x, %s attributes {plan = #fusion.plan<{nest = 1}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+5 {{graph.div: its plan is not legal: its shared loops differ from those of graph.sum}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %s = graph.sum %x {axes = [1], keepdims = true} attributes {plan = #fusion.plan<{shared = ["i.0"]}>}
    %q = graph.div %x, %s attributes {plan = #fusion.plan<{shared = ["i.1"]}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+4 {{graph.cumsum: its plan is not legal: it can share each of ['i.0'] once, and no other loop}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %q = graph.cumsum %x {axis = 1} attributes {plan = #fusion.plan<{shared = ["i.1"]}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+4 {{graph.neg: its plan is not legal: the number of its stages is 1}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %q = graph.neg %x attributes {plan = #fusion.plan<{}, {}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+4 {{graph.neg: in a region, a plan has no 'kernel' and no 'stored'}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %q = graph.neg %x attributes {plan = #fusion.plan<{kernel = 0}>}
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// expected-error @+3 {{graph.neg: outside a region, each stage of a plan needs a 'kernel'}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = graph.neg %x attributes {plan = #fusion.plan<{}>}
  func.return %y : !t
}

// -----

// expected-error @+3 {{graph.neg: it is read outside its kernel, so its plan must say why it is 'stored'}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = graph.neg %x attributes {plan = #fusion.plan<{kernel = 0}>}
  func.return %y : !t
}

// -----

// expected-error @+3 {{'wave' must be an integer}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = graph.neg %x attributes {plan = #fusion.plan<{wave = "first"}>}
  func.return %y : !t
}

// -----

// expected-error @+3 {{graph.neg: a pool must be an integer, on a graph.sum}}
!t = tensor<64x512xf32>
func.func @main(%x: !t) -> !t {
  %y = graph.neg %x attributes {pool = 0}
  func.return %y : !t
}
