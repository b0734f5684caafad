// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen3},cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX2
// RUN: fusec-opt %s --split-input-file -p 'set-target{processor=zen5},cpu-pack' | filecheck %s --check-prefixes=CHECK,AVX512

// The second operand is copied into panels that are as wide as a tile of registers.
// CHECK-LABEL: func.func @many_rows
// AVX2: graph.copy {{.*}} : tensor<1x8x256x16xf32>
// AVX2: graph.contract %a, %{{[0-9]+}} {axes = [2], lanes = 16}
// AVX512: graph.copy {{.*}} : tensor<1x2x256x64xf32>
// AVX512: graph.contract %a, %{{[0-9]+}} {axes = [2], lanes = 64}
func.func @many_rows(%a: tensor<2000x1x256xf32>, %b: tensor<1x128x256xf32>) -> tensor<2000x128xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2000x128xf32>
}

// -----

// These rows pay for a copy only where arithmetic is slow beside memory.
// CHECK-LABEL: func.func @thousand_rows
// AVX2: graph.copy {{.*}} : tensor<1x32x256x16xf32>
// AVX512-NOT: graph.copy
// AVX512: graph.contract %a, %b {axes = [1], lanes = 64}
func.func @thousand_rows(%a: tensor<1000x256x1xf32>, %b: tensor<1x256x512xf32>) -> tensor<1000x512xf32> {
  %y = graph.contract %a, %b {axes = [1]}
  func.return %y : tensor<1000x512xf32>
}

// -----

// Three vectors hold these columns.
// CHECK-LABEL: func.func @odd_columns
// CHECK-NOT: graph.pad
// AVX2: lanes = 16
// AVX512: lanes = 48
func.func @odd_columns(%a: tensor<500x256x1xf32>, %b: tensor<1x256x48xf32>) -> tensor<500x48xf32> {
  %y = graph.contract %a, %b {axes = [1]}
  func.return %y : tensor<500x48xf32>
}

// -----

// A few long dot products take tiles of four columns, and nothing is packed.
// CHECK-LABEL: func.func @long_dots
// CHECK-NOT: graph.copy
// CHECK: graph.contract %a, %b {axes = [2], lanes = 4}
func.func @long_dots(%a: tensor<2x1x1024xf32>, %b: tensor<1x100x1024xf32>) -> tensor<2x100xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2x100xf32>
}

// -----

// Near miss: short ones take whole panels.
// CHECK-LABEL: func.func @short_dots
// AVX2: graph.contract {{.*}}lanes = 16
// AVX512: graph.contract {{.*}}lanes = 64
func.func @short_dots(%a: tensor<2x1x64xf32>, %b: tensor<1x100x64xf32>) -> tensor<2x100xf32> {
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<2x100xf32>
}

// -----

// A small result with many terms is a batch of partial products.
// CHECK-LABEL: func.func @long_sum
// CHECK: %[[PARTS:.*]] = graph.contract {{.*}} : tensor<8x48x48xf32>
// CHECK-NEXT: graph.sum %[[PARTS]] {axes = [0]}
// CHECK-NOT: graph.contract
func.func @long_sum(%a: tensor<4000x48x1xf32>, %b: tensor<4000x1x48xf32>) -> tensor<48x48xf32> {
  %y = graph.contract %a, %b {axes = [0]}
  func.return %y : tensor<48x48xf32>
}

// -----

// Near miss: this result has tiles enough for the threads.
// CHECK-LABEL: func.func @large_result
// CHECK-NOT: graph.sum
// CHECK: func.return
func.func @large_result(%a: tensor<4000x200x1xf32>, %b: tensor<4000x1x256xf32>) -> tensor<200x256xf32> {
  %y = graph.contract %a, %b {axes = [0]}
  func.return %y : tensor<200x256xf32>
}

// -----

// A large transposed matrix changes places with its few columns.
// CHECK-LABEL: func.func @few_columns
// CHECK: graph.contract {{.*}} : tensor<9x2000xf32>
func.func @few_columns(%a: tensor<500x2000x1xf32>, %b: tensor<500x1x9xf32>) -> tensor<2000x9xf32> {
  %y = graph.contract %a, %b {axes = [0]}
  func.return %y : tensor<2000x9xf32>
}

// -----

// Near miss: with few terms, transposing the result would cost too much.
// CHECK-LABEL: func.func @few_terms
// CHECK: graph.contract {{.*}} : tensor<50000x9xf32>
func.func @few_terms(%a: tensor<20x50000x1xf32>, %b: tensor<20x1x9xf32>) -> tensor<50000x9xf32> {
  %y = graph.contract %a, %b {axes = [0]}
  func.return %y : tensor<50000x9xf32>
}

// -----

// A copy that states the layout that a product has anyway is dropped. One that changes it stays.
// CHECK-LABEL: func.func @stated_layout
// CHECK-NEXT: %p = graph.contract
// CHECK-NEXT: %q = graph.contract
// CHECK-NEXT: %other = graph.copy %q
// CHECK-NEXT: func.return %p, %other
!y = tensor<50x64xf32>
func.func @stated_layout(%a: tensor<50x20x1xf32>, %b: tensor<1x20x64xf32>, %c: tensor<1x20x64xf32>) -> (!y, !y) {
  %p = graph.contract %a, %b {axes = [1]}
  %same = graph.copy %p {order = [0, 1]}
  %q = graph.contract %a, %c {axes = [1]}
  %other = graph.copy %q {order = [1, 0]}
  func.return %same, %other : !y, !y
}

// -----

// A second operand that is stored in any case is packed by each task. Another is computed packed.
// CHECK-LABEL: func.func @computed
// CHECK: graph.contract %a, %kept
// CHECK: graph.copy
// CHECK: graph.contract %a, %{{[0-9]+}}
!b = tensor<1x100x256xf32>
!y = tensor<200x256xf32>
func.func @computed(%a: tensor<200x100x1xf32>, %b: !b) -> (!b, !y, !y) {
  %kept = graph.exp %b
  %p = graph.contract %a, %kept {axes = [1]}
  %other = graph.tanh %b
  %q = graph.contract %a, %other {axes = [1]}
  func.return %kept, %p, %q : !b, !y, !y
}

// -----

// A matrix times its own transpose is computed above the diagonal, and mirrored.
// CHECK-LABEL: func.func @symmetric
// CHECK: %[[U:.*]] = graph.contract {{.*}}upper = true
// CHECK: %[[T:.*]] = graph.transpose %[[U]]
// CHECK: graph.select %{{.*}}, %[[T]], %[[U]]
func.func @symmetric(%x: tensor<300x200xf32>) -> tensor<300x300xf32> {
  %a = graph.reshape %x : tensor<300x1x200xf32>
  %b = graph.reshape %x : tensor<1x300x200xf32>
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<300x300xf32>
}

// -----

// CHECK-LABEL: func.func @two_matrices
// CHECK-NOT: upper
// CHECK: func.return
func.func @two_matrices(%x: tensor<300x200xf32>, %w: tensor<300x200xf32>) -> tensor<300x300xf32> {
  %a = graph.reshape %x : tensor<300x1x200xf32>
  %b = graph.reshape %w : tensor<1x300x200xf32>
  %y = graph.contract %a, %b {axes = [2]}
  func.return %y : tensor<300x300xf32>
}
