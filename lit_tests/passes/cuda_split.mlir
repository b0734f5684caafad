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
