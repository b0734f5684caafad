// RUN: fusec-opt %s --split-input-file -p plan-buffers | fusec-opt --split-input-file -p plan-buffers | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'plan-buffers{alignment=256 clears-together=true}' | filecheck %s --check-prefix=TOGETHER

// A dead temporary's space is reused, and a live one's is not. A result has memory of its own.
// CHECK-LABEL: func.func @chain
// CHECK-NEXT: %arena = host.alloc {strides = [1]} : tensor<128xui8>
// CHECK-NEXT: %a = host.view %arena {strides = [1]} :
// CHECK: %b = host.view %arena {strides = [1], zeroed = true, offset = 64} :
// CHECK: %c = host.view %arena {strides = [1]} :
// CHECK: %y = host.alloc
// CHECK-NOT: host.collect
// TOGETHER-LABEL: func.func @chain
// TOGETHER-DAG: %[[ZEROS:.*]] = host.alloc {strides = [1], zeroed = true} : tensor<256xui8>
// TOGETHER: %b = host.view %[[ZEROS]] {strides = [1]} :
!t = tensor<10xf32>
loop.kernel @k(%x: memref<?xf32>, %y: memref<?xf32>) do {}
func.func @chain(%x: !t) -> !t {
  %a = host.alloc {strides = [1]} : !t
  host.launch do { host.call %x, %a {kernel = "k"} }
  %b = host.alloc {strides = [1], zeroed = true} : !t
  host.launch do { host.call %a, %b {kernel = "k"} }
  %c = host.alloc {strides = [1]} : !t
  host.launch do { host.call %b, %c {kernel = "k"} }
  %y = host.alloc {strides = [1]} : !t
  host.launch do { host.call %c, %y {kernel = "k"} }
  func.return %y : !t
}

// -----

// Either of two sizes may be the larger, so what lies above both starts at their maximum.
// CHECK-LABEL: func.func @symbolic
// CHECK: host.define {size = [[AT:_at[0-9]]], value = max(64*M, 64*N)}
// CHECK: %a = host.view %arena {strides = [16, 1]} :
// CHECK: %long = host.view %arena {strides = [1], offset = [[AT]]} :
// CHECK: %b = host.view %arena {strides = [16, 1]} :
!n = tensor<?x16xf32, #graph.dims<N>>
!m = tensor<?x16xf32, #graph.dims<M>>
loop.kernel @k(%x: memref<?xf32>, %y: memref<?xf32>) do {}
func.func @symbolic(%x: !n, %y: !m) {
  %a = host.alloc {strides = [16, 1]} : !n
  %long = host.alloc {strides = [1]} : tensor<16xf32>
  host.launch do { host.call %a, %long {kernel = "k"} }
  %b = host.alloc {strides = [16, 1]} : !m
  host.launch do { host.call %long, %b {kernel = "k"} }
  func.return
}

// -----

// A size from data gets an arena once it has been bound and checked. If it is 0, it counts as 1.
// CHECK-LABEL: func.func @from_data
// CHECK: graph.require
// CHECK-NEXT: host.define {size = _at0, value = 64*max(1, _n)}
// CHECK-NEXT: %arena = host.alloc {strides = [1]} : tensor<?xui8, #graph.dims<_at0>>
// CHECK-NEXT: %a = host.view %arena
func.func @from_data(%k: tensor<i64>) {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  graph.require {constraint = _n, message = "negative"}
  %a = host.alloc {strides = [16, 1]} : tensor<?x16xf32, #graph.dims<_n>>
  func.return
}

// -----

// A loop may give back its first state, which therefore lives as long as the loop's result.
// A step's own temporary lies in an arena, and all but what it yields is freed as it ends.
// CHECK-LABEL: func.func @looping
// CHECK: %first = host.view %arena {strides = [1]} :
// CHECK: scf.for
// CHECK-NEXT: %[[INNER:.*]] = host.alloc {strides = [1]} : tensor<64xui8>
// CHECK-NEXT: %own = host.view %[[INNER]]
// CHECK: %next = host.alloc
// CHECK: host.collect keep(%next)
// CHECK-NEXT: scf.yield %next
// CHECK: %later = host.view %arena {strides = [1], offset = 64} :
!t = tensor<10xf32>
loop.kernel @k(%x: memref<?xf32>, %y: memref<?xf32>) do {}
func.func @looping(%k: tensor<i64>) {
  %n = graph.item %k : i64
  %one = graph.size {value = 1} : i64
  %first = host.alloc {strides = [1]} : !t
  %last = scf.for %i = %one to %n step %one iter_args(%state = %first) -> (!t) : i64 {
    %own = host.alloc {strides = [1]} : !t
    host.launch do { host.call %state, %own {kernel = "k"} }
    %next = host.alloc {strides = [1]} : !t
    host.launch do { host.call %own, %next {kernel = "k"} }
    scf.yield %next : !t
  }
  %later = host.alloc {strides = [1]} : !t
  host.launch do { host.call %last, %later {kernel = "k"} }
  func.return
}
