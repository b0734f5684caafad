// RUN: fusec-opt %s --split-input-file -p cuda-split | filecheck %s

// Too few blocks would share this sum, so each leaves a partial result for a second launch.
// CHECK-LABEL: loop.kernel @few_long_rows(
// CHECK-NEXT: loop.nest {{.*}}parts = 128}
// CHECK: %[[PARTIALS:[0-9]+]] = host.alloc {{.*}} : tensor<512xf32>
// CHECK: host.call %x, %[[PARTIALS]]
// CHECK: host.launch
// CHECK-NEXT: host.call %[[PARTIALS]], %y
loop.kernel @few_long_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 4]]} do {
  loop.nest {loops = [[row, 4], [column, 1048576]]} do {
    %term = loop.load %x[1048576*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<4x1048576xf32>) -> tensor<4xf32> {
  %y = host.alloc {strides = [1]} : tensor<4xf32>
  host.launch do {
    host.call %x, %y {kernel = "few_long_rows", writes = [1]}
  }
  func.return %y : tensor<4xf32>
}

// -----

// Near miss: there is a row for about every multiprocessor.
// CHECK-LABEL: loop.kernel @many_long_rows
// CHECK-NOT: parts =
// CHECK: host.launch
// CHECK-NEXT: host.call %x, %y
loop.kernel @many_long_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 128]]} do {
  loop.nest {loops = [[row, 128], [column, 1048576]]} do {
    %term = loop.load %x[1048576*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<128x1048576xf32>) -> tensor<128xf32> {
  %y = host.alloc {strides = [1]} : tensor<128xf32>
  host.launch do {
    host.call %x, %y {kernel = "many_long_rows", writes = [1]}
  }
  func.return %y : tensor<128xf32>
}

// -----

// Near miss: one block finishes a row sooner than a second launch would.
// CHECK-LABEL: loop.kernel @few_short_rows
// CHECK-NOT: parts =
// CHECK: host.launch
// CHECK-NEXT: host.call %x, %y
loop.kernel @few_short_rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[row, 4]]} do {
  loop.nest {loops = [[row, 4], [column, 32768]]} do {
    %term = loop.load %x[32768*row + column] : f32
    loop.reduce %term, %y[row] {kind = "add"}
  }
}
func.func @main(%x: tensor<4x32768xf32>) -> tensor<4xf32> {
  %y = host.alloc {strides = [1]} : tensor<4xf32>
  host.launch do {
    host.call %x, %y {kernel = "few_short_rows", writes = [1]}
  }
  func.return %y : tensor<4xf32>
}

// -----

// A long scan is cut into parts: their totals, the scan of those, and then each part's own scan.
// CHECK-LABEL: loop.kernel @long_scan
// CHECK: loop.reduce {{.*}}running = true
// CHECK: loop.kernel
// CHECK: loop.scan
// CHECK: loop.kernel
// CHECK: loop.scan
// CHECK-COUNT-3: host.launch
loop.kernel @long_scan(%x: memref<?xi64>, %y: memref<?xi64>) {grid = [[row, 2]]} do {
  %total = loop.local {size = 1} : memref<?xi64>
  loop.nest {loops = [[row, 2]]} do {
    %zero = arith.constant 0 : i64
    loop.store %zero, %total[0]
  }
  loop.nest {loops = [[row, 2], [i, 1048576]]} do {
    %term = loop.load %x[1048576*row + i] : i64
    %running = loop.scan %term, %total[0] {kind = "add"} : i64
    loop.store %running, %y[1048576*row + i]
  }
}
func.func @main(%x: tensor<2x1048576xi64>) -> tensor<2x1048576xi64> {
  %y = host.alloc {strides = [1048576, 1]} : tensor<2x1048576xi64>
  host.launch do {
    host.call %x, %y {kernel = "long_scan", writes = [1]}
  }
  func.return %y : tensor<2x1048576xi64>
}

// -----

// Near miss: the rows alone fill the device.
// CHECK-LABEL: loop.kernel @many_scans
// CHECK-NOT: {{loop.reduce|loop.kernel}}
// CHECK: func.func
loop.kernel @many_scans(%x: memref<?xi64>, %y: memref<?xi64>) {grid = [[row, 256]]} do {
  %total = loop.local {size = 1} : memref<?xi64>
  loop.nest {loops = [[row, 256]]} do {
    %zero = arith.constant 0 : i64
    loop.store %zero, %total[0]
  }
  loop.nest {loops = [[row, 256], [i, 65536]]} do {
    %term = loop.load %x[65536*row + i] : i64
    %running = loop.scan %term, %total[0] {kind = "add"} : i64
    loop.store %running, %y[65536*row + i]
  }
}
func.func @main(%x: tensor<256x65536xi64>) -> tensor<256x65536xi64> {
  %y = host.alloc {strides = [65536, 1]} : tensor<256x65536xi64>
  host.launch do {
    host.call %x, %y {kernel = "many_scans", writes = [1]}
  }
  func.return %y : tensor<256x65536xi64>
}

// -----

// Integers may be added in any order, so each update gets a thread.
// CHECK-LABEL: loop.kernel @integer_scatter
// CHECK-NOT: serial
// CHECK: loop.store {{.*}}adds = true
loop.kernel @integer_scatter(%x: memref<?xi32>, %at: memref<?xi64>, %y: memref<?xi32>) {grid = [[column, 64]]} do {
  loop.nest {loops = [[i, 4096], [column, 64]], serial = i} do {
    %term = loop.load %x[64*i + column] : i32
    %position = loop.load %at[i] : i64
    loop.let %position {var = row, extent = 100}
    %old = loop.load %y[64*row + column] : i32
    %new = arith.addi %old, %term : i32
    loop.store %new, %y[64*row + column]
  }
}
func.func @main(%x: tensor<4096x64xi32>, %w: tensor<4096xi64>) -> tensor<100x64xi32> {
  %y = host.alloc {strides = [64, 1], zeroed = true} : tensor<100x64xi32>
  host.launch do {
    host.call %x, %w, %y {kernel = "integer_scatter", writes = [2]}
  }
  func.return %y : tensor<100x64xi32>
}

// -----

// Near miss: the order of float additions shows in the result.
// CHECK-LABEL: loop.kernel @float_scatter
// CHECK-NEXT: serial = i
// CHECK-NOT: adds
loop.kernel @float_scatter(%x: memref<?xf32>, %at: memref<?xi64>, %y: memref<?xf32>) {grid = [[column, 64]]} do {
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
    host.call %x, %w, %y {kernel = "float_scatter", writes = [2]}
  }
  func.return %y : tensor<100x64xf32>
}
