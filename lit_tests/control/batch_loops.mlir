// RUN: fusec-opt %s --pass-pipeline=guard-sizes,simplify-loops,batch-loops | filecheck %s

!long = tensor<100xf64>
!square = tensor<100x100xf64>
!one = tensor<1xf64>
!cell = tensor<1x1xf64>

// A nest of scalars becomes one statement on arrays.
// CHECK-LABEL: @nest(
// CHECK-NOT:   scf.for
// CHECK:       graph.slice %x {start = [1, 0], size = [98, 99]}
// CHECK-NOT:   scf.for
// CHECK:       graph.update_slice %y, %{{.*}} {start = [0, 1]}
func.func @nest(%x: !square, %y: !square) -> !square {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 98} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!square) {
    graph.bind %i {size = _i}
    %nj = graph.size {value = 99} : index
    %s = scf.for %j = %c0 to %nj step %c1 iter_args(%b = %a) -> (!square) {
      graph.bind %j {size = _j}
      %v = graph.slice %x {start = [_i + 1, _j], size = [1, 1]}
      %w = graph.exp %v
      %c = graph.update_slice %b, %w {start = [_i, _j + 1]}
      scf.yield %c : !square
    }
    scf.yield %s : !square
  }
  func.return %r : !square
}

// A step may read what a later one overwrites.
// CHECK-LABEL: @ahead(
// CHECK-NOT:   scf.for
// CHECK:       graph.slice %x {start = [2], size = [98]}
func.func @ahead(%x: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 98} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %x) -> (!long) {
    graph.bind %i {size = _i}
    %v = graph.slice %a {start = [_i + 2], size = [1]}
    %w = graph.neg %v
    %b = graph.update_slice %a, %w {start = [_i + 1]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// It may not read what an earlier one wrote.
// CHECK-LABEL: @behind(
// CHECK:       scf.for
// CHECK-NOT:   graph.independent
func.func @behind(%x: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 98} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %x) -> (!long) {
    graph.bind %i {size = _i}
    %v = graph.slice %a {start = [_i], size = [1]}
    %w = graph.neg %v
    %b = graph.update_slice %a, %w {start = [_i + 1]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// A sum of integers may be reordered.
// CHECK-LABEL: @count(
// CHECK-NOT:   scf.for
// CHECK:       graph.sum
func.func @count(%x: tensor<100xi64>, %first: tensor<1xi64>) -> tensor<1xi64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%s = %first) -> (tensor<1xi64>) {
    graph.bind %i {size = _i}
    %v = graph.slice %x {start = [_i], size = [1]}
    %t = graph.add %s, %v
    scf.yield %t : tensor<1xi64>
  }
  func.return %r : tensor<1xi64>
}

// One of floats keeps its order, and only its costly terms are batched.
// CHECK-LABEL: @recurrence(
// CHECK:       graph.exp %{{.*}} : tensor<100x1xf64>
// CHECK:       scf.for
// CHECK-NOT:   graph.exp
// CHECK:       graph.add
func.func @recurrence(%x: !long, %first: !one) -> !one {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%s = %first) -> (tensor<1xf64>) {
    graph.bind %i {size = _i}
    %v = graph.slice %x {start = [_i], size = [1]}
    %e = graph.exp %v
    %t = graph.add %s, %e
    scf.yield %t : tensor<1xf64>
  }
  func.return %r : !one
}

