// RUN: fusec-opt %s --split-input-file -p plan-fusion | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'plan-fusion{target=cuda}' | filecheck %s --check-prefix=GPU

// The stages of a softmax share the row. The difference is inlined, so it has no plan.
// CHECK-LABEL: func.func @rows
// CHECK-NEXT:    %m = graph.max {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"]}>
// CHECK-NEXT:    %d = graph.sub %x, %m : tensor
// CHECK-NEXT:    %e = graph.exp {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"], local = true, stored = "it is a result"}>
// CHECK-NEXT:    %s = graph.sum {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"]}>
// CHECK-NEXT:    %y = graph.div {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "it is a result"}>
// A GPU has the row in registers, and needs no copy of it.
// GPU-LABEL: func.func @rows{{.*}}fusion.target = #graph.literal<"cuda">
// GPU:         %e = graph.exp {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "it is a result"}>
!t = tensor<64x512xf32>
func.func @rows(%x: !t) -> (!t, !t) {
  %m = graph.max %x {axes = [1], keepdims = true}
  %d = graph.sub %x, %m
  %e = graph.exp %d
  %s = graph.sum %e {axes = [1], keepdims = true}
  %y = graph.div %e, %s
  func.return %e, %y : !t, !t
}

// -----

// A sum of the whole tensor must end first. Ops are sorted by kernel.
// CHECK-LABEL: func.func @two_kernels
// CHECK-NEXT:    %s = graph.sum {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "{{.*}} must be finished first"}>
// CHECK-NEXT:    %n = graph.neg %x : tensor
// CHECK-NEXT:    %y = graph.div {{.*}} #fusion.plan<{kernel = 1,
!t = tensor<1000000xf32>
func.func @two_kernels(%x: !t) -> !t {
  %n = graph.neg %x
  %s = graph.sum %x
  %y = graph.div %n, %s
  func.return %y : !t
}

// -----

// Each piece of a concatenation is a stage. Independent nests share a wave.
// CHECK-LABEL: func.func @pieces
// CHECK-NEXT:    graph.concat {{.*}} #fusion.plan<{kernel = 0, shared = ["i.0"], stored = "it is a result"}, {kernel = 0, nest = 1, shared = ["i.0"]}>
func.func @pieces(%a: tensor<100xf32>, %b: tensor<50xf32>) -> tensor<150xf32> {
  %y = graph.concat %a, %b {axis = 0}
  func.return %y : tensor<150xf32>
}

// -----

// A region that was written by hand keeps its ops, and gets a plan for its inside.
// CHECK-LABEL: func.func @by_hand
// CHECK-NEXT:    fusion.region
// CHECK-NEXT:      graph.sum {{.*}} #fusion.plan<{shared = ["i.0"]}>
// CHECK-NEXT:      graph.div {{.*}} #fusion.plan<{wave = 1, shared = ["i.0"]}>
!t = tensor<1000000xf32>
func.func @by_hand(%x: !t) -> !t {
  %y = fusion.region : !t do {
    %s = graph.sum %x
    %q = graph.div %x, %s
    fusion.yield %q
  }
  func.return %y : !t
}

// -----

// Together, two gathers read more elements than their table has, so it is computed once.
// CHECK-LABEL: func.func @shared_table
// CHECK-NEXT:    graph.mul {{.*}} #fusion.plan
func.func @shared_table(%x: tensor<100xf32>, %w: tensor<100xf32>, %i: tensor<80xi64>, %j: tensor<80xi64>) -> tensor<80xf32> {
  %t = graph.mul %x, %w
  %a = graph.gather %t, %i
  %b = graph.gather %t, %j
  %y = graph.add %a, %b
  func.return %y : tensor<80xf32>
}

// -----

// These read fewer, so each computes the elements that it wants.
// CHECK-LABEL: func.func @sparsely_read_table
// CHECK-NEXT:    graph.mul %x, %w : tensor
func.func @sparsely_read_table(%x: tensor<100xf32>, %w: tensor<100xf32>, %i: tensor<40xi64>, %j: tensor<40xi64>) -> tensor<40xf32> {
  %t = graph.mul %x, %w
  %a = graph.gather %t, %i
  %b = graph.gather %t, %j
  %y = graph.add %a, %b
  func.return %y : tensor<40xf32>
}

// -----

// The groups of one channels-last image would be one task, so their statistics are finished first.
// CHECK-LABEL: func.func @one_image
// CHECK: too few columns to share among threads
func.func @one_image(%x: tensor<1x4096x8x7xf32>) -> tensor<1x4096x8x7xf32> {
  %m = graph.max %x {axes = [1, 3], keepdims = true}
  %y = graph.sub %x, %m
  func.return %y : tensor<1x4096x8x7xf32>
}

// -----

// Near miss: each image is a task.
// CHECK-LABEL: func.func @four_images
// CHECK-NOT: too few columns
func.func @four_images(%x: tensor<4x4096x8x7xf32>) -> tensor<4x4096x8x7xf32> {
  %m = graph.max %x {axes = [1, 3], keepdims = true}
  %y = graph.sub %x, %m
  func.return %y : tensor<4x4096x8x7xf32>
}

// -----

// A narrow piece of a concatenation shares the rows of a wide one, as they fill the same lines.
// CHECK-LABEL: func.func @narrow_piece
// CHECK-NEXT: graph.concat {{.*}}shared = ["i.0"]{{.*}}shared = ["i.0"]
// CHECK-NOT: nest = 1
func.func @narrow_piece(%x: tensor<5000x100xf32>, %z: tensor<5000x5xf32>) -> tensor<5000x105xf32> {
  %y = graph.concat %x, %z {axis = 1}
  func.return %y : tensor<5000x105xf32>
}
