// RUN: fusec-opt %s --split-input-file -p simplify | filecheck %s

// To a blocked layout and back.
// CHECK-LABEL: func.func @layout_pair
// CHECK-NEXT:    func.return %x
!t = tensor<?x32x7x7xf32, #graph.dims<N>>
func.func @layout_pair(%x: !t) -> !t {
  %0 = graph.reshape %x : tensor<?x2x16x7x7xf32, #graph.dims<N>>
  %1 = graph.transpose %0 {permutation = [0, 1, 3, 4, 2]}
  %2 = graph.transpose %1 {permutation = [0, 1, 4, 2, 3]}
  %3 = graph.reshape %2 : !t
  func.return %3 : !t
}

// -----

// CHECK-LABEL: func.func @copies
// CHECK-NEXT:    %[[Y:.*]] = graph.copy %x {order = [1, 0]}
// CHECK-NEXT:    func.return %[[Y]]
!t = tensor<4x4xf32>
func.func @copies(%x: !t) -> !t {
  %0 = graph.copy %x {order = [0, 1]}
  %1 = graph.copy %0 {order = [1, 0]}
  %2 = graph.copy %1
  func.return %2 : !t
}

// -----

// CHECK-LABEL: func.func @no_ops
// CHECK-NEXT:    func.return %x
!t = tensor<4x4xf32>
func.func @no_ops(%x: !t, %zero: tensor<f32>) -> !t {
  %0 = graph.reshape %x : tensor<1x4x4xf32>
  %1 = graph.concat %0
  %2 = graph.pad %1, %zero {before = [0, 0, 0], after = [0, 0, 0]}
  %3 = graph.reshape %2 : tensor<16xf32>
  %4 = graph.reshape %3 : !t
  func.return %4 : !t
}

// -----

// Near misses: a round trip through float16 rounds, and these transposes restore only the shape.
// CHECK-LABEL: func.func @overwritten
// CHECK-NEXT:    %[[TURNED:.*]] = graph.update_slice %x, %v {start = [3], step = [-1]}
// CHECK-NEXT:    return %v, %[[TURNED]]
func.func @overwritten(%x: tensor<4xf32>, %v: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = graph.update_slice %x, %v {start = [0]}
  %1 = graph.update_slice %x, %v {start = [3], step = [-1]}
  func.return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: func.func @only_look_like_pairs
// CHECK-COUNT-2: graph.cast
// CHECK-NEXT:    graph.transpose %{{.*}} {permutation = [2, 0, 1]}
!t = tensor<4x4x4xf32>
func.func @only_look_like_pairs(%x: !t) -> !t {
  %0 = graph.cast %x : tensor<4x4x4xf16>
  %1 = graph.cast %0 : !t
  %2 = graph.transpose %1 {permutation = [1, 2, 0]}
  %3 = graph.transpose %2 {permutation = [1, 2, 0]}
  func.return %3 : !t
}

// -----

// Near miss: a pair's middle value that is also a result stays.
// CHECK-LABEL: func.func @middle_is_returned
// CHECK-NEXT:    %wide = graph.cast %x
// CHECK-NEXT:    func.return %wide, %x
!t = tensor<4xf16>
func.func @middle_is_returned(%x: !t) -> (tensor<4xf32>, !t) {
  %wide = graph.cast %x : tensor<4xf32>
  %back = graph.cast %wide : !t
  func.return %wide, %back : tensor<4xf32>, !t
}

// -----

// The gradient of a mean divides once for each row. An operand of the full size keeps its division.
// CHECK-LABEL: func.func @before_broadcast
// CHECK:         %[[SHARE:.*]] = graph.div %dy, %n : tensor<4x1xf32>
// CHECK-NEXT:    graph.broadcast %[[SHARE]] : tensor<4x9xf32>
// CHECK-NEXT:    graph.div %{{.*}}, %x : tensor<4x9xf32>
func.func @before_broadcast(%dy: tensor<4x1xf32>, %n: tensor<f32>, %x: tensor<4x9xf32>) -> (tensor<4x9xf32>, tensor<4x9xf32>) {
  %0 = graph.broadcast %dy : tensor<4x9xf32>
  %1 = graph.div %0, %n
  %2 = graph.div %0, %x
  func.return %1, %2 : tensor<4x9xf32>, tensor<4x9xf32>
}
