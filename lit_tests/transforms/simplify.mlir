// RUN: fusec-opt %s --pass-pipeline=simplify | filecheck %s

!t = tensor<4x4x4xf32>

// CHECK-LABEL: @cancels(
// CHECK-NEXT:  return %x
func.func @cancels(%x: !t) -> !t {
  %a = graph.transpose %x {permutation = [1, 2, 0]}
  %b = graph.transpose %a {permutation = [2, 0, 1]}
  %c = graph.reshape %b : tensor<64xf32>
  %d = graph.reshape %c : !t
  %e = graph.cast %d : tensor<4x4x4xf64>
  %f = graph.cast %e : !t
  %one = graph.fill {value = 1.0} : tensor<f32>
  %g = graph.mul %one, %f
  %minus_zero = graph.fill {value = -0.0} : tensor<f32>
  %h = graph.add %g, %minus_zero
  %i = graph.neg %h
  %j = graph.neg %i
  func.return %j : !t
}

// CHECK-LABEL: @transposes_that_do_not_cancel(
// CHECK-NEXT:  graph.transpose %x {permutation = [2, 0, 1]}
func.func @transposes_that_do_not_cancel(%x: !t) -> !t {
  %a = graph.transpose %x {permutation = [1, 2, 0]}
  %b = graph.transpose %a {permutation = [1, 2, 0]}
  func.return %b : !t
}

// CHECK-LABEL:   @lossy_casts(
// CHECK-COUNT-4: graph.cast
func.func @lossy_casts(%x: !t, %i: tensor<i32>) -> (!t, tensor<i32>) {
  %half = graph.cast %x : tensor<4x4x4xf16>
  %y = graph.cast %half : !t
  %float = graph.cast %i : tensor<f32>
  %j = graph.cast %float : tensor<i32>
  func.return %y, %j : !t, tensor<i32>
}

// CHECK-LABEL: @true_only_of_reals(
// CHECK:       graph.mul
// CHECK:       graph.add
// CHECK:       graph.div
// CHECK:       graph.log
func.func @true_only_of_reals(%x: !t) -> (!t, !t, !t, !t) {
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %a = graph.mul %x, %zero
  %b = graph.add %x, %zero
  %c = graph.div %x, %x
  %e = graph.exp %x
  %d = graph.log %e
  func.return %a, %b, %c, %d : !t, !t, !t, !t
}

