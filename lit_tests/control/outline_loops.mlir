// RUN: fusec-opt %s --split-input-file -p 'fuse{target=cpu},lower-to-loops{fused=true},cpu-outline-loops' | fusec-opt --split-input-file | filecheck %s

// A loop of small steps is one kernel. Its scalars are locals, and a temporary has its greatest size.
// CHECK: loop.kernel @outlined0
// CHECK-SAME: outlined = true
// CHECK-DAG: loop.local {size = 1, scalar = true}
// CHECK-DAG: loop.local {size = 39}
// CHECK: loop.for {var = _i, stop = 40, outlined = true}
// CHECK: loop.nest {loops = {{\[\[}}[[K:.*]], _i]], vector = [[K]]
// CHECK-NOT: loop.kernel
// CHECK-LABEL: func.func @reversals
// CHECK-NOT: scf.for
// CHECK: host.launch
// CHECK-NOT: host.launch
!x = tensor<40xf32>
func.func @reversals(%x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 40 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!x) {
    graph.bind %i {size = _i}
    %part = graph.slice %a {start = [0], size = [_i]}
    %back = graph.slice %a {start = [_i - 1], size = [_i], step = [-1]}
    %total = graph.sum %part
    %new = graph.div %back, %total
    %b = graph.update_slice %a, %new {start = [0]}
    scf.yield %b : !x
  }
  func.return %y : !x
}

// -----

// A tensor that is computed anew changes places with the old one. A failed check leaves a record.
// CHECK: loop.kernel @outlined0
// CHECK: loop.while
// CHECK: loop.condition
// CHECK: loop.return
// CHECK: loop.swap
// CHECK-LABEL: func.func @permutations
// CHECK: host.report %{{.*}} do {
// CHECK-NEXT: host.failure {message = "{{.*}}index
!x = tensor<40xi64>
func.func @permutations(%x: !x, %p: !x) -> !x {
  %y = scf.while (%a = %x) : (!x) -> !x {
    %first = graph.slice %a {start = [0], size = [1]}
    %one = graph.reshape %first : tensor<i64>
    %truth = graph.cast %one : tensor<i1>
    %goes_on = graph.item %truth : i1
    scf.condition(%goes_on) %a : !x
  } do {
  ^bb0(%a: !x):
    %b = graph.gather %a, %p
    scf.yield %b : !x
  }
  func.return %y : !x
}

// -----

// An independent loop that is worth threads is the kernel's grid.
// CHECK: loop.kernel @outlined0
// CHECK-SAME: grid = {{\[\[}}_i, 900]]
// CHECK: loop.nest
// CHECK-LABEL: func.func @triangle
// CHECK-NOT: scf.for
!x = tensor<900xf32>
func.func @triangle(%x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 900 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!x) {
    graph.bind %i {size = _i}
    %part = graph.slice %x {start = [0], size = [_i]}
    %total = graph.sum %part {keepdims = true}
    %b = graph.update_slice %a, %total {start = [_i]}
    scf.yield %b : !x
  } {graph.independent}
  func.return %y : !x
}

// -----

// A loop of large steps stays on the host, but the small loop in it does not.
// CHECK: loop.kernel @outlined0
// CHECK: loop.for {var = {{.*}}, stop = 7, outlined = true}
// CHECK-LABEL: func.func @large_steps
// CHECK: scf.for
// CHECK-NOT: scf.for
// CHECK: kernel = "outlined0"
// CHECK: host.launch
!x = tensor<1000000xf32>
!s = tensor<f32>
func.func @large_steps(%x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 7 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!x) {
    %total = graph.sum %a
    %scale = scf.for %j = %c0 to %n step %c1 iter_args(%s = %total) -> (!s) {
      %root = graph.sqrt %s
      scf.yield %root : !s
    }
    %b = graph.div %a, %scale
    scf.yield %b : !x
  }
  func.return %y : !x
}

// -----

// Steps of unknown size may be large.
// CHECK-NOT: outlined
// CHECK-LABEL: func.func @unknown_size
// CHECK: scf.for
!x = tensor<?xf32, #graph.dims<N>>
func.func @unknown_size(%x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 7 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!x) {
    %b = graph.sqrt %a
    scf.yield %b : !x
  }
  func.return %y : !x
}

// -----

// Independent steps that each hold a while go in lanes, until no lane is active.
// CHECK: loop.kernel @outlined0
// CHECK: loop.while
// CHECK: %[[ACTIVE:.*]] = arith.andi {{.*}} : vector<[[LANES:[0-9]+]]xi1>
// CHECK-NEXT: loop.condition %[[ACTIVE]]
// CHECK: math.sqrt {{.*}} : vector<[[LANES]]xf64>
// CHECK-LABEL: func.func @roots
!x = tensor<100xf64>
!s = tensor<f64>
func.func @roots(%x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 100 : index
  %two = graph.fill {value = 2.0} : !s
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!x) {
    graph.bind %i {size = _i}
    %one = graph.slice %a {start = [_i], size = [1]}
    %start = graph.reshape %one : !s
    %end = scf.while (%s = %start) : (!s) -> !s {
      %is_large = graph.gt %s, %two
      %goes_on = graph.item %is_large : i1
      scf.condition(%goes_on) %s : !s
    } do {
    ^bb0(%s: !s):
      %root = graph.sqrt %s
      scf.yield %root : !s
    }
    %new = graph.reshape %end : tensor<1xf64>
    %b = graph.update_slice %a, %new {start = [_i]}
    scf.yield %b : !x
  }
  func.return %y : !x
}
