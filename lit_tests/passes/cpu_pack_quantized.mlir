// RUN: python -c "import numpy as np, sys; from fusec.api.safetensors import write; \
// RUN:   write(sys.argv[1], dict(q=np.ones((128, 32), np.uint8), scale=np.ones((128, 2), np.float32), \
// RUN:     zero=np.full((128, 2), 8, np.uint8), wide=np.ones((128, 64), np.int16)))" %t
// RUN: fusec-opt %s --split-input-file --parameters %t -p 'set-target{processor=zen5},cpu-pack-weights' | filecheck %s

// Weights of 4 bits stay two to a byte. A zero point in the middle of their range is dropped.
// CHECK-LABEL: func.func @weights_only
// CHECK: graph.parameter {{.*}} : tensor<1x2x2x16x64xi8>
// CHECK: graph.contract {{.*}}roles = ["scale"], nibbles = 1
func.func @weights_only(%x: tensor<9x64xf32>) -> tensor<9x128xf32> {
  %packed = graph.parameter {key = "q"} : tensor<128x32xui8>
  %scale = graph.parameter {key = "scale"} : tensor<128x2xf32>
  %zero = graph.parameter {key = "zero"} : tensor<128x2xui8>
  %q = graph.unpack %packed
  %rows = nn.dequantize %q, %scale, %zero {block_size = 32}
  %w = graph.transpose %rows {permutation = [1, 0]}
  %y = graph.matmul %x, %w
  func.return %y : tensor<9x128xf32>
}

// -----

// Where both operands have the same blocks, each block is a sum of integers.
// CHECK-LABEL: func.func @both_in_blocks
// CHECK: graph.contract {{.*}}dot = "i8_ui5", roles = ["scale", "row_scale", "start"], nibbles = 4
func.func @both_in_blocks(%a: tensor<9x64xi8>, %own: tensor<9x2xf32>) -> tensor<9x128xf32> {
  %packed = graph.parameter {key = "q"} : tensor<128x32xui8>
  %scale = graph.parameter {key = "scale"} : tensor<128x2xf32>
  %zero = graph.parameter {key = "zero"} : tensor<128x2xui8>
  %q = graph.unpack %packed
  %rows = nn.dequantize %q, %scale, %zero {block_size = 32}
  %w = graph.transpose %rows {permutation = [1, 0]}
  %x = nn.dequantize %a, %own {block_size = 32}
  %y = graph.matmul %x, %w
  func.return %y : tensor<9x128xf32>
}

// -----

// Near miss: the weights' scale changes within a block of the first operand.
// CHECK-LABEL: func.func @other_blocks
// CHECK: nn.dequantize
// CHECK: graph.contract {{.*}}roles = ["scale"], nibbles = 1
func.func @other_blocks(%a: tensor<9x64xi8>, %own: tensor<9x2xf32>) -> tensor<9x128xf32> {
  %packed = graph.parameter {key = "q"} : tensor<128x32xui8>
  %scale = graph.parameter {key = "scale"} : tensor<128x2xf32>
  %zero = graph.parameter {key = "zero"} : tensor<128x2xui8>
  %q = graph.unpack %packed
  %rows = nn.dequantize %q, %scale, %zero {block_size = 32}
  %w = graph.transpose %rows {permutation = [1, 0]}
  %x = nn.dequantize %a, %own {block_size = 40}
  %y = graph.matmul %x, %w
  func.return %y : tensor<9x128xf32>
}

// -----

// Near miss: weights of 16 bits are dequantised beforehand.
// CHECK-LABEL: func.func @sixteen_bits
// CHECK: graph.parameter {{.*}}x64xf32>
// CHECK-NOT: roles
func.func @sixteen_bits(%x: tensor<9x64xf32>) -> tensor<9x128xf32> {
  %q = graph.parameter {key = "wide"} : tensor<128x64xi16>
  %scale = graph.parameter {key = "scale"} : tensor<128x2xf32>
  %rows = nn.dequantize %q, %scale {block_size = 32}
  %w = graph.transpose %rows {permutation = [1, 0]}
  %y = graph.matmul %x, %w
  func.return %y : tensor<9x128xf32>
}