// CHECK-LABEL: @keeps_the_broadcast(
// CHECK-NEXT:  graph.broadcast %x : tensor<2x3xf32>
func.func @keeps_the_broadcast(%x: tensor<3xf32>) -> tensor<2x3xf32> {
  %ones = graph.fill {value = 1.0} : tensor<2x3xf32>
  %y = graph.mul %x, %ones
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @folds_with_wrapping(
// CHECK-NEXT:  graph.constant {values = [-56, 101]} : tensor<2xi8>
// CHECK-NEXT:  return
func.func @folds_with_wrapping() -> tensor<2xi8> {
  %a = graph.constant {values = [100, 1]} : tensor<2xi8>
  %b = graph.fill {value = 100} : tensor<i8>
  %sum = graph.add %a, %b
  func.return %sum : tensor<2xi8>
}

// Equal ops are merged, but 0.0 is not -0.0.
// CHECK-LABEL: @merges(
// CHECK:       return %a, %a, %zero, %minus_zero
func.func @merges(%x: !t) -> (!t, !t, !t, !t) {
  %a = graph.exp %x
  %b = graph.exp %x
  %zero = graph.fill {value = 0.0} : !t
  %minus_zero = graph.fill {value = -0.0} : !t
  func.return %a, %b, %zero, %minus_zero : !t, !t, !t, !t
}

// CHECK-LABEL: @divides(
// CHECK:       graph.fill {value = 0.25}
// CHECK-NEXT:  graph.mul
// CHECK-NEXT:  graph.div
func.func @divides(%x: !t) -> (!t, !t) {
  %four = graph.fill {value = 4.0} : tensor<f32>
  %three = graph.fill {value = 3.0} : tensor<f32>
  %a = graph.div %x, %four
  %b = graph.div %x, %three
  func.return %a, %b : !t, !t
}

// CHECK-LABEL: @assigns_a_window(
// CHECK-NEXT:  %[[WINDOW:.*]] = graph.slice %x {start = [5], size = [2]}
// CHECK-NEXT:  graph.assign %[[WINDOW]], %part
func.func @assigns_a_window(%x: tensor<100xf32>, %part: tensor<2xf32>) {
  %new = graph.update_slice %x, %part {start = [5]}
  graph.assign %x, %new
  func.return
}

// CHECK-LABEL: func.func @dynamic_broadcasts
// CHECK-NEXT: %[[WIDE:.*]] = graph.dynamic_broadcast %x : tensor<?xf32, #graph.dims<C>>
// CHECK-NEXT: func.return %[[WIDE]]
func.func @dynamic_broadcasts(%x: tensor<?xf32, #graph.dims<A>>, %b: tensor<?xf32, #graph.dims<B>>,
    %c: tensor<?xf32, #graph.dims<C>>) -> tensor<?xf32, #graph.dims<C>> {
  %once = graph.dynamic_broadcast %x : tensor<?xf32, #graph.dims<B>>
  %twice = graph.dynamic_broadcast %once : tensor<?xf32, #graph.dims<C>>
  func.return %twice : tensor<?xf32, #graph.dims<C>>
}

// CHECK-LABEL: func.func @narrows_before_slicing
// CHECK-NEXT: %[[NARROW:.*]] = graph.cast %x : tensor<8xbf16>
// CHECK-NEXT: graph.slice %[[NARROW]] {start = [0], size = [4]}
// CHECK-NEXT: graph.slice %[[NARROW]] {start = [4], size = [4]}
func.func @narrows_before_slicing(%x: tensor<8xf32>) -> (tensor<4xbf16>, tensor<4xbf16>) {
  %first = graph.slice %x {start = [0], size = [4]}
  %second = graph.slice %x {start = [4], size = [4]}
  %a = graph.cast %first : tensor<4xbf16>
  %b = graph.cast %second : tensor<4xbf16>
  func.return %a, %b : tensor<4xbf16>, tensor<4xbf16>
}

// CHECK-LABEL: func.func @narrows_only_a_part
// CHECK-NOT: tensor<8xbf16>
// CHECK: func.return
func.func @narrows_only_a_part(%x: tensor<8xf32>, %y: tensor<8xf32>)
    -> (tensor<4xbf16>, tensor<4xf32>, tensor<4xbf16>) {
  %first = graph.slice %x {start = [0], size = [4]}
  %wide = graph.slice %x {start = [4], size = [4]}
  %half = graph.slice %y {start = [0], size = [4]}
  %a = graph.cast %first : tensor<4xbf16>
  %b = graph.cast %half : tensor<4xbf16>
  func.return %a, %wide, %b : tensor<4xbf16>, tensor<4xf32>, tensor<4xbf16>
}

// CHECK-LABEL: func.func @shares_a_broadcast_matrix
// CHECK-NEXT: graph.matmul %x, %w :
// CHECK-NEXT: %[[BATCH:.*]] = graph.broadcast %w
// CHECK-NEXT: graph.matmul %one, %[[BATCH]]
func.func @shares_a_broadcast_matrix(%x: tensor<6x2x4xf32>, %one: tensor<2x4xf32>, %w: tensor<4x5xf32>)
    -> (tensor<6x2x5xf32>, tensor<6x2x5xf32>) {
  %grid = graph.broadcast %w : tensor<2x3x4x5xf32>
  %merged = graph.reshape %grid : tensor<6x4x5xf32>
  %a = graph.matmul %x, %merged
  %batch = graph.broadcast %w : tensor<6x4x5xf32>
  %b = graph.matmul %one, %batch
  func.return %a, %b : tensor<6x2x5xf32>, tensor<6x2x5xf32>
}

// -----

// CHECK-LABEL: @piece(
// CHECK-NEXT: %[[JOINED:.*]] = graph.concat %a, %b
// CHECK-NEXT: %[[ACROSS:.*]] = graph.slice %[[JOINED]] {start = [3]
// CHECK-NEXT: func.return %b, %[[ACROSS]]
func.func @piece(%a: tensor<4xf32>, %b: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %joined = graph.concat %a, %b
  %second = graph.slice %joined {start = [4], size = [4]}
  %across = graph.slice %joined {start = [3], size = [4]}
  func.return %second, %across : tensor<4xf32>, tensor<4xf32>
}
