// RUN: fusec-opt %s --split-input-file -p cpu-vectorize | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'cpu-vectorize{vector-bits=128}' | filecheck %s --check-prefix=NARROW

// A cheap body takes four registers at a time, and the last vector has a mask.
// CHECK-LABEL: loop.kernel @ragged
// CHECK-NEXT: loop.for {var = i, stop = 992, step = 32}
// CHECK-NEXT: %[[X:.*]] = loop.load %x[i + lane] : vector<32xf32>
// CHECK-NEXT: arith.negf %[[X]] : vector<32xf32>
// CHECK: loop.store %{{.*}}, %y[lane + 992] {when = [7 - lane]}
// NARROW: loop.for {var = i, stop = 992, step = 16}
loop.kernel @ragged(%x: memref<?xf32>, %y: memref<?xf32>) {work = 7000} do {
  loop.nest {loops = [[i, 1000]], vector = i} do {
    %element = loop.load %x[i] : f32
    %negated = arith.negf %element : f32
    loop.store %negated, %y[i]
  }
}

// -----

// Near miss: whole vectors need no mask. What all lanes share is loaded once.
// CHECK-LABEL: loop.kernel @whole
// CHECK: %[[FACTOR:.*]] = loop.load %x[0] : f32
// CHECK-NEXT: vector.broadcast %[[FACTOR]] : f32 to vector<32xf32>
// CHECK-NOT: when =
loop.kernel @whole(%x: memref<?xf32>, %y: memref<?xf32>) {work = 7168} do {
  loop.nest {loops = [[i, 1024]], vector = i} do {
    %element = loop.load %x[i] : f32
    %factor = loop.load %x[0] : f32
    %scaled = arith.mulf %element, %factor : f32
    loop.store %scaled, %y[i]
  }
}

// -----

// A sum goes into a wide accumulator after every four vectors.
// CHECK-LABEL: loop.kernel @long_sum
// CHECK: loop.for {var = i.block, stop = 1024, step = 128}
// CHECK: %[[WIDE:.*]] = arith.extf %{{.*}} : vector<8xf32> to vector<8xf64>
// CHECK-NEXT: arith.addf %{{.*}}, %[[WIDE]]
// CHECK: %[[SUM:.*]] = arith.truncf %{{.*}} : f64 to f32
// CHECK-NEXT: loop.store %[[SUM]], %y[0]
loop.kernel @long_sum(%x: memref<?xf32>, %y: memref<?xf32>) {work = 6144} do {
  loop.nest {loops = [[i, 1024]], vector = i} do {
    %term = loop.load %x[i] : f32
    loop.reduce %term, %y[0] {kind = "add"}
  }
}

// -----

// Near miss: a nest that names no vector loop stays scalar.
// CHECK-LABEL: loop.kernel @scalar
// CHECK-NEXT: loop.for {var = i, stop = 1024}
// CHECK-NEXT: loop.load %x[i] : f32
loop.kernel @scalar(%x: memref<?xf32>, %y: memref<?xf32>) {work = 6144} do {
  loop.nest {loops = [[i, 1024]]} do {
    %element = loop.load %x[i] : f32
    loop.store %element, %y[i]
  }
}

// -----

// Cheap rows get a version for data in cache, and within it one whose conditions hold.
// CHECK-LABEL: loop.kernel @versions
// CHECK-NEXT: loop.if {when = [-_large]}
// CHECK-NEXT: loop.if {when = [W - 2]}
// CHECK: loop.store %{{.*}}, %y[i + lane + 64*r]{{$}}
// CHECK: loop.if {when = [1 - W]}
// CHECK: loop.if {when = [_large - 1]}
// CHECK: stream = _large
loop.kernel @versions(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [W, _large], work = 7000} do {
  loop.nest {loops = [[r, 16], [i, 64]], vector = i} do {
    %whole = loop.load %x[i] {when = [W - 2]} : f32
    %first = loop.load %x[0] : f32
    %is_wide = loop.holds {when = [W - 2]} : i1
    %element = loop.select %is_wide, %whole, %first : f32
    loop.store %element, %y[64*r + i] {stream = _large}
  }
}

