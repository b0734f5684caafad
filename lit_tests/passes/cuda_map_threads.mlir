// RUN: fusec-opt %s --split-input-file -p cuda-map-threads | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'cuda-map-threads{alignment=4}' | filecheck %s --check-prefix=UNALIGNED

// Each thread moves 16 bytes at a time, if the buffers are aligned for that.
// CHECK-LABEL: loop.kernel @copy
// CHECK-SAME: threads = 256, index_bits = 32
// CHECK: loop.define [{{.*}} + thread] {var = [[POINT:k[0-9]+]]}
// CHECK: loop.load %x[4*[[POINT]] + lane] : vector<4xf32>
// UNALIGNED-NOT: vector<4xf32>
// UNALIGNED: loop.load %x[{{.*}}] : f32
loop.kernel @copy(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[i, 65536]]} do {
  loop.nest {loops = [[i, 65536]]} do {
    %element = loop.load %x[i] : f32
    loop.store %element, %y[i]
  }
}
func.func @main(%x: tensor<65536xf32>) -> tensor<65536xf32> {
  %y = host.alloc {strides = [1]} : tensor<65536xf32>
  host.launch do {
    host.call %x, %y {kernel = "copy", writes = [1]}
  }
  func.return %y : tensor<65536xf32>
}

// -----

// A warp shares each row, and combines its threads' sums with shuffles.
// CHECK-LABEL: loop.kernel @long_rows
// CHECK: %[[OTHER:.*]] = simt.shuffle %[[OWN:[0-9]+]][thread + 16]
// CHECK-NEXT: arith.addf %[[OWN]], %[[OTHER]]
// CHECK: loop.store {{.*}}when =
loop.kernel @long_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 1024]]} do {
  loop.nest {loops = [[row, 1024], [column, 512]]} do {
    %term = loop.load %x[512*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<1024x512xf32>) -> tensor<1024xf32> {
  %y = host.alloc {strides = [1]} : tensor<1024xf32>
  host.launch do {
    host.call %x, %y {kernel = "long_rows", writes = [1]}
  }
  func.return %y : tensor<1024xf32>
}

// -----

// Near miss: a short row belongs to one thread.
// CHECK-LABEL: loop.kernel @short_rows
// CHECK-NOT: simt.shuffle
// CHECK: loop.store
loop.kernel @short_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 1024]]} do {
  loop.nest {loops = [[row, 1024], [column, 8]]} do {
    %term = loop.load %x[8*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<1024x8xf32>) -> tensor<1024xf32> {
  %y = host.alloc {strides = [1]} : tensor<1024xf32>
  host.launch do {
    host.call %x, %y {kernel = "short_rows", writes = [1]}
  }
  func.return %y : tensor<1024xf32>
}
