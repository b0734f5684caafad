// RUN: fusec-opt %s -p 'set-target{processor=zen5},fold-qdq' | filecheck %s

// CHECK-LABEL: @linear
// CHECK-NOT: nn.dequantize
// CHECK: %[[SUM:.*]] = graph.matmul {{.*}} : tensor<5x2xi32>
// CHECK: %[[REAL:.*]] = graph.cast %[[SUM]] : tensor<5x2xf32>
// CHECK: graph.mul %[[REAL]]
func.func @linear(%q: tensor<5x4xui8>, %w: tensor<2x4xi8>) -> tensor<5x2xf32> {
  %s = graph.fill {value = 0.5} : tensor<f32>
  %z = graph.fill {value = 3} : tensor<ui8>
  %scales = graph.constant {values = [0.25, 2.0]} : tensor<2xf32>
  %x = nn.dequantize %q, %s, %z
  %rows = nn.dequantize %w, %scales {axis = 0}
  %columns = graph.transpose %rows {permutation = [1, 0]}
  %y = graph.matmul %x, %columns
  func.return %y : tensor<5x2xf32>
}

// CHECK-LABEL: @convolution
// CHECK: nn.conv {{.*}} : tensor<1x2x4x4xi32>
// CHECK: graph.fill {value = 0.25}
// CHECK: graph.add
func.func @convolution(%q: tensor<1x3x4x4xi8>, %w: tensor<2x3x1x1xi8>, %bias: tensor<2xf32>) -> tensor<1x2x4x4xf32> {
  %s = graph.fill {value = 0.5} : tensor<f32>
  %x = nn.dequantize %q, %s
  %filters = nn.dequantize %w, %s
  %y = nn.conv %x, %filters, %bias
  func.return %y : tensor<1x2x4x4xf32>
}

// The bias and the quantiser's scale go into one scale and one shift.
// CHECK-LABEL: @requantized
// CHECK: graph.matmul {{.*}} : tensor<2x2xi32>
// CHECK: graph.fill {value = 0.5}
// CHECK: graph.fill {value = 6.0}
// CHECK: %[[ONE:.*]] = graph.fill {value = 1.0}
// CHECK: nn.quantize %{{.*}}, %[[ONE]]
func.func @requantized(%q: tensor<2x2xi8>) -> tensor<2x2xi8> {
  %s = graph.fill {value = 0.5} : tensor<f32>
  %bias = graph.fill {value = 3.0} : tensor<f32>
  %x = nn.dequantize %q, %s
  %product = graph.matmul %x, %x
  %biased = graph.add %product, %bias
  %y = nn.quantize %biased, %s : tensor<2x2xi8>
  func.return %y : tensor<2x2xi8>
}

// CHECK-LABEL: @also_read_as_floats
// CHECK: nn.quantize %{{.*}}, %s
func.func @also_read_as_floats(%q: tensor<2x2xi8>) -> (tensor<2x2xi8>, tensor<2x2xf32>) {
  %s = graph.fill {value = 0.5} : tensor<f32>
  %x = nn.dequantize %q, %s
  %product = graph.matmul %x, %x
  %y = nn.quantize %product, %s : tensor<2x2xi8>
  func.return %y, %product : tensor<2x2xi8>, tensor<2x2xf32>
}

// CHECK-LABEL: @signed_between_layers
// CHECK: graph.fill {value = 123} : tensor<ui8>
// CHECK: nn.quantize {{.*}} : tensor<4xui8>
// CHECK: nn.quantize {{.*}} : tensor<4xi8>
func.func @signed_between_layers(%x: tensor<4xf32>, %s: tensor<f32>) -> (tensor<4xf32>, tensor<4xi8>) {
  %z = graph.fill {value = -5} : tensor<i8>
  %private = nn.quantize %x, %s, %z : tensor<4xi8>
  %y = nn.dequantize %private, %s, %z
  %returned = nn.quantize %y, %s, %z : tensor<4xi8>
  func.return %y, %returned : tensor<4xf32>, tensor<4xi8>
}

// CHECK-LABEL: @moves
// CHECK-NOT: f32
// CHECK: nn.max_pool %q
// CHECK-NOT: f32
// CHECK: func.return
func.func @moves(%q: tensor<1x3x4x4xi8>, %p: tensor<1x12xi8>) -> tensor<1x24xi8> {
  %s = graph.fill {value = 0.1} : tensor<f32>
  %x = nn.dequantize %q, %s
  %pooled = nn.max_pool %x {size = [2, 2], stride = [2, 2]}
  %flat = graph.reshape %pooled : tensor<1x12xf32>
  %other = nn.dequantize %p, %s
  %both = graph.concat %flat, %other {axis = 1}
  %y = nn.quantize %both, %s : tensor<1x24xi8>
  func.return %y : tensor<1x24xi8>
}

// CHECK-LABEL: @before_reshape
// CHECK: nn.quantize %x
// CHECK-NEXT: graph.reshape {{.*}} : tensor<2x3xi8>
func.func @before_reshape(%x: tensor<6xf32>) -> tensor<2x3xi8> {
  %s = graph.fill {value = 0.1} : tensor<3xf32>
  %rows = graph.reshape %x : tensor<2x3xf32>
  %y = nn.quantize %rows, %s : tensor<2x3xi8>
  func.return %y : tensor<2x3xi8>
}

// CHECK-LABEL: @other_scale
// CHECK: nn.dequantize
// CHECK: nn.max_pool {{.*}}xf32>
// CHECK: nn.quantize
func.func @other_scale(%q: tensor<1x3x4x4xi8>) -> tensor<1x3x3x3xi8> {
  %s = graph.fill {value = 0.1} : tensor<f32>
  %t = graph.fill {value = 0.2} : tensor<f32>
  %x = nn.dequantize %q, %s
  %pooled = nn.max_pool %x {size = [2, 2]}
  %y = nn.quantize %pooled, %t : tensor<1x3x3x3xi8>
  func.return %y : tensor<1x3x3x3xi8>
}

// CHECK-LABEL: @may_pool_nan
// CHECK: nn.max_pool {{.*}}xf32>
func.func @may_pool_nan(%q: tensor<1x1x4xi8>, %any: tensor<1x1x4xf32>) -> tensor<1x1x7xi8> {
  %s = graph.fill {value = 0.1} : tensor<f32>
  %x = nn.dequantize %q, %s
  %both = graph.concat %x, %any {axis = 2}
  %pooled = nn.max_pool %both {size = [2]}
  %y = nn.quantize %pooled, %s : tensor<1x1x7xi8>
  func.return %y : tensor<1x1x7xi8>
}

// CHECK-LABEL: @round_trip_overflows
// CHECK: nn.dequantize
// CHECK: nn.quantize
func.func @round_trip_overflows(%q: tensor<4xi8>) -> tensor<4xi8> {
  %s = graph.fill {value = 1.0e37} : tensor<f32>
  %x = nn.dequantize %q, %s
  %y = nn.quantize %x, %s : tensor<4xi8>
  func.return %y : tensor<4xi8>
}
