// RUN: fusec-opt %s --split-input-file -p merge-equal-buffers | filecheck %s

// The temporary is the result over again, so the next kernel reads the result.
// CHECK-LABEL: loop.kernel @twice
// CHECK: loop.store
// CHECK-NOT: loop.store
// CHECK: loop.kernel @next
// CHECK: %[[SAVED:.*]] = host.alloc {strides = [4, 1]}
// CHECK-NOT: host.alloc
// CHECK: host.call %x, %[[SAVED]] {kernel = "twice", writes = [1]}
// CHECK: host.call %[[SAVED]], %x {kernel = "next"
loop.kernel @twice(%x: memref<?xf32>, %a: memref<?xf32>, %b: memref<?xf32>) {grid = [[i, 12]]} do {
  loop.nest {loops = [[i, 12]]} do {
    %v = loop.load %x[i] : f32
    %n = arith.negf %v : f32
    loop.store %n, %a[i]
    loop.store %n, %b[i]
  }
}
loop.kernel @next(%a: memref<?xf32>, %x: memref<?xf32>) do {
  loop.nest {loops = [[i, 12]]} do {
    %v = loop.load %a[11 - i] : f32
    loop.store %v, %x[i]
  }
}
func.func @main(%x: tensor<12xf32>) -> tensor<3x4xf32> {
  %temporary = host.alloc {strides = [1]} : tensor<12xf32>
  %saved = host.alloc {strides = [4, 1]} : tensor<3x4xf32>
  host.launch do {
    host.call %x, %temporary, %saved {kernel = "twice", writes = [1, 2]}
  }
  host.launch do {
    host.call %temporary, %x {kernel = "next", writes = [1]}
  }
  func.return %saved : tensor<3x4xf32>
}

// -----

// Near misses: other addresses, a second result, and a buffer that is updated later.
// CHECK-LABEL: func.func @near_misses
// CHECK: host.call %x, %kept, %reversed, %result, %updated {
loop.kernel @apart(%x: memref<?xf32>, %a: memref<?xf32>, %b: memref<?xf32>, %c: memref<?xf32>, %d: memref<?xf32>) do {
  loop.nest {loops = [[i, 12]]} do {
    %v = loop.load %x[i] : f32
    loop.store %v, %a[i]
    loop.store %v, %b[11 - i]
    loop.store %v, %c[i]
    loop.store %v, %d[i]
  }
}
loop.kernel @update(%d: memref<?xf32>) do {
  loop.nest do {
    %v = loop.load %d[0] : f32
    loop.store %v, %d[1]
  }
}
func.func @near_misses(%x: tensor<12xf32>) -> (tensor<12xf32>, tensor<12xf32>) {
  %kept = host.alloc {strides = [1]} : tensor<12xf32>
  %reversed = host.alloc {strides = [1]} : tensor<12xf32>
  %result = host.alloc {strides = [1]} : tensor<12xf32>
  %updated = host.alloc {strides = [1]} : tensor<12xf32>
  host.launch do {
    host.call %x, %kept, %reversed, %result, %updated {kernel = "apart", writes = [1, 2, 3, 4]}
  }
  host.launch do {
    host.call %updated {kernel = "update", writes = [0]}
  }
  func.return %kept, %result : tensor<12xf32>, tensor<12xf32>
}