// An inner recurrence stays a loop, and runs across the lanes.
// CHECK-LABEL: @interchange(
// CHECK:       scf.for {{.*}} -> (tensor<100x1x1xf64>)
// CHECK-NOT:   scf.for
func.func @interchange(%x: !square, %y: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!long) {
    graph.bind %i {size = _i}
    %old = graph.slice %a {start = [_i], size = [1]}
    %first = graph.reshape %old : !cell
    %nk = graph.size {value = 100} : index
    %sum = scf.for %k = %c0 to %nk step %c1 iter_args(%s = %first) -> (!cell) {
      graph.bind %k {size = _k}
      %v = graph.slice %x {start = [_k, _i], size = [1, 1]}
      %t = graph.add %s, %v
      scf.yield %t : !cell
    }
    %w = graph.reshape %sum : !one
    %b = graph.update_slice %a, %w {start = [_i]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// Along rows, a few go side by side, and threads share those strips.
// CHECK-LABEL: @rows(
// CHECK:       graph.bind %{{.*}} {size = _i_strip}
// CHECK:       scf.for {{.*}} -> (tensor<?x1x1xf64, #graph.dims<min(100 - 8*_i_strip, 8)>>)
// CHECK:       } {graph.independent}
func.func @rows(%x: !square, %y: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!long) {
    graph.bind %i {size = _i}
    %old = graph.slice %a {start = [_i], size = [1]}
    %first = graph.reshape %old : !cell
    %nk = graph.size {value = 100} : index
    %sum = scf.for %k = %c0 to %nk step %c1 iter_args(%s = %first) -> (!cell) {
      graph.bind %k {size = _k}
      %v = graph.slice %x {start = [_i, _k], size = [1, 1]}
      %t = graph.add %s, %v
      scf.yield %t : !cell
    }
    %w = graph.reshape %sum : !one
    %b = graph.update_slice %a, %w {start = [_i]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// A moving window's sum of products is a contraction.
// CHECK-LABEL: @filters(
// CHECK-NOT:   scf.for
// CHECK:       graph.windows
// CHECK:       graph.contract
func.func @filters(%x: !long, %w: tensor<3x8xf64>, %y: tensor<98x8xf64>) -> tensor<98x8xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 98} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (tensor<98x8xf64>) {
    graph.bind %i {size = _i}
    %v = graph.slice %x {start = [_i], size = [3]}
    %column = graph.reshape %v : tensor<3x1xf64>
    %p = graph.mul %column, %w
    %s = graph.sum %p {axes = [0], keepdims = true}
    %b = graph.update_slice %a, %s {start = [_i, 0]}
    scf.yield %b : tensor<98x8xf64>
  }
  func.return %r : tensor<98x8xf64>
}

// A triangle of products is one product, which is stored under a mask.
// CHECK-LABEL: @triangle(
// CHECK-NOT:   scf.for
// CHECK:       graph.matmul {{.*}} : tensor<100x1x100xf64>
// CHECK:       graph.select
func.func @triangle(%x: !square, %y: !square) -> !square {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!square) {
    graph.bind %i {size = _i}
    %part = graph.slice %x {start = [0, _i], size = [100, 100 - _i]}
    %column = graph.slice %x {start = [0, _i], size = [100, 1]}
    %row = graph.transpose %column {permutation = [1, 0]}
    %w = graph.matmul %row, %part
    %b = graph.update_slice %a, %w {start = [_i, _i]}
    scf.yield %b : !square
  }
  func.return %r : !square
}

// Terms outside a triangle are masked. The loop remains for factors that are not finite.
// CHECK-LABEL: @terms(
// CHECK:       graph.is_finite
// CHECK:       scf.if
// CHECK:       graph.select
// CHECK:       graph.matmul
// CHECK:       } else {
// CHECK:       scf.for
func.func @terms(%x: !square, %v: !square, %y: !square) -> !square {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!square) {
    graph.bind %i {size = _i}
    %row = graph.slice %x {start = [_i, 0], size = [1, _i + 1]}
    %part = graph.slice %v {start = [0, 0], size = [_i + 1, 100]}
    %w = graph.matmul %row, %part
    %b = graph.update_slice %a, %w {start = [_i, 0]}
    scf.yield %b : !square
  }
  func.return %r : !square
}

