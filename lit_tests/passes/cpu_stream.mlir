// RUN: fusec-opt %s --split-input-file -p cpu-stream | filecheck %s

// Data that outgrows the caches is prefetched, and its results bypass them.
// CHECK-LABEL: loop.kernel @large
// CHECK: loop.store {{.*}}stream = 1}
// CHECK-NEXT: loop.prefetch %x[i + 8192*task + 2048] {when = [0]}
loop.kernel @large(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 512]], work = 25165824} do {
  loop.nest {loops = [[i, 8192]], vector = i} do {
    %element = loop.load %x[8192*task + i] : f32
    loop.store %element, %y[8192*task + i]
  }
}
func.func @main(%x: tensor<4194304xf32>, %y: tensor<4194304xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "large", writes = [1]}
  }
  func.return
}

// -----

// Near miss: a line that has just been read is in cache, so its store is an ordinary one.
// CHECK-LABEL: loop.kernel @in_place
// CHECK-NOT: stream =
// CHECK: loop.prefetch %y
loop.kernel @in_place(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 512]], work = 25165824} do {
  loop.nest {loops = [[i, 8192]], vector = i} do {
    %element = loop.load %y[8192*task + i] : f32
    %negated = arith.negf %element : f32
    loop.store %negated, %y[8192*task + i]
  }
}
func.func @main(%x: tensor<4194304xf32>, %y: tensor<4194304xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "in_place", writes = [1]}
  }
  func.return
}

// -----

// Near miss: small data.
// CHECK-LABEL: loop.kernel @small
// CHECK-NOT: largeness
// CHECK: func.return
loop.kernel @small(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 128]], work = 6291456} do {
  loop.nest {loops = [[i, 8192]], vector = i} do {
    %element = loop.load %x[8192*task + i] : f32
    loop.store %element, %y[8192*task + i]
  }
}
func.func @main(%x: tensor<1048576xf32>, %y: tensor<1048576xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "small", writes = [1]}
  }
  func.return
}

// -----

// Near miss: the first case, on a processor whose cache holds it.
// CHECK-LABEL: loop.kernel @large_cache
// CHECK-NOT: largeness
// CHECK: func.return
builtin.module attributes {target.description = #target.description<{cache_bytes = [32768, 524288, 268435456]}>} {
  loop.kernel @large_cache(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 512]], work = 25165824} do {
    loop.nest {loops = [[i, 8192]], vector = i} do {
      %element = loop.load %x[8192*task + i] : f32
      loop.store %element, %y[8192*task + i]
    }
  }
  func.func @main(%x: tensor<4194304xf32>, %y: tensor<4194304xf32>) {
    host.launch do {
      host.call %x, %y {kernel = "large_cache", writes = [1]}
    }
    func.return
  }
}

// -----

// Where only the run knows the size, an argument decides.
// CHECK-LABEL: loop.kernel @any_size
// CHECK: loop.store {{.*}}stream = {{.*}}largeness
// CHECK-NEXT: loop.prefetch %x[i + 8192*task + 2048] {when = [min(1, largeness) - 1]}
loop.kernel @any_size(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [N], grid = [[task, N]], work = 49152*N} do {
  loop.nest {loops = [[i, 8192]], vector = i} do {
    %element = loop.load %x[8192*task + i] : f32
    loop.store %element, %y[8192*task + i]
  }
}
func.func @main(%x: tensor<?x8192xf32, #graph.dims<N>>, %y: tensor<?x8192xf32, #graph.dims<N>>) {
  host.launch do {
    host.call %x, %y {kernel = "any_size", sizes = [N], writes = [1]}
  }
  func.return
}
