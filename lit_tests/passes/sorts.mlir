// RUN: fusec-opt %s -p isolate-sorts | filecheck %s --check-prefix=ALONE
// RUN: fusec-opt %s -p expand-sorts | filecheck %s --check-prefix=LAYERS
// RUN: fusec-opt %s -p lower-to-loops | fusec-opt | filecheck %s --check-prefix=LOOPS
// RUN: fusec-opt %s -p 'set-target{processor=zen5},lower-to-loops,cpu-sort' | fusec-opt | filecheck %s

// An argument is copied before it is sorted in place. A network of 2^6 wires has 21 layers.
// ALONE-LABEL:  func.func @short_rows
// ALONE-NEXT:     %[[COPY:.*]] = graph.copy %x {order = [0, 1]}
// ALONE-NEXT:     fusion.region
// ALONE-NEXT:       graph.sort %[[COPY]]
// LAYERS-LABEL: func.func @short_rows
// LAYERS:         graph.size {value = 21}
// LAYERS:         scf.for
// LAYERS-NOT:     graph.sort
// LOOPS:        loop.sort %{{.*}}[64*o.0] {length = 64}

// A row that fits the registers has no loop, and is never shared among threads.
// CHECK:        loop.kernel @kernel1_pieces
// CHECK-NOT:      loop.for
// CHECK-COUNT-8:  loop.store
// CHECK-LABEL:  func.func @short_rows
// CHECK:          kernel = "kernel1_pieces", sizes = [3]
// CHECK-NOT:      host.call
func.func @short_rows(%x: tensor<3x64xf64>) -> tensor<3x64xf64> {
  %sorted = graph.sort %x
  func.return %sorted : tensor<3x64xf64>
}

// One long row is sorted in eight pieces, which three levels of merging join.
// ALONE-LABEL:  func.func @one_long_row
// ALONE-NEXT:     %rows = graph.copy
// ALONE-NEXT:     fusion.region
// CHECK-LABEL:  func.func @one_long_row
// CHECK:          kernel = "[[PIECES:.*_pieces]]"
// CHECK:          _start"
// CHECK:          _finish"
// CHECK:          _start"
// CHECK:          _finish"
// CHECK:          _start"
// CHECK:          _finish"
// CHECK-NOT:      host.call
func.func @one_long_row(%x: tensor<100000xf64>) -> tensor<100000xf64> {
  %rows = graph.copy %x {order = [0]}
  %sorted = graph.sort %rows
  func.return %sorted : tensor<100000xf64>
}

// Many rows keep the threads busy as they are. The kernel is the same for any length.
// CHECK-LABEL:  func.func @many_long_rows
// CHECK:          kernel = "[[PIECES]]"
// CHECK-NOT:      host.call
func.func @many_long_rows(%x: tensor<16x50000xf64>) -> tensor<16x50000xf64> {
  %sorted = graph.sort %x
  func.return %sorted : tensor<16x50000xf64>
}
