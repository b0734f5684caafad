// RUN: fusec-opt %s --split-input-file -p expand-scatters | filecheck %s

// CHECK-LABEL: func.func @first_and_last
// CHECK:       %[[FIRST:.*]] = graph.update_slice %x, {{.*}} {start = [0, 0]}
// CHECK:       %[[LAST:.*]] = graph.update_slice %[[FIRST]], {{.*}} {start = [N - 1, 0]}
// CHECK-NEXT:  func.return %[[LAST]]
!rows = tensor<?x4xf32, #graph.dims<N>>
func.func @first_and_last(%x: !rows, %v: tensor<2x4xf32>) -> !rows {
  %at = graph.constant {values = [0, -1]} : tensor<2xi64>
  %y = graph.scatter %x, %v, %at
  func.return %y : !rows
}

// -----

// Near misses: a row that may not exist, positions that are not known, too many, and a sum.
// CHECK-LABEL: func.func @rows_left_alone
// CHECK-NOT:   graph.update_slice
!rows = tensor<?x4xf32, #graph.dims<N>>
!ten = tensor<10x4xf32>
func.func @rows_left_alone(%x: !rows, %z: !ten, %v: tensor<2x4xf32>, %given: tensor<2xi64>) -> (!rows, !ten, !ten, !ten) {
  %at = graph.constant {values = [0, 5]} : tensor<2xi64>
  %all = graph.iota : tensor<10xi64>
  %beyond = graph.scatter %x, %v, %at
  %unknown = graph.scatter %z, %v, %given
  %many = graph.scatter %z, %z, %all
  %sum = graph.scatter %z, %v, %at {combine = "add"}
  func.return %beyond, %unknown, %many, %sum : !rows, !ten, !ten, !ten
}

// -----

// CHECK-LABEL: func.func @one_in_each_row
// CHECK:       graph.check {{.*}} error = "IndexError"
// CHECK:       %[[HIT:.*]] = graph.eq {{.*}} : tensor<6x9xi1>
// CHECK-NEXT:  graph.select %[[HIT]], %{{.*}}, %x
func.func @one_in_each_row(%x: tensor<6x9xf32>, %v: tensor<6xf32>, %columns: tensor<6xi32>) -> tensor<6x9xf32> {
  %rows = graph.iota : tensor<6xi64>
  %y = graph.scatter %x, %v, %rows, %columns
  func.return %y : tensor<6x9xf32>
}

// -----

// CHECK-LABEL: func.func @sum_along_a_middle_axis
// CHECK-NOT:   graph.check
// CHECK:       %[[SUM:.*]] = graph.add %x, {{.*}} : tensor<2x9x3xf32>
// CHECK:       graph.select %{{.*}}, %[[SUM]], %x
func.func @sum_along_a_middle_axis(%x: tensor<2x9x3xf32>, %v: tensor<2x3xf32>, %j: tensor<2x3xi64>) -> tensor<2x9x3xf32> {
  %two = graph.iota : tensor<2xi64>
  %i = graph.reshape %two : tensor<2x1xi64>
  %k = graph.iota : tensor<3xi64>
  %y = graph.scatter %x, %v, %i, %j, %k {combine = "add", unchecked = true}
  func.return %y : tensor<2x9x3xf32>
}

// -----

// Near misses: only some rows, rows in another order, and two elements of each row.
// CHECK-LABEL: func.func @lines_left_alone
// CHECK-NOT:   graph.select
!x = tensor<6x9xf32>
func.func @lines_left_alone(%x: !x, %v: tensor<6x2xf32>, %j: tensor<6x2xi64>, %w: tensor<5xf32>, %k: tensor<5xi64>, %u: tensor<6xf32>, %l: tensor<6xi64>) -> (!x, !x, !x) {
  %five = graph.iota : tensor<5xi64>
  %six = graph.iota : tensor<6xi64>
  %backwards = graph.slice %six {start = [5], size = [6], step = [-1]}
  %rows = graph.reshape %six : tensor<6x1xi64>
  %some = graph.scatter %x, %w, %five, %k
  %reversed = graph.scatter %x, %u, %backwards, %l
  %two = graph.scatter %x, %v, %rows, %j
  func.return %some, %reversed, %two : !x, !x, !x
}

// -----

// A near miss: a store into the argument touches only six elements.
// CHECK-LABEL: func.func @in_place
// CHECK:       graph.scatter
func.func @in_place(%x: tensor<6x9xf32>, %v: tensor<6xf32>, %columns: tensor<6xi64>) {
  %rows = graph.iota : tensor<6xi64>
  %y = graph.scatter %x, %v, %rows, %columns
  graph.assign %x, %y
  func.return
}
