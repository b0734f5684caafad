// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-cpu -t llvm-ir | filecheck %s

// CHECK: define internal {{.*}}) alignstack(64) noinline
func.func @may_spill(%x: tensor<100xf32>) -> tensor<100xf32> {
  %y = graph.exp %x
  func.return %y : tensor<100xf32>
}

// -----

// Tiles of registers need the register that aligning would take.
// CHECK: define internal {{.*}}) noinline
func.func @tiles(%x: tensor<16x16xf32>) -> tensor<16x16xf32> {
  %y = graph.matmul %x, %x
  func.return %y : tensor<16x16xf32>
}
