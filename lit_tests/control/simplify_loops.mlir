// RUN: fusec-opt %s --pass-pipeline=guard-sizes,simplify-loops | filecheck %s

!square = tensor<?x?xf64, #graph.dims<N, N>>
!long = tensor<?xf64, #graph.dims<N>>
!other = tensor<?xf64, #graph.dims<M>>
!one = tensor<1xf64>

// A triangular nest needs no check. Two updates of one element become one.
// CHECK-LABEL: @triangle(
// CHECK-SAME:  graph.counts = #graph.literal<{{\[}}[_i, N], [_j, _i]]>
// CHECK-NOT:   graph.require
// CHECK:       graph.slice %{{.*}} {start = [_i, 0], size = [1, _j]}
// CHECK:       graph.div
// CHECK-NEXT:  graph.update_slice
// CHECK-NOT:   graph.update_slice
// CHECK:       func.return
func.func @triangle(%a: !square) -> !square {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.size {value = N} : i64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%b = %a) -> (!square) : i64 {
    graph.bind %i {size = _i}
    %m = graph.size {value = _i} : i64
    %s = scf.for %j = %c0 to %m step %c1 iter_args(%c = %b) -> (!square) : i64 {
      graph.bind %j {size = _j}
      %row = graph.slice %c {start = [_i, 0], size = [1, min(_j, N)]}
      %sum = graph.sum %row {keepdims = true}
      %d = graph.update_slice %c, %sum {start = [_i, _j]}
      %again = graph.slice %d {start = [_i, _j], size = [1, 1]}
      %pivot = graph.slice %d {start = [_j, _j], size = [1, 1]}
      %q = graph.div %again, %pivot
      %e = graph.update_slice %d, %q {start = [_i, _j]}
      scf.yield %e : !square
    }
    scf.yield %s : !square
  }
  func.return %r : !square
}

// A check is made once, unless there is no step. Dead and unchanged values are not carried.
// CHECK-LABEL: @hoisted(
// CHECK-NEXT:  graph.require {constraint = max(2 - N, M + 2 - N), message = "graph.slice
// CHECK:       scf.for %{{.*}} iter_args(%{{[a-z]*}} = %first) -> (tensor<1xf64>)
// CHECK-NOT:   graph.require
// CHECK-NOT:   graph.exp
// CHECK:       graph.slice %y
// CHECK:       func.return
func.func @hoisted(%x: !long, %y: !other, %first: !one) -> !one {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.size {value = N - 2} : i64
  %r:3 = scf.for %i = %c0 to %n step %c1 iter_args(%s = %first, %dead = %x, %same = %y)
      -> (!one, !long, !other) : i64 {
    graph.bind %i {size = _i}
    %v = graph.slice %same {start = [_i], size = [1]}
    %t = graph.add %s, %v
    %e = graph.exp %dead
    scf.yield %t, %e, %same : !one, !long, !other
  }
  func.return %r#0 : !one
}

// A conditional store becomes a select. A read that only its condition makes valid stays a branch.
// CHECK-LABEL: @branches(
// CHECK-NOT:   graph.require
// CHECK:       %[[NEW:.*]] = graph.select %negative
// CHECK-NEXT:  graph.update_slice %b, %[[NEW]] {start = [_i]}
// CHECK:       scf.if %later
func.func @branches(%x: !long, %zero: !one) -> !long {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.size {value = N} : i64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%b = %x) -> (!long) : i64 {
    graph.bind %i {size = _i}
    %v = graph.slice %b {start = [_i], size = [1]}
    %below = graph.lt %v, %zero
    %negative = graph.reshape %below : tensor<i1>
    %test = graph.item %negative : i1
    %c = scf.if %test -> (!long) {
      %u = graph.update_slice %b, %zero {start = [_i]}
      scf.yield %u : !long
    } else {
      scf.yield %b : !long
    }
    %later = graph.holds {constraint = _i - 1} : i1
    %d = scf.if %later -> (!long) {
      %previous = graph.slice %c {start = [_i - 1], size = [1]}
      %u = graph.update_slice %c, %previous {start = [_i]}
      scf.yield %u : !long
    } else {
      scf.yield %c : !long
    }
    scf.yield %d : !long
  }
  func.return %r : !long
}

// An element that every step updates is carried by itself, unless a step may read it as another.
// CHECK-LABEL: @element(
// CHECK:       scf.for {{.*}} -> (tensor<f64>)
// CHECK:       graph.update_slice %x
// CHECK:       scf.for {{.*}} -> (tensor<?xf64, #graph.dims<N>>)
func.func @element(%x: !long) -> !long {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.size {value = N - 1} : i64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%b = %x) -> (!long) : i64 {
    graph.bind %i {size = _i}
    %s = graph.slice %b {start = [0], size = [1]}
    %v = graph.slice %b {start = [_i + 1], size = [1]}
    %t = graph.add %s, %v
    %u = graph.update_slice %b, %t {start = [0]}
    scf.yield %u : !long
  }
  %q = scf.for %j = %c0 to %n step %c1 iter_args(%b = %r) -> (!long) : i64 {
    graph.bind %j {size = _j}
    %s = graph.slice %b {start = [0], size = [1]}
    %v = graph.slice %b {start = [_j], size = [1]}
    %t = graph.add %s, %v
    %u = graph.update_slice %b, %t {start = [0]}
    scf.yield %u : !long
  }
  func.return %q : !long
}
