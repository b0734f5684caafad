// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},lower-to-loops,cpu-share-scatters' | fusec-opt --split-input-file | filecheck %s

// Rows of 512 bytes have four owners. Each lists its updates, and prefetches the rows of later ones.
// CHECK:      loop.kernel {{.*}}grid = {{\[\[}}owner, 4]]
// CHECK:        %[[LISTED:.*]] = loop.local
// CHECK:        loop.for {var = update
// CHECK:          loop.store %{{.*}}, %[[LISTED]][end]
// CHECK:        loop.for {var = turn, stop = total}
// CHECK:          loop.nest {loops = {{\[\[}}o.0, 128]], vector = o.0}
// CHECK:            loop.flag
// CHECK-COUNT-2:    loop.prefetch
// CHECK-LABEL: func.func @long_rows
func.func @long_rows(%rows: tensor<9000x128xf32>, %at: tensor<9000xi64>) -> tensor<500x128xf32> {
  %sums = graph.scatter_add %rows, %at {length = 500}
  func.return %sums : tensor<500x128xf32>
}

// -----

// Listing would take as long as a short row does.
// CHECK-NOT:   owner
// CHECK:       serial = i.0
// CHECK-LABEL: func.func @short_rows
func.func @short_rows(%rows: tensor<90000x16xf32>, %at: tensor<90000xi64>) -> tensor<500x16xf32> {
  %sums = graph.scatter_add %rows, %at {length = 500}
  func.return %sums : tensor<500x16xf32>
}

// -----

// A few very long rows are better shared by their columns.
// CHECK-NOT:   owner
// CHECK-LABEL: func.func @few_rows
func.func @few_rows(%rows: tensor<9x900000xf32>, %at: tensor<9xi64>) -> tensor<5x900000xf32> {
  %sums = graph.scatter_add %rows, %at {length = 5}
  func.return %sums : tensor<5x900000xf32>
}
