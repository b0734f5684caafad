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

// -----

// A cluster keeps a row that is too long for one block's registers, and so loads it once.
// CHECK-LABEL: loop.kernel @row_for_a_cluster
// CHECK-SAME: threads = 512, cluster = 4
// CHECK: simt.barrier {orders = "locals"}
// CHECK-NOT: loop.load %x
// CHECK: simt.barrier {orders = "none"}
loop.kernel @row_for_a_cluster(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 64]]} do {
  %most = loop.local {size = 1} : memref<?xf32>
  loop.nest {loops = [[row, 64], [i, 65536]]} do {
    %term = loop.load %x[65536*row + i] : f32
    loop.reduce %term, %most[0] {kind = "max"}
  }
  loop.nest {loops = [[row, 64], [i, 65536]]} do {
    %element = loop.load %x[65536*row + i] : f32
    %greatest = loop.load %most[0] : f32
    %lower = arith.subf %element, %greatest : f32
    loop.store %lower, %y[65536*row + i]
  }
}
func.func @main(%x: tensor<64x65536xf32>) -> tensor<64x65536xf32> {
  %y = host.alloc {strides = [65536, 1]} : tensor<64x65536xf32>
  host.launch do {
    host.call %x, %y {kernel = "row_for_a_cluster", writes = [1]}
  }
  func.return %y : tensor<64x65536xf32>
}

// -----

// Near miss: one block keeps this row.
// CHECK-LABEL: loop.kernel @row_for_a_block
// CHECK-NOT: {{cluster|orders}}
// CHECK: func.func
loop.kernel @row_for_a_block(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 64]]} do {
  %most = loop.local {size = 1} : memref<?xf32>
  loop.nest {loops = [[row, 64], [i, 16384]]} do {
    %term = loop.load %x[16384*row + i] : f32
    loop.reduce %term, %most[0] {kind = "max"}
  }
  loop.nest {loops = [[row, 64], [i, 16384]]} do {
    %element = loop.load %x[16384*row + i] : f32
    %greatest = loop.load %most[0] : f32
    %lower = arith.subf %element, %greatest : f32
    loop.store %lower, %y[16384*row + i]
  }
}
func.func @main(%x: tensor<64x16384xf32>) -> tensor<64x16384xf32> {
  %y = host.alloc {strides = [16384, 1]} : tensor<64x16384xf32>
  host.launch do {
    host.call %x, %y {kernel = "row_for_a_block", writes = [1]}
  }
  func.return %y : tensor<64x16384xf32>
}

// -----

// A warp makes the updates of the rows that it owns, in order.
// CHECK-LABEL: loop.kernel @many_updates
// CHECK: loop.load %at
// CHECK: simt.each_lane
// CHECK: loop.store
loop.kernel @many_updates(%x: memref<?xf32>, %at: memref<?xi64>, %y: memref<?xf32>) {grid = [[column, 64]]} do {
  loop.nest {loops = [[i, 4096], [column, 64]], serial = i} do {
    %term = loop.load %x[64*i + column] : f32
    %position = loop.load %at[i] : i64
    loop.let %position {var = row, extent = 100}
    %old = loop.load %y[64*row + column] : f32
    %new = arith.addf %old, %term : f32
    loop.store %new, %y[64*row + column]
  }
}
func.func @main(%x: tensor<4096x64xf32>, %w: tensor<4096xi64>) -> tensor<100x64xf32> {
  %y = host.alloc {strides = [64, 1], zeroed = true} : tensor<100x64xf32>
  host.launch do {
    host.call %x, %w, %y {kernel = "many_updates", writes = [2]}
  }
  func.return %y : tensor<100x64xf32>
}

// -----

// Near miss: a few updates are made one after another.
// CHECK-LABEL: loop.kernel @few_updates
// CHECK-NOT: simt.each_lane
// CHECK: func.func
loop.kernel @few_updates(%x: memref<?xf32>, %at: memref<?xi64>, %y: memref<?xf32>) {grid = [[column, 64]]} do {
  loop.nest {loops = [[i, 8], [column, 64]], serial = i} do {
    %term = loop.load %x[64*i + column] : f32
    %position = loop.load %at[i] : i64
    loop.let %position {var = row, extent = 100}
    %old = loop.load %y[64*row + column] : f32
    %new = arith.addf %old, %term : f32
    loop.store %new, %y[64*row + column]
  }
}
func.func @main(%x: tensor<8x64xf32>, %w: tensor<8xi64>) -> tensor<100x64xf32> {
  %y = host.alloc {strides = [64, 1], zeroed = true} : tensor<100x64xf32>
  host.launch do {
    host.call %x, %w, %y {kernel = "few_updates", writes = [2]}
  }
  func.return %y : tensor<100x64xf32>
}

// -----

// A contraction's operands pass through shared memory, and its products are not rounded.
// CHECK-LABEL: loop.kernel @contraction
// CHECK-COUNT-2: loop.local
// CHECK: math.fma
// CHECK: simt.barrier
loop.kernel @contraction(%x: memref<?xf32>, %w: memref<?xf32>, %y: memref<?xf32>) {grid = [[i, 256], [j, 256]]} do {
  loop.nest {loops = [[i, 256], [k, 512], [j, 256]]} do {
    %a = loop.load %x[512*i + k] : f32
    %b = loop.load %w[256*k + j] : f32
    %term = arith.mulf %a, %b : f32
    loop.reduce %term, %y[256*i + j] {kind = "add", plain = true, contracts = true}
  }
}
func.func @main(%x: tensor<256x512xf32>, %w: tensor<512x256xf32>) -> tensor<256x256xf32> {
  %y = host.alloc {strides = [256, 1]} : tensor<256x256xf32>
  host.launch do {
    host.call %x, %w, %y {kernel = "contraction", writes = [2]}
  }
  func.return %y : tensor<256x256xf32>
}

// -----

// Near miss: in a sum that the user wrote, each product is rounded.
// CHECK-LABEL: loop.kernel @sum_of_products
// CHECK-NOT: math.fma
// CHECK: func.func
loop.kernel @sum_of_products(%x: memref<?xf32>, %w: memref<?xf32>, %y: memref<?xf32>) {grid = [[i, 256], [j, 256]]} do {
  loop.nest {loops = [[i, 256], [k, 512], [j, 256]]} do {
    %a = loop.load %x[512*i + k] : f32
    %b = loop.load %w[256*k + j] : f32
    %term = arith.mulf %a, %b : f32
    loop.reduce %term, %y[256*i + j] {kind = "add", plain = true}
  }
}
func.func @main(%x: tensor<256x512xf32>, %w: tensor<512x256xf32>) -> tensor<256x256xf32> {
  %y = host.alloc {strides = [256, 1]} : tensor<256x256xf32>
  host.launch do {
    host.call %x, %w, %y {kernel = "sum_of_products", writes = [2]}
  }
  func.return %y : tensor<256x256xf32>
}
