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

// -----

// Each part of a concatenation gets a nest, which loads that part alone.
// CHECK-LABEL: loop.kernel @parts
// CHECK: loops = {{\[\[}}r, 9], [c, 40]]
// CHECK-NEXT: loop.load %x[c + 40*r] : f32
// CHECK-NOT: loop.load
// CHECK: loops = {{\[\[}}r, 9], [c, 30]]
// CHECK-NOT: loop.load %x
// CHECK: loop.load %z[c + 30*r] : f32
loop.kernel @parts(%x: memref<?xf32>, %z: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[r, 9], [c, 70]], vector = c} do {
    %v = loop.load %x[40*r + c] {when = [39 - c]} : f32
    %w = loop.load %z[30*r + c - 40] {when = [c - 40]} : f32
    %s = arith.addf %v, %w : f32
    loop.store %s, %y[70*r + c]
  }
}

// -----

// Rows that come from different loads are cut apart too, however few they are.
// CHECK-LABEL: loop.kernel @mirrored_rows
// CHECK: loops = {{\[\[}}r, 2], [c, 70]]
// CHECK-NEXT: loop.load %x[c + 140 - 70*r] : f32
// CHECK-NOT: loop.load
// CHECK: loops = {{\[\[}}r, 7], [c, 70]]
// CHECK: loop.load %x[c + 70*r] : f32
loop.kernel @mirrored_rows(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[r, 9], [c, 70]], vector = c} do {
    %v = loop.load %x[140 - 70*r + c] {when = [1 - r]} : f32
    %w = loop.load %x[70*r + c - 140] {when = [r - 2]} : f32
    %s = arith.addf %v, %w : f32
    loop.store %s, %y[70*r + c]
  }
}

// -----

// Near miss: rows of padding have no load to save.
// CHECK-LABEL: loop.kernel @padded_rows
// CHECK: when = [r - 2]
loop.kernel @padded_rows(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[r, 9], [c, 70]], vector = c} do {
    %v = loop.load %x[70*r + c - 140] {when = [r - 2]} : f32
    loop.store %v, %y[70*r + c]
  }
}

// -----

// Near miss: a narrow border is left to the vectoriser's edges.
// CHECK-LABEL: loop.kernel @border
// CHECK: when = [c - 2]
loop.kernel @border(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[r, 9], [c, 70]], vector = c} do {
    %v = loop.load %x[68*r + c - 2] {when = [c - 2]} : f32
    loop.store %v, %y[70*r + c]
  }
}

// -----

// A short loop that fills the gaps of a strided store is unrolled, and so is a divisor's.
// CHECK-LABEL: loop.kernel @interleaved
// CHECK: loops = {{\[\[}}c, 58], [half, 2]], vector = c, unroll = [half]
// CHECK: loops = {{\[\[}}c, 50], [c.piece0, 2]], vector = c, unroll = [c.piece0]
loop.kernel @interleaved(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[half, 2], [c, 58]], vector = c} do {
    %v = loop.load %x[58*half + c] : f32
    loop.store %v, %y[2*c + half]
  }
  loop.nest {loops = [[c, 100]], vector = c} do {
    %v = loop.load %x[floordiv(c + 1, 2)] : f32
    loop.store %v, %y[c]
  }
}

// -----

// Three taps are too few for a square, so their loop is joined with that of the channels.
// CHECK-LABEL: loop.kernel @taps
// CHECK: transposed = o
// CHECK-NEXT: loop.load %x[c + 16*c.strip + 192*o]
loop.kernel @taps(%x: memref<?xf32>, %y: memref<?xf32>) {work = 1} do {
  loop.nest {loops = [[tap, 3], [c, 64], [o, 48]], vector = o} do {
    %v = loop.load %x[192*o + 3*c + tap] : f32
    loop.store %v, %y[3072*tap + 48*c + o]
  }
}
