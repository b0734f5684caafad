// RUN: fusec-opt %s --split-input-file -p cpu-tile | filecheck %s

// A task takes as many short rows as make it worth a thread.
// CHECK-LABEL: loop.kernel @short_rows
// CHECK-SAME: grid = {{..}}[[TASK:[a-z]+]], 64]]
// CHECK-NEXT: loop.nest {loops = {{..}}row, 64], [column, 128]], vector = column}
// CHECK: loop.reduce %term, %y[row + 64*[[TASK]]]
loop.kernel @short_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 4096]]} do {
  loop.nest {loops = [[row, 4096], [column, 128]]} do {
    %term = loop.load %x[128*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<4096x128xf32>) -> tensor<4096xf32> {
  %y = host.alloc {strides = [1]} : tensor<4096xf32>
  host.launch do {
    host.call %x, %y {kernel = "short_rows", writes = [1]}
  }
  func.return %y : tensor<4096xf32>
}

// -----

// A sum across tasks leaves wide partial results, which a second launch combines.
// CHECK-LABEL: loop.kernel @long_sum
// CHECK: loop.reduce {{.*}}resume = true
// CHECK: %[[PARTIALS:[0-9]+]] = host.alloc {{.*}} : tensor<64x1xf64>
// CHECK: host.call %x, %y, %[[PARTIALS]] {kernel = "long_sum"
// CHECK: host.launch
// CHECK-NEXT: host.call %[[PARTIALS]], %y
loop.kernel @long_sum(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[i, 1048576]]} do {
  loop.nest {loops = [[i, 1048576]]} do {
    %term = loop.load %x[i] : f32
    loop.reduce %term, %y[0] {kind = "add"}
  }
}
func.func @main(%x: tensor<1048576xf32>) -> tensor<f32> {
  %y = host.alloc {strides = []} : tensor<f32>
  host.launch do {
    host.call %x, %y {kernel = "long_sum", writes = [1]}
  }
  func.return %y : tensor<f32>
}

// -----

// Near miss: a sum that stays in one core's cache is one task.
// CHECK-LABEL: loop.kernel @short_sum
// CHECK-NEXT: loop.nest {loops = {{..}}i, 32768]], vector = i}
// CHECK-NOT: f64
// CHECK: host.launch
// CHECK-NOT: host.launch
loop.kernel @short_sum(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[i, 32768]]} do {
  loop.nest {loops = [[i, 32768]]} do {
    %term = loop.load %x[i] : f32
    loop.reduce %term, %y[0] {kind = "add"}
  }
}
func.func @main(%x: tensor<32768xf32>) -> tensor<f32> {
  %y = host.alloc {strides = []} : tensor<f32>
  host.launch do {
    host.call %x, %y {kernel = "short_sum", writes = [1]}
  }
  func.return %y : tensor<f32>
}

// -----

// An operand that lies across the lanes is transposed into a local, a square at a time.
// CHECK-LABEL: loop.kernel @transpose
// CHECK-NEXT: %[[SQUARE:.*]] = loop.local {size = 4096, padded = true}
// CHECK-NEXT: loop.nest {{.*}}vector = row, transposed = column}
// CHECK: loop.store %{{.*}}, %[[SQUARE]][column + 64*row]
// CHECK: loop.load %[[SQUARE]][column + 64*row]
loop.kernel @transpose(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 512], [column, 512]]} do {
  loop.nest {loops = [[row, 512], [column, 512]]} do {
    %element = loop.load %x[512*column + row] : f32
    loop.store %element, %y[512*row + column]
  }
}
func.func @main(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %y = host.alloc {strides = [512, 1]} : tensor<512x512xf32>
  host.launch do {
    host.call %x, %y {kernel = "transpose", writes = [1]}
  }
  func.return %y : tensor<512x512xf32>
}

// -----

// The square shrinks with the first-level cache.
// CHECK-LABEL: loop.kernel @small_cache
// CHECK-NEXT: loop.local {size = 1024, padded = true}
builtin.module attributes {target.description = #target.description<{cache_bytes = [8192, 524288, 33554432]}>} {
  loop.kernel @small_cache(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 512], [column, 512]]} do {
    loop.nest {loops = [[row, 512], [column, 512]]} do {
      %element = loop.load %x[512*column + row] : f32
      loop.store %element, %y[512*row + column]
    }
  }
  func.func @main(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
    %y = host.alloc {strides = [512, 1]} : tensor<512x512xf32>
    host.launch do {
      host.call %x, %y {kernel = "small_cache", writes = [1]}
    }
    func.return %y : tensor<512x512xf32>
  }
}
