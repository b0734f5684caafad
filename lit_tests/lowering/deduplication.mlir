// RUN: fusec-opt %s --split-input-file -p lower-to-loops | filecheck %s
// RUN: fusec-opt %s --split-input-file -p lower-to-loops,cpu-tile | filecheck %s --check-prefix=TILED
// RUN: fusec-opt %s --split-input-file -p lower-to-loops,cpu-tile,share-kernels | filecheck %s --check-prefix=SHARED

// Equal regions call one kernel, each with its own tensors.
// CHECK:       loop.kernel @[[K:\w+]](
// CHECK-NOT:   loop.kernel
// CHECK-LABEL: func.func @equal(
// CHECK:       %[[A:\w+]] = host.alloc
// CHECK:       host.call %x, %[[A]] {kernel = "[[K]]"
// CHECK:       %[[B:\w+]] = host.alloc
// CHECK:       host.call %[[A]], %[[B]] {kernel = "[[K]]"
// CHECK:       func.return %[[B]]
func.func @equal(%x: tensor<64xf32>) -> tensor<64xf32> {
  %a = graph.exp %x : tensor<64xf32>
  %b = graph.exp %a : tensor<64xf32>
  func.return %b : tensor<64xf32>
}

// -----

// Near misses: an operand that is used twice, another op, and another property.
// CHECK-LABEL: func.func @unequal(
// CHECK:       kernel = "kernel0"
// CHECK:       kernel = "kernel1"
// CHECK:       kernel = "kernel2"
// CHECK:       kernel = "kernel3"
// CHECK:       kernel = "kernel4"
func.func @unequal(%x: tensor<8x8xf32>, %y: tensor<8x8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %a = graph.mul %x, %y : tensor<8x8xf32>
  %b = graph.mul %a, %a : tensor<8x8xf32>
  %c = graph.add %b, %y : tensor<8x8xf32>
  %d = graph.sum %c {axes = [0]} : tensor<8xf32>
  %e = graph.sum %c {axes = [1]} : tensor<8xf32>
  func.return %d, %e : tensor<8xf32>, tensor<8xf32>
}

// -----

// A shared reduction is tiled once, and each of its calls has partial results of its own.
// TILED-LABEL: func.func @unequal(
// TILED:       loop.kernel @kernel0(
// TILED:       loop.kernel @kernel0_combine0(
// TILED-NOT:   loop.kernel
// TILED-LABEL: func.func @partials(
// TILED:       host.call %x, %a, %[[P:\w+]] {kernel = "kernel0"
// TILED:       host.call %[[P]], %a {kernel = "kernel0_combine0"
// TILED:       host.call %y, %b, %[[Q:\w+]] {kernel = "kernel0"
// TILED:       host.call %[[Q]], %b {kernel = "kernel0_combine0"
func.func @partials(%x: tensor<1000000xf32>, %y: tensor<1000000xf32>) -> (tensor<f32>, tensor<f32>) {
  %a = graph.sum %x {axes = [0]} : tensor<f32>
  %b = graph.sum %y {axes = [0]} : tensor<f32>
  func.return %a, %b : tensor<f32>, tensor<f32>
}

// -----

// Kernels that differ only in the names of their sizes are merged once those are arguments.
// CHECK-LABEL:  func.func @renamed(
// CHECK:        kernel = "kernel0", sizes = [n]
// CHECK:        kernel = "kernel1", sizes = [m]
// SHARED-LABEL: func.func @renamed(
// SHARED:       host.call %x, %a {kernel = "kernel0"
// SHARED:       host.call %y, %b {kernel = "kernel0"
func.func @renamed(%x: tensor<?xf32, #graph.dims<n>>, %y: tensor<?xf32, #graph.dims<m>>) -> (tensor<?xf32, #graph.dims<n>>, tensor<?xf32, #graph.dims<m>>) {
  %a = graph.exp %x : tensor<?xf32, #graph.dims<n>>
  %b = graph.exp %y : tensor<?xf32, #graph.dims<m>>
  func.return %a, %b : tensor<?xf32, #graph.dims<n>>, tensor<?xf32, #graph.dims<m>>
}
