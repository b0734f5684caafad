// RUN: fusec-opt %s --pass-pipeline=guard-sizes,hoist-invariants | filecheck %s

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
