// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=avx2},cpu-unit-strides' | filecheck %s

// The pixels of several images are cut into one piece for each image.
// CHECK-LABEL: loop.kernel @pieces
// CHECK: loop.for {var = p.piece0, start = floordiv(66*task, 100), stop = floordiv(66*task + 65, 100) + 1}
// CHECK-NOT: floordiv
// CHECK: loop.store {{.*}}700*p.piece0
loop.kernel @pieces(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[task, 9]], work = 1} do {
  loop.nest {loops = [[p, 66]], vector = p} do {
    %v = loop.load %x[66*task + p] : f32
    loop.store %v, %y[700*floordiv(66*task + p, 100) + 66*task + p]
  }
}

// -----

// Near miss: whole vectors have one quotient already.
// CHECK-LABEL: loop.kernel @aligned
// CHECK-NOT: loop.for
loop.kernel @aligned(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[p, 256]], vector = p} do {
    %v = loop.load %x[floordiv(p, 32)] : f32
    loop.store %v, %y[p]
  }
}

// -----

// A load and a store that are contiguous along c pass through locals, 16 rows at a time.
// CHECK-LABEL: loop.kernel @strips
// CHECK-DAG: %[[OUT:.*]] = loop.local {size = 1600}
// CHECK-DAG: %[[IN:.*]] = loop.local {size = 1792, padded = true}
// CHECK: loop.for {var = c.strip, stop = 3}
// CHECK: loop.nest {loops = {{.*}}, vector = c, transposed = p}
// CHECK: loop.nest {loops = {{.*}}, vector = p} do
// CHECK-NEXT: loop.load %[[IN]][112*c + p]
// CHECK: loop.store {{.*}}, %[[OUT]][100*c + p]
// CHECK: loop.nest {loops = {{.*}}, vector = p, transposed = c}
loop.kernel @strips(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[c, 48], [p, 100]], vector = p} do {
    %v = loop.load %x[48*p + c] : f32
    %n = arith.negf %v : f32
    loop.store %n, %y[50*p + c]
  }
}

// -----

// Near misses: a short stride is a shuffle, and an update in place keeps its order.
// CHECK-LABEL: loop.kernel @unchanged
// CHECK-NOT: transposed
loop.kernel @unchanged(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[c, 48], [p, 100]], vector = p} do {
    %v = loop.load %x[2*p + c] : f32
    %w = loop.load %y[48*p + c] : f32
    %s = arith.addf %v, %w : f32
    loop.store %s, %y[48*p + c]
  }
}
