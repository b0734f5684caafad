// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=avx2},cpu-collapse' | filecheck %s

// A group's mean is expanded, its channels get accumulators, and the two loops become one.
// CHECK-LABEL: loop.kernel @groups
// CHECK: loop.store {{.*}}, %[[MEANS:.*]][c + 6*g]
// CHECK: loops = {{\[\[}}p.block, 25], [c, 48], [p, {{.*}}]], vector = c
// CHECK: loop.load %[[MEANS]][c]
// CHECK: loop.reduce {{.*}}, %[[SUMS:.*]][c] {kind = "add", resume = true}
// CHECK: loop.load %[[SUMS]][c + 6*g] : f64
// CHECK: loop.reduce {{.*}}, %y[g]
loop.kernel @groups(%x: memref<?xf32>, %m: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[g, 8], [p, 100], [c, 6]], vector = c} do {
    %v = loop.load %x[48*p + 6*g + c] : f32
    %mean = loop.load %m[g] : f32
    %d = arith.subf %v, %mean : f32
    loop.reduce %d, %y[g] {kind = "add"}
  }
}
func.func @main(%x: tensor<4800xf32>, %m: tensor<8xf32>, %y: tensor<8xf32>) {
  host.launch do {
    host.call %x, %m, %y {kernel = "groups", writes = [2]}
  }
  func.return
}

// -----

// Near miss: with few pixels, expanding would cost as much as it saves.
// CHECK-LABEL: loop.kernel @few_pixels
// CHECK-NOT: loop.local
loop.kernel @few_pixels(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[g, 8], [p, 3], [c, 6]], vector = c} do {
    %v = loop.load %x[48*p + 6*g + c] : f32
    loop.reduce %v, %y[g] {kind = "add"}
  }
}
func.func @main(%x: tensor<144xf32>, %y: tensor<8xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "few_pixels", writes = [1]}
  }
  func.return
}

// -----

// Rows that fill vectors are collapsed too, where the data outgrows the caches.
// CHECK-LABEL: loop.kernel @band
// CHECK: loops = {{\[\[}}p.block, 16], [c, 784], [p, {{.*}}]], vector = c
loop.kernel @band(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 256]], work = 1} do {
  loop.nest {loops = [[g, 4], [p, 64], [c, 196]], vector = c} do {
    %v = loop.load %x[200704*p + 784*task + 196*g + c] : f32
    loop.reduce %v, %y[4*task + g] {kind = "add"}
  }
}
func.func @main(%x: tensor<64x200704xf32>, %y: tensor<1024xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "band", writes = [1]}
  }
  func.return
}

// -----

// Near miss: the same in cache.
// CHECK-LABEL: loop.kernel @cached
// CHECK-NOT: loop.local
loop.kernel @cached(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 256]], work = 1} do {
  loop.nest {loops = [[g, 4], [p, 16], [c, 196]], vector = c} do {
    %v = loop.load %x[200704*p + 784*task + 196*g + c] : f32
    loop.reduce %v, %y[4*task + g] {kind = "add"}
  }
}
func.func @main(%x: tensor<16x200704xf32>, %y: tensor<1024xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "cached", writes = [1]}
  }
  func.return
}

// -----

// A batch of unknown size gets both forms.
// CHECK-LABEL: loop.kernel @any_batch
// CHECK: loop.if {when = [n - 41]}
// CHECK: [c, 784]
// CHECK: loop.if {when = [40 - n]}
// CHECK-NEXT: loops = {{\[\[}}g, 4], [p, n], [c, 196]]
loop.kernel @any_batch(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [n], grid = [[task, 256]], work = 1} do {
  loop.nest {loops = [[g, 4], [p, n], [c, 196]], vector = c} do {
    %v = loop.load %x[200704*p + 784*task + 196*g + c] : f32
    loop.reduce %v, %y[4*task + g] {kind = "add"}
  }
}
func.func @main(%x: tensor<?x200704xf32, #graph.dims<N>>, %y: tensor<1024xf32>) {
  host.launch do {
    host.call %x, %y {kernel = "any_batch", sizes = [N], writes = [1]}
  }
  func.return
}

// -----

// Four distant rows of three tensors would evict each other, so rows are taken one at a time.
// CHECK-LABEL: loop.kernel @many_streams
// CHECK: loops = {{\[\[}}p.block, 64], [c, 784], [p, {{.*}}]], vector = c
!t = tensor<64x200704xf32>
loop.kernel @many_streams(%x: memref<?xf32>, %w: memref<?xf32>, %z: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 256]], work = 1} do {
  loop.nest {loops = [[g, 4], [p, 64], [c, 196]], vector = c} do {
    %a = loop.load %x[200704*p + 784*task + 196*g + c] : f32
    %b = loop.load %w[200704*p + 784*task + 196*g + c] : f32
    %v = arith.mulf %a, %b : f32
    loop.store %v, %z[200704*p + 784*task + 196*g + c]
    loop.reduce %v, %y[4*task + g] {kind = "add"}
  }
}
func.func @main(%x: !t, %w: !t, %z: !t, %y: tensor<1024xf32>) {
  host.launch do {
    host.call %x, %w, %z, %y {kernel = "many_streams", writes = [2, 3]}
  }
  func.return
}
