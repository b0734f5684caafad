// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-cuda | filecheck %s
// RUN: fusec-opt %s --split-input-file -p 'fuse,lower-to-cuda{alignment=4}' | filecheck %s --check-prefix=UNALIGNED
// UNALIGNED-NOT: vector<4xf32>

// An unknown size needs 64-bit indices, and a grid-stride loop over vectors and one over the tail.
// CHECK:      loop.kernel {{.*}}threads = 256} do
// CHECK:        loop.for {{.*}}start = 512*block
// CHECK-COUNT-2:  loop.load {{.*}} : vector<4xf32>
// CHECK:          simt.pack
// CHECK:        loop.for
// CHECK:          loop.load {{.*}} : f32
// CHECK-LABEL: func.func @flat
!t = tensor<?xf32, #graph.dims<N>>
func.func @flat(%x: !t) -> !t {
  %y = graph.neg %x
  func.return %y : !t
}

// -----

// A warp has a row in registers: one load of it, shuffles, and neither a local nor a barrier.
// CHECK:         loop.kernel {{.*}}index_bits = 32
// CHECK-NOT:       loop.local
// CHECK-COUNT-4:   loop.load {{.*}} : vector<4xf32>
// CHECK-NOT:       {{loop.load|simt.barrier}}
// CHECK:           simt.shuffle %{{.*}}[thread + 16]
// CHECK-NOT:       {{loop.load|simt.barrier}}
// CHECK-LABEL: func.func @warp_rows
!t = tensor<1000x512xf32>
func.func @warp_rows(%x: !t) -> !t {
  %y = nn.softmax %x
  func.return %y : !t
}

// -----

// A longer row takes a block, whose warps meet in shared memory.
// CHECK:       loop.local {size = 8}
// CHECK:       simt.shuffle
// CHECK:       simt.barrier
// CHECK-LABEL: func.func @block_rows
// CHECK-NEXT:    host.alloc
// CHECK-NEXT:    host.launch
!t = tensor<1000x4096xf32>
func.func @block_rows(%x: !t) -> !t {
  %y = nn.softmax %x
  func.return %y : !t
}

// -----

// Two long rows would leave the GPU idle, so each reduction is shared among many blocks.
// CHECK-LABEL:   func.func @few_rows
// CHECK-COUNT-5:   host.launch
!t = tensor<2x1000000xf32>
func.func @few_rows(%x: !t) -> !t {
  %y = nn.softmax %x
  func.return %y : !t
}

// -----

// Column sums leave f32 partials. The kernel that combines them also divides.
// CHECK-NOT:   f64
// CHECK:       loop.kernel @kernel0_1
// CHECK:         arith.divf
// CHECK-LABEL: func.func @columns
// CHECK-COUNT-2: host.launch
// CHECK-NOT:     host.launch
func.func @columns(%x: tensor<100000x64xf32>) -> tensor<64xf32> {
  %y = graph.mean %x {axes = [0]}
  func.return %y : tensor<64xf32>
}

// -----

// Two tiles, whose rows are padded by one element, pass through shared memory.
// CHECK:       loop.local {size = 2112}
// CHECK:       loop.load {{.*}} : vector<4xf32>
// CHECK:       simt.barrier
// CHECK:       simt.pack
// CHECK-LABEL: func.func @transposed
!t = tensor<512x512xf32>
func.func @transposed(%a: !t, %b: !t) -> !t {
  %t = graph.transpose %a {permutation = [1, 0]}
  %y = graph.add %t, %b
  func.return %y : !t
}

// -----

// Equal kernels in a launch are one tabled kernel. A scalar may come by value.
// CHECK:       loop.kernel {{.*}}tabled = true
// CHECK:         simt.immediate
// CHECK-NOT:   loop.kernel
// CHECK-LABEL: func.func @table
func.func @table(%a: tensor<1000xf16>, %b: tensor<7x9xf16>, %scale: tensor<f16>)
    -> (tensor<1000xf16>, tensor<7x9xf16>) attributes {graph.immediates = #graph.literal<[2]>} {
  %x = graph.mul %a, %scale
  %y = graph.mul %b, %scale
  func.return %x, %y : tensor<1000xf16>, tensor<7x9xf16>
}