// -----

// Near miss: one long row has no version.
// CHECK-LABEL: loop.kernel @flat
// CHECK-NOT: loop.if
// CHECK: stream = _large
loop.kernel @flat(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [_large], work = 7000} do {
  loop.nest {loops = [[i, 1024]], vector = i} do {
    %element = loop.load %x[i] : f32
    loop.store %element, %y[i] {stream = _large}
  }
}

// -----

// Rows that gather at the same positions go inside the vector loop.
// CHECK-LABEL: loop.kernel @shared_positions
// CHECK-NEXT: loop.for {var = i,
// CHECK-NEXT: loop.for {var = r,
// CHECK: loop.let {{.*}}may_be_close = true
loop.kernel @shared_positions(%x: memref<?xf32>, %at: memref<?xi64>, %y: memref<?xf32>) {work = 7000} do {
  loop.nest {loops = [[r, 16], [i, 128]], vector = i} do {
    %position = loop.load %at[i] : i64
    loop.let %position {var = p, extent = 50}
    %element = loop.load %x[50*r + p] : f32
    loop.store %element, %y[128*r + i]
  }
}

// -----

// Near miss: each row has positions of its own.
// CHECK-LABEL: loop.kernel @own_positions
// CHECK-NEXT: loop.for {var = r,
// CHECK-NOT: may_be_close
loop.kernel @own_positions(%x: memref<?xf32>, %at: memref<?xi64>, %y: memref<?xf32>) {work = 7000} do {
  loop.nest {loops = [[r, 16], [i, 128]], vector = i} do {
    %position = loop.load %at[128*r + i] : i64
    loop.let %position {var = p, extent = 50}
    %element = loop.load %x[50*r + p] : f32
    loop.store %element, %y[128*r + i]
  }
}

// -----

// The edge of a loop of unknown length takes one register at a time.
// CHECK-LABEL: loop.kernel @open_edge
// CHECK-NEXT: loop.for {var = i, stop = 32*floordiv(N, 32), step = 32}
// CHECK: loop.for {var = i, start = 32*floordiv(N, 32), stop = N, step = 8}
// CHECK-NEXT: loop.load %x[i + lane] {when = [{{.*}}]} : vector<8xf32>
loop.kernel @open_edge(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [N], work = 7000} do {
  loop.nest {loops = [[i, N]], vector = i} do {
    %element = loop.load %x[i] : f32
    loop.store %element, %y[i]
  }
}

// -----

// Where the run gives the width of the padding, the interior is the data and not the padding.
// CHECK-LABEL: loop.kernel @padded
// CHECK-NEXT: loop.for {var = i, start = {{.*}}Before{{.*}}, stop =
// CHECK-NEXT: loop.load %x[{{.*}}] {when = [0, 0]}
loop.kernel @padded(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [N, Before, M], work = 7000} do {
  loop.nest {loops = [[i, M]], vector = i} do {
    %element = loop.load %x[i - Before] {when = [i - Before, Before + N - 1 - i]} : f32
    loop.store %element, %y[i]
  }
}

// -----

// Near miss: a few elements make no interior, wherever they lie.
// CHECK-LABEL: loop.kernel @mostly_padding
// CHECK-NEXT: loop.for {var = i,
// CHECK-NEXT: loop.load %x[{{.*}}] {when = [-1, 0]}
loop.kernel @mostly_padding(%x: memref<?xf32>, %y: memref<?xf32>) {sizes = [Before, M], work = 7000} do {
  loop.nest {loops = [[i, M]], vector = i} do {
    %element = loop.load %x[i - Before] {when = [i - Before, Before + 2 - i]} : f32
    loop.store %element, %y[i]
  }
}
