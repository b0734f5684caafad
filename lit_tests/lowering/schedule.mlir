// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-loops | filecheck %s --check-prefix=LOOPS
// RUN: fusec-opt %s --split-input-file -p fuse,schedule-for-cpu | filecheck %s --check-prefix=TILED
// RUN: fusec-opt %s --split-input-file -p 'fuse,lower-to-cpu{vector-bits=256}' | filecheck %s --check-prefix=VECTOR

// Contiguous axes become one loop, whose edges are masked.
// LOOPS:      grid = {{\[\[}}[[I:o\.[0-9]]], 35*N]]
// LOOPS:      loop.load %{{.*}}[[[I]]] : f32
// VECTOR:     loop.for
// VECTOR:       arith.negf %{{.*}} : vector<16xf32>
// VECTOR:       loop.store {{.*}}stream =
// VECTOR:     loop.if
// VECTOR:       loop.store {{.*}}when = [{{.*}}lane
!t = tensor<?x5x7xf32, #graph.dims<N>>
func.func @flat(%x: !t) -> !t {
  %y = graph.neg %x
  func.return %y : !t
}
// LOOPS-LABEL:  func.func @flat
// TILED-LABEL:  func.func @flat
// VECTOR-LABEL: func.func @flat

// -----

// The exponentials stay in a buffer of one row, and only the result is allocated.
// LOOPS:      loop.local {size = 3000}
// LOOPS:      loop.reduce {{.*}}kind = "max"
// LOOPS:      math.exp
// LOOPS-NOT:  math.exp
// VECTOR-NOT: math.exp
!t = tensor<?x3000xf32, #graph.dims<N>>
func.func @rows(%x: !t) -> !t {
  %y = nn.softmax %x
  func.return %y : !t
}
// LOOPS-LABEL:  func.func @rows
// LOOPS-NEXT:     host.alloc
// LOOPS-NEXT:     host.launch
// TILED-LABEL:  func.func @rows
// VECTOR-LABEL: func.func @rows

// -----

// A sum across tasks leaves f64 partials, which a second kernel combines.
// TILED:       loop.reduce {{.*}}resume = true
// TILED-LABEL: func.func @columns
// TILED:         host.alloc {{.*}} : tensor<?x64xf64
// TILED:         host.call
// TILED:         host.call {{.*}}_combine
func.func @columns(%x: tensor<?x64xf32, #graph.dims<N>>) -> tensor<64xf32> {
  %y = graph.sum %x {axes = [0]}
  func.return %y : tensor<64xf32>
}
// VECTOR-LABEL: func.func @columns

// -----

// A short last axis is unrolled, the lanes run along the one before it, and the stores merge.
// TILED:  vector = {{.*}}, unroll = [
// VECTOR: loop.store %{{.*}}[{{.*}} + lane]
!t = tensor<?x3xf32, #graph.dims<N>>
func.func @points(%x: !t, %offset: tensor<3xf32>) -> !t {
  %y = graph.add %x, %offset
  func.return %y : !t
}
// TILED-LABEL: func.func @points

// -----

// The loops and the result follow the argument's strides.
// TILED-LABEL: func.func @column_major
// TILED-NEXT:    host.alloc {strides = [1, 300]}
func.func @column_major(%x: tensor<300x200xf32>) -> tensor<300x200xf32>
    attributes {graph.strides = #graph.literal<[[1, 300]]>} {
  %y = graph.abs %x
  func.return %y : tensor<300x200xf32>
}

// -----

// A flag that is set already skips the remaining tiles.
// TILED:      loop.load
// TILED:      loop.if
// TILED:        loop.flag
func.func @flag(%a: tensor<100000xf32>, %b: tensor<777xf32>) -> tensor<1xf32> {
  %flag = fused.float_status_flag %a, %b
  func.return %flag : tensor<1xf32>
}

// -----

// A single total is cheap to leave for each task, so even a few long rows are shared out.
// TILED:      grid = {{\[\[}}i0, 32]]
// TILED:      func.func @few_long_rows
func.func @few_long_rows(%x: tensor<32x20000xf32>) -> tensor<f32> {
  %rows = graph.max %x {axes = [1]}
  %y = graph.sum %rows
  func.return %y : tensor<f32>
}
