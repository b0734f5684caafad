// RUN: fusec-opt %s --pass-pipeline=guard-sizes,hoist-invariants | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=guard-sizes,hoist-invariants,hoist-invariants | filecheck %s

!v = tensor<8xf32>

// An op leaves every loop that it does not depend on.
// CHECK-LABEL: @nested(
// CHECK:       graph.exp %w
// CHECK-NEXT:  scf.for
// CHECK:       graph.fill {value = _i}
// CHECK-NEXT:  graph.mul
// CHECK-NEXT:  scf.for
// CHECK-NEXT:  graph.add
func.func @nested(%x: !v, %w: !v) -> !v {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %y = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %x) -> (!v) {
    graph.bind %i {size = _i}
    %inner = scf.for %j = %c0 to %c9 step %c1 iter_args(%b = %a) -> (!v) {
      %e = graph.exp %w
      %step = graph.fill {value = _i} : tensor<f32>
      %scaled = graph.mul %e, %step
      %next = graph.add %b, %scaled
      scf.yield %next : !v
    }
    scf.yield %inner : !v
  }
  func.return %y : !v
}

// The loop may take no step, and then neither the gather nor the slice may fail.
// CHECK-LABEL: @may_fail(
// CHECK:       scf.for
// CHECK-NEXT:  graph.require {constraint = N - 8,
// CHECK-NEXT:  graph.gather
// CHECK-NEXT:  graph.slice
func.func @may_fail(%x: !v, %w: tensor<?xf32, #graph.dims<N>>, %at: tensor<8xi64>,
                    %k: tensor<i64>) -> !v {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.item %k : i64
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!v) : i64 {
    %picked = graph.gather %w, %at
    %part = graph.slice %w {start = [0], size = [8]}
    %both = graph.add %picked, %part
    %next = graph.add %a, %both
    scf.yield %next : !v
  }
  func.return %y : !v
}

// Work does not leave a branch, which may not be taken.
// CHECK-LABEL: @branch(
// CHECK:       scf.if
// CHECK-NEXT:  graph.exp
func.func @branch(%x: !v, %flag: tensor<i1>) -> !v {
  %c = graph.item %flag : i1
  %y = scf.if %c -> (!v) {
    %e = graph.exp %x
    scf.yield %e : !v
  } else {
    scf.yield %x : !v
  }
  func.return %y : !v
}

!m = tensor<512x512xf32>

// Costly work runs only if the loop takes a step. Small work needs no guard.
// CHECK-LABEL: @costly(
// CHECK:       graph.exp %b
// CHECK-NEXT:  %[[ONCE:.*]] = graph.size {value = 9223372036854775807}
// CHECK-NEXT:  scf.for {{.*}} = %c0 to %n step %[[ONCE]] iter_args(%[[STATE:.*]] = %x)
// CHECK-NEXT:  graph.tanh %w
// CHECK-NEXT:  graph.mul
// CHECK-NEXT:  scf.for %i = %c0 to %n step %c1 iter_args(%a = %[[STATE]])
// CHECK-NEXT:  graph.add
func.func @costly(%x: !m, %w: !m, %b: tensor<512xf32>, %k: tensor<i64>) -> !m {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.item %k : i64
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!m) : i64 {
    %large = graph.tanh %w
    %small = graph.exp %b
    %both = graph.mul %large, %small
    %next = graph.add %a, %both
    scf.yield %next : !m
  }
  func.return %y : !m
}

// The guard of a while loop has a copy of its test.
// CHECK-LABEL: @tested(
// CHECK-NEXT:  graph.any %x
// CHECK:       %[[COUNT:.*]] = graph.item {{.*}} : i64
// CHECK:       scf.for {{.*}} to %[[COUNT]]
// CHECK-NEXT:  graph.not %w
// CHECK-NEXT:  scf.while
!flags = tensor<?xi1, #graph.dims<N>>
func.func @tested(%x: !flags, %w: !flags) -> !flags {
  %y = scf.while (%a = %x) : (!flags) -> !flags {
    %any = graph.any %a
    %c = graph.item %any : i1
    scf.condition(%c) %a : !flags
  } do {
  ^bb0(%b: !flags):
    %mask = graph.not %w
    %next = graph.and %b, %mask
    scf.yield %next : !flags
  }
  func.return %y : !flags
}

// A test that calls the host cannot be repeated, so the work stays in the loop.
// CHECK-LABEL: @asks_the_host(
// CHECK-NEXT:  scf.while
// CHECK:       graph.not %w
func.func @asks_the_host(%x: !flags, %w: !flags) -> !flags {
  %y = scf.while (%a = %x) : (!flags) -> !flags {
    %any = graph.call_host %a {callee = "goes_on"} : tensor<i1>
    %c = graph.item %any : i1
    scf.condition(%c) %a : !flags
  } do {
  ^bb0(%b: !flags):
    %mask = graph.not %w
    %next = graph.and %b, %mask
    scf.yield %next : !flags
  }
  func.return %y : !flags
}
