// RUN: fusec-opt %s --split-input-file -p block-arg-extremes | filecheck %s

// CHECK-LABEL: func.func @long_rows
// CHECK:       graph.max {{.*}} : tensor<3x64xf32>
// CHECK:       graph.argmax {{.*}} : tensor<3xi64>
// CHECK:       graph.gather {{.*}} : tensor<3x500xf32>
// CHECK:       graph.concat {{.*}} : tensor<3x564xf32>
func.func @long_rows(%x: tensor<3x32003xf32>) -> tensor<3xi64> {
  %y = graph.argmax %x {axes = [1]}
  func.return %y : tensor<3xi64>
}

// -----

// Near misses: rows that stay in cache, columns, and a length that may be short.
// CHECK-LABEL: func.func @left_alone
// CHECK-NOT:   graph.gather
!any = tensor<?x?xf32, #graph.dims<M, N>>
func.func @left_alone(%x: tensor<32003x100xf32>, %z: !any) -> (tensor<32003xi64>, tensor<100xi64>, tensor<i64>) {
  %rows = graph.argmax %x {axes = [1]}
  %columns = graph.argmin %x {axes = [0]}
  %all = graph.argmax %z
  func.return %rows, %columns, %all : tensor<32003xi64>, tensor<100xi64>, tensor<i64>
}
