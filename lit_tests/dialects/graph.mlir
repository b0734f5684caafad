// RUN: fusec-opt %s > %t && fusec-opt %t > %t.again && diff %t %t.again
// RUN: fusec-opt %s --print-op-generic | fusec-opt > %t.generic && diff %t %t.generic
// RUN: filecheck %s < %t

// CHECK-LABEL: func.func @constants
func.func @constants() {
  // CHECK: graph.fill {value = -inf} : tensor<2xf32>
  %a = graph.fill {value = -inf} : tensor<2xf32>
  // CHECK: graph.fill {value = nan} : tensor<f64>
  %b = graph.fill {value = nan} : tensor<f64>
  // CHECK: graph.constant {values = [0.0, -0.0, inf, nan, 123456789.0, 1.0e-45]} : tensor<2x3xf32>
  %c = graph.constant {values = [0.0, -0.0, inf, nan, 123456789.0, 1.0e-45]} : tensor<2x3xf32>
  // CHECK: graph.constant {values = [18446744073709551615, 0]} : tensor<2xui64>
  %d = graph.constant {values = [18446744073709551615, 0]} : tensor<2xui64>
  // CHECK: graph.fill {value = true} : tensor<i1>
  %e = graph.fill {value = true} : tensor<i1>
  // CHECK: graph.iota {axis = 1} : tensor<2x3xi32>
  %f = graph.iota {axis = 1} : tensor<2x3xi32>
  func.return
}

// Result types may be left out, and are printed.
// CHECK-LABEL: func.func @inferred
func.func @inferred(%x: tensor<?x8xf32, #graph.dims<N>>, %v: tensor<8xf32>, %i: tensor<5xi64>) {
  // CHECK: graph.add %x, %v : tensor<?x8xf32, #graph.dims<N>>
  %sum = graph.add %x, %v
  // CHECK: graph.lt %x, %v : tensor<?x8xi1, #graph.dims<N>>
  %less = graph.lt %x, %v
  // CHECK: graph.select %less, %x, %v : tensor<?x8xf32, #graph.dims<N>>
  %chosen = graph.select %less, %x, %v
  // CHECK: graph.transpose %x {permutation = [1, 0]} : tensor<8x?xf32, #graph.dims<N>>
  %t = graph.transpose %x {permutation = [1, 0]}
  // CHECK: graph.concat %x, %x : tensor<?x8xf32, #graph.dims<2*N>>
  %both = graph.concat %x, %x {axis = 0}
  // CHECK: graph.slice %x {start = [1, 7], step = [1, -2], size = [N - 1, 4]} : tensor<?x4xf32, #graph.dims<N - 1>>
  %part = graph.slice %x {start = [1, 7], size = [N - 1, 4], step = [1, -2]}
  // CHECK: graph.reshape %x : tensor<?xf32, #graph.dims<8*N>>
  %flat = graph.reshape %x : tensor<?xf32, #graph.dims<N * 8>>
  // CHECK: graph.gather %x, %i : tensor<5x8xf32>
  %rows = graph.gather %x, %i
  // CHECK: graph.sum %x {axes = [0], keepdims = true} : tensor<1x8xf32>
  %columns = graph.sum %x {axes = [0], keepdims = true}
  // CHECK: graph.argmax %x : tensor<i64>
  %best = graph.argmax %x
  // CHECK: nn.gelu %x {approximate = "tanh"} attributes {note = "kept"} : tensor<?x8xf32, #graph.dims<N>>
  %gelu = nn.gelu %x {approximate = "tanh"} attributes {note = "kept"}
  // CHECK: graph.assign %x, %sum
  graph.assign %x, %sum
  func.return
}
