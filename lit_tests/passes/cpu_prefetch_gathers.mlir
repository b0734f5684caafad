// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},lower-to-loops,cpu-tile,cpu-prefetch-gathers' | fusec-opt --split-input-file | filecheck %s

// A later position is loaded only if the tensor has one.
// CHECK:       loop.store
// CHECK-NEXT:  loop.load {{.*}}limit.0
// CHECK:       loop.let %{{.*}} {var = [[LATER:.*later0]],
// CHECK-NEXT:  loop.prefetch %{{.*}}[100*[[LATER]] + o.1]
// CHECK-LABEL: func.func @large_table
// CHECK:       sizes = [5000]
func.func @large_table(%table: tensor<90000x100xf32>, %at: tensor<5000xi64>) -> tensor<5000x100xf32> {
  %rows = graph.gather %table, %at
  func.return %rows : tensor<5000x100xf32>
}

// -----

// CHECK-NOT:   loop.prefetch
// CHECK-LABEL: func.func @table_in_cache
func.func @table_in_cache(%table: tensor<900x100xf32>, %at: tensor<5000xi64>) -> tensor<5000x100xf32> {
  %rows = graph.gather %table, %at
  func.return %rows : tensor<5000x100xf32>
}

// -----

// CHECK-NOT:   loop.prefetch
// CHECK-LABEL: func.func @single_elements
func.func @single_elements(%table: tensor<9000000xf32>, %at: tensor<5000xi64>) -> tensor<5000xf32> {
  %found = graph.gather %table, %at
  func.return %found : tensor<5000xf32>
}
