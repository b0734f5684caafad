// RUN: fusec-opt %s -p 'set-target{processor=zen5},host-sorts' | fusec-opt | filecheck %s --check-prefixes=CHECK,WIDE
// RUN: fusec-opt %s -p 'set-target{processor=zen3},host-sorts' | filecheck %s --check-prefixes=CHECK,NARROW

// CHECK-LABEL: func.func @one_long_row
// CHECK-NEXT:    graph.call_host %x, %rank {callee = "graph.order_statistics"}
func.func @one_long_row(%x: tensor<1000000xf32>, %rank: tensor<i64>) -> tensor<f32> {
  %y = graph.order_statistics %x, %rank
  func.return %y : tensor<f32>
}

// The threads share many rows.
// CHECK-LABEL: func.func @many_long_rows
// CHECK-NEXT:    graph.order_statistics %x
func.func @many_long_rows(%x: tensor<16x1000000xf32>, %rank: tensor<i64>) -> tensor<16xf32> {
  %y = graph.order_statistics %x, %rank
  func.return %y : tensor<16xf32>
}

// CHECK-LABEL: func.func @a_short_row
// CHECK-NEXT:    graph.order_statistics %x
func.func @a_short_row(%x: tensor<500xf64>, %rank: tensor<i64>) -> tensor<f64> {
  %y = graph.order_statistics %x, %rank
  func.return %y : tensor<f64>
}

// AVX2 has no maximum of 64-bit integers.
// CHECK-LABEL: func.func @sorted_doubles
// WIDE-NEXT:     graph.sorted %x
// NARROW-NEXT:   graph.call_host %x {callee = "graph.sorted"}
func.func @sorted_doubles(%x: tensor<1000000xf64>) -> tensor<1000000xf64> {
  %y = graph.sorted %x
  func.return %y : tensor<1000000xf64>
}

// A length with no hint is tested as the program runs.
// CHECK-LABEL: func.func @any_length
// CHECK:         scf.if
// CHECK-NEXT:      graph.call_host
// CHECK:         else
// CHECK-NEXT:      graph.order_statistics
func.func @any_length(%x: tensor<?xf32, #graph.dims<N>>, %rank: tensor<i64>) -> tensor<f32> {
  %y = graph.order_statistics %x, %rank
  func.return %y : tensor<f32>
}
