// RUN: fusec-opt %s --split-input-file -p numba-loops | filecheck %s
// RUN: fusec-opt %s --split-input-file -p numba-loops -t numba | filecheck %s --check-prefix=PYTHON

// Rows stay the grid, and each has an accumulator of one element, in f64.
// CHECK-LABEL: loop.kernel @rows
// CHECK-SAME:    grid = {{.+}}r, 8
// CHECK-NEXT:    %[[TOTAL:.*]] = loop.local {size = 1} : memref<?xf64>
// CHECK:         loop.store %{{.*}}, %[[TOTAL]][0]
// CHECK-NEXT:    loop.for {var = c, stop = 100}
// CHECK-NOT:     {{loop.nest|loop.reduce}}
// PYTHON-LABEL: # 'rows'
// PYTHON-NEXT:  def kernel(in0, out0, start, stop):
// PYTHON:         for i in range(start, stop):
// PYTHON-NEXT:      local0 = float64(0.0)
// PYTHON-NEXT:      for j in range(100):
// PYTHON-NEXT:        local0 = local0 + float64(in0[j + 100 * i])
// PYTHON-NEXT:      out0[i] = float32(local0)
loop.kernel @rows(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[r, 8]]} do {
  loop.nest {loops = [[r, 8], [c, 100]]} do {
    %term = loop.load %x[100*r + c] : f32
    loop.reduce %term, %y[r] {kind = "add"}
  }
}

// -----

// A near miss: threads cannot share a reduction axis. The loops keep the order of memory.
// CHECK-LABEL: loop.kernel @columns
// CHECK-NOT:     grid
// CHECK-NEXT:    loop.local {size = 100} : memref<?xi32>
// PYTHON-LABEL: # 'columns'
// PYTHON-NEXT:  def kernel(in0, out0):
// PYTHON:         for i in range(8):
// PYTHON-NEXT:      for j in range(100):
// PYTHON-NEXT:        local0[j] = int32(local0[j] + in0[j + 100 * i])
// PYTHON-NEXT:    for i in range(100):
// PYTHON-NEXT:      out0[i] = local0[i]
loop.kernel @columns(%x: memref<?xi32>, %y: memref<?xi32>) {grid = [[r, 8], [c, 100]]} do {
  loop.nest {loops = [[r, 8], [c, 100]]} do {
    %term = loop.load %x[100*r + c] : i32
    loop.reduce %term, %y[c] {kind = "add"}
  }
}

// -----

// The nests share only the first loop of the grid, so the local gets an element for each column.
// CHECK-LABEL: loop.kernel @apart
// CHECK-SAME:    grid = {{.+}}r, 8
// CHECK:         loop.local {size = 16} : memref<?xf32>
// CHECK:         loop.for {var = k, stop = 5}
// CHECK-NEXT:      loop.for {var = c, stop = 16}
// PYTHON-LABEL: # 'apart'
// PYTHON:         out0[j + 16 * i] = -local0[j]
loop.kernel @apart(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[r, 8], [c, 16]]} do {
  %largest = loop.local {size = 1} : memref<?xf32>
  loop.nest {loops = [[r, 8], [k, 5], [c, 16]]} do {
    %term = loop.load %x[80*r + 16*k + c] : f32
    loop.reduce %term, %largest[0] {kind = "max"}
  }
  loop.nest {loops = [[r, 8], [c, 16]]} do {
    %value = loop.load %largest[0] : f32
    %negated = arith.negf %value : f32
    loop.store %negated, %y[16*r + c]
  }
}

// -----

// A load is not moved past a store that could change it.
// CHECK-LABEL: loop.kernel @swap
// PYTHON-LABEL: # 'swap'
// PYTHON:         v0 = out0[i]
// PYTHON-NEXT:    out0[i] = out1[i]
// PYTHON-NEXT:    out1[i] = v0
loop.kernel @swap(%x: memref<?xf32>, %y: memref<?xf32>) {grid = [[e, 8]]} do {
  loop.nest {loops = [[e, 8]]} do {
    %a = loop.load %x[e] : f32
    %b = loop.load %y[e] : f32
    loop.store %b, %x[e]
    loop.store %a, %y[e]
  }
}
