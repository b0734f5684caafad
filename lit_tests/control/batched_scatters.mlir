// RUN: fusec-opt %s -p bufferize | fusec-opt | filecheck %s
// RUN: fusec-opt %s -p 'set-target{target=cuda},bufferize' | filecheck %s --check-prefix=GPU
// RUN: fusec-opt %s -p fuse | filecheck %s --check-prefix=FUSED
// GPU-NOT: batch =

// Each row is a scatter of its own. The store checks its positions, and its tensor is the result.
// CHECK-LABEL: func.func @along_rows
// CHECK-NOT:     graph.check
// CHECK:         graph.assign_at %{{.*}}, %new, %at {{.*}}batch = 1, checks = true}
// CHECK-NEXT:    %[[UPDATED:.*]] = graph.fence
// CHECK-NEXT:    func.return %[[UPDATED]]
func.func @along_rows(%x: tensor<4x9xf32>, %new: tensor<4x6xf32>, %at: tensor<4x6xi64>) -> tensor<4x9xf32> {
  %count = graph.iota : tensor<4xi64>
  %rows = graph.reshape %count : tensor<4x1xi64>
  %y = graph.scatter %x, %new, %rows, %at {combine = "add"}
  %dense = graph.copy %y {order = [0, 1]}
  func.return %dense : tensor<4x9xf32>
}

// Positions that are the same in every column move whole rows.
// CHECK-LABEL: func.func @same_in_each_column
// CHECK:         %[[AT:.*]] = graph.reshape %at : tensor<6xi64>
// CHECK:         graph.assign_at %{{.*}}, %new, %[[AT]] {checks = true}
func.func @same_in_each_column(%x: tensor<4x9xf32>, %new: tensor<6x9xf32>, %at: tensor<6x1xi64>) -> tensor<4x9xf32> {
  %columns = graph.iota : tensor<9xi64>
  %wide = graph.broadcast %at : tensor<6x9xi64>
  %y = graph.scatter %x, %new, %wide, %columns
  func.return %y : tensor<4x9xf32>
}

// An iota that may run past the axis is a position like any other.
// CHECK-LABEL: func.func @too_long
// CHECK:         graph.assign_at %{{.*}}, %{{.*}}, %{{.*}}, %{{.*}} {checks = true}
func.func @too_long(%x: tensor<?x9xf32, #graph.dims<N>>, %new: tensor<4x6xf32>, %at: tensor<4x6xi64>) -> tensor<?x9xf32, #graph.dims<N>> {
  %count = graph.iota : tensor<4xi64>
  %rows = graph.reshape %count : tensor<4x1xi64>
  %y = graph.scatter %x, %new, %rows, %at
  func.return %y : tensor<?x9xf32, #graph.dims<N>>
}

// The caller's array changes only once every position has been checked.
// CHECK-LABEL: func.func @in_an_argument
// CHECK:         graph.check
// CHECK:         graph.assign_at %x, %new, %at {batch = 1}
func.func @in_an_argument(%x: tensor<4x9xf32>, %new: tensor<4x6xf32>, %at: tensor<4x6xi64>) {
  %count = graph.iota : tensor<4xi64>
  %rows = graph.reshape %count : tensor<4x1xi64>
  %y = graph.scatter %x, %new, %rows, %at
  graph.assign %x, %y
  func.return
}

// A store that may fail half-way in any case takes a gather into its loop.
// FUSED-LABEL: func.func @messages
// FUSED:         graph.gather %x, %from : tensor<9x8xf32>
// FUSED-NOT:     fusion.region
// FUSED:         graph.assign_at
func.func @messages(%x: tensor<4x8xf32>, %from: tensor<9xi64>, %to: tensor<9xi64>) -> tensor<4x8xf32> {
  %sent = graph.gather %x, %from
  %y = graph.scatter %x, %sent, %to {combine = "add"}
  func.return %y : tensor<4x8xf32>
}
