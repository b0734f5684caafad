// RUN: fusec-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{graph.exp: unknown placement 'gpu' (there are: native, library, unfused)}}
  %y = graph.exp %x attributes {placement = "gpu"}
  func.return %y : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{graph.exp: cannot be placed on a library: none has a routine for it}}
  %y = graph.exp %x attributes {placement = "library"}
  func.return %y : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = fusion.region : tensor<4xf32> do {
    // expected-error @below {{graph.exp: it is placed unfused, but its region is not}}
    %y = graph.exp %x attributes {placement = "unfused"}
    fusion.yield %y
  }
  func.return %r : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{fusion.region: must hold one op that is placed on the library, and views}}
  %r = fusion.region attributes {placement = "library"} : tensor<4x4xf32> do {
    %p = graph.matmul %x, %x attributes {placement = "library"}
    %y = graph.exp %p
    fusion.yield %y
  }
  func.return %r : tensor<4x4xf32>
}