// A position that wraps around is read in two runs, and not gathered.
// CHECK-LABEL: @wraps(
// CHECK-NOT:   scf.for
// CHECK:       graph.slice %x {start = [1], size = [99]}
// CHECK:       graph.concat
func.func @wraps(%x: !long, %y: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!long) {
    graph.bind %i {size = _i}
    %v = graph.slice %x {start = [_i + 1 - 100*floordiv(_i + 1, 100)], size = [1]}
    %b = graph.update_slice %a, %v {start = [_i]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// The step that writes what all of them read is taken alone.
// CHECK-LABEL: @crossing(
// CHECK-NOT:   scf.for
// CHECK:       {start = [0], size = [40]}
// CHECK-NOT:   scf.for
// CHECK:       {start = [41], size = [59]}
func.func @crossing(%x: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %x) -> (!long) {
    graph.bind %i {size = _i}
    %v = graph.slice %a {start = [_i], size = [1]}
    %d = graph.slice %a {start = [40], size = [1]}
    %w = graph.sub %v, %d
    %b = graph.update_slice %a, %w {start = [_i]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// That does not help if each step reads another.
// CHECK-LABEL: @mirror(
// CHECK:       scf.for
func.func @mirror(%x: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %x) -> (!long) {
    graph.bind %i {size = _i}
    %v = graph.slice %a {start = [_i], size = [1]}
    %d = graph.slice %a {start = [99 - _i], size = [1]}
    %w = graph.sub %v, %d
    %b = graph.update_slice %a, %w {start = [_i]}
    scf.yield %b : !long
  }
  func.return %r : !long
}

// Columns that are read again and again come from a transposed copy.
// CHECK-LABEL: @columns(
// CHECK:       graph.copy %x {order = [1, 0]}
// CHECK:       scf.for
func.func @columns(%x: !square, %y: tensor<100x1xf64>) -> tensor<100x1xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %nt = graph.size {value = 50} : index
  %r = scf.for %t = %c0 to %nt step %c1 iter_args(%a = %y) -> (tensor<100x1xf64>) {
    graph.bind %t {size = _t}
    %ni = graph.size {value = 100} : index
    %s = scf.for %i = %c0 to %ni step %c1 iter_args(%b = %a) -> (tensor<100x1xf64>) {
      graph.bind %i {size = _i}
      %v = graph.slice %x {start = [0, _i], size = [100, 1]}
      %c = graph.add %b, %v
      scf.yield %c : tensor<100x1xf64>
    }
    scf.yield %s : tensor<100x1xf64>
  }
  func.return %r : tensor<100x1xf64>
}

// Those that are read once do not.
// CHECK-LABEL: @once(
// CHECK-NOT:   graph.copy
// CHECK:       func.return
func.func @once(%x: !square, %y: tensor<100x1xf64>) -> tensor<100x1xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%b = %y) -> (tensor<100x1xf64>) {
    graph.bind %i {size = _i}
    %v = graph.slice %x {start = [0, _i], size = [100, 1]}
    %c = graph.add %b, %v
    scf.yield %c : tensor<100x1xf64>
  }
  func.return %r : tensor<100x1xf64>
}

// A reader that waits for an update reads the new part from the tensor.
// CHECK-LABEL: @read_back(
// CHECK:       graph.update_slice
// CHECK:       graph.slice %b {start = [1], size = [99]}
func.func @read_back(%x: !long) -> !long {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %nt = graph.size {value = 50} : index
  %r = scf.for %t = %c0 to %nt step %c1 iter_args(%a = %x) -> (!long) {
    graph.bind %t {size = _t}
    %v = graph.slice %a {start = [0], size = [99]}
    %w = graph.neg %v
    %b = graph.update_slice %a, %w {start = [1]}
    %left = graph.slice %b {start = [0], size = [99]}
    %s = graph.add %left, %w
    %c = graph.update_slice %b, %s {start = [0]}
    scf.yield %c : !long
  }
  func.return %r : !long
}

// With no product to gain, a triangle is not worth twice the work.
// CHECK-LABEL: @sums(
// CHECK:       scf.for
// CHECK:       } {graph.independent}
func.func @sums(%x: !square, %y: !square) -> !square {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 100} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%a = %y) -> (!square) {
    graph.bind %i {size = _i}
    %part = graph.slice %x {start = [0, _i], size = [100, 100 - _i]}
    %w = graph.sum %part {axes = [0], keepdims = true}
    %b = graph.update_slice %a, %w {start = [_i, _i]}
    scf.yield %b : !square
  }
  func.return %r : !square
}

// With no tensor that long in memory, the steps are batched a strip at a time.
// CHECK-LABEL: @strips(
// CHECK:       graph.bind %{{.*}} {size = _i_strip}
// CHECK:       graph.sin
// CHECK:       scf.for
func.func @strips(%first: !one) -> !one {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ni = graph.size {value = 1000000000} : index
  %r = scf.for %i = %c0 to %ni step %c1 iter_args(%s = %first) -> (!one) {
    graph.bind %i {size = _i}
    %v = graph.fill {value = _i} : !one
    %e = graph.sin %v
    %t = graph.add %s, %e
    scf.yield %t : !one
  }
  func.return %r : !one
}
