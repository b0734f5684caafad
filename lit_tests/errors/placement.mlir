// RUN: fusec-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: placement.mlir:5:3: graph.exp: unknown placement 'gpu' (there are: native, library, unfused)
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = graph.exp %x attributes {placement = "gpu"}
  func.return %y : tensor<4xf32>
}

// -----

// CHECK: graph.exp: cannot be placed on a library: none has a routine for it
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = graph.exp %x attributes {placement = "library"}
  func.return %y : tensor<4xf32>
}

// -----

// CHECK: graph.exp: it is placed unfused, but its region is not
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = fusion.region : tensor<4xf32> do {
    %y = graph.exp %x attributes {placement = "unfused"}
    fusion.yield %y
  }
  func.return %r : tensor<4xf32>
}

// -----

// CHECK: fusion.region: must hold one op that is placed on the library, and views
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %r = fusion.region attributes {placement = "library"} : tensor<4x4xf32> do {
    %p = graph.matmul %x, %x attributes {placement = "library"}
    %y = graph.exp %p
    fusion.yield %y
  }
  func.return %r : tensor<4x4xf32>
}
