// RUN: fusec-opt %s --pass-pipeline=raise-composites | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=simplify,raise-composites | filecheck %s

// CHECK-LABEL: @softmax(
// CHECK-NEXT:  %y = nn.softmax %x {axis = 0}
func.func @softmax(%x: tensor<5x7xf32>) -> tensor<5x7xf32> {
  %top = graph.max %x {axes = [0], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [0]}
  %kept = graph.reshape %total : tensor<1x7xf32>
  %y = graph.div %e, %kept
  func.return %y : tensor<5x7xf32>
}

// CHECK-LABEL: @log_softmax(
// CHECK-NEXT:  %y = nn.log_softmax %x {axis = 1, precise = true}
func.func @log_softmax(%x: tensor<5x7xf32>) -> tensor<5x7xf32> {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [1], keepdims = true}
  %log = graph.log %total
  %offset = graph.add %log, %top
  %y = graph.sub %x, %offset
  func.return %y : tensor<5x7xf32>
}

// The deviation is computed twice. The cast that follows stays.
// CHECK-LABEL: @layer_norm(
// CHECK-NEXT:  %y = nn.layer_norm %x, %gamma, %beta {axis = 1, epsilon = 0.125}
// CHECK-NEXT:  graph.cast %y
func.func @layer_norm(%x: tensor<5x7xf16>, %gamma: tensor<7xf16>, %beta: tensor<7xf16>) -> tensor<5x7xf32> {
  %mean = graph.mean %x {axes = [-1], keepdims = true}
  %d = graph.sub %x, %mean
  %two = graph.fill {value = 2.0} : tensor<f16>
  %square = graph.pow %d, %two
  %var = graph.mean %square {axes = [1], keepdims = true}
  %epsilon = graph.fill {value = 0.125} : tensor<f16>
  %padded = graph.add %epsilon, %var
  %std = graph.sqrt %padded
  %again = graph.sub %x, %mean
  %unit = graph.div %again, %std
  %scaled = graph.mul %gamma, %unit
  %y = graph.add %scaled, %beta
  %wide = graph.cast %y : tensor<5x7xf32>
  func.return %wide : tensor<5x7xf32>
}

// The scale is folded into the inverse deviation, and the row is not the last axis.
// CHECK-LABEL: @layer_norm_of_channels(
// CHECK:       graph.transpose %x {permutation = [0, 2, 1]}
// CHECK:       nn.layer_norm {{.*}} {axis = 2, epsilon = 0.0}
// CHECK-NEXT:  %y = graph.transpose
func.func @layer_norm_of_channels(%x: tensor<2x5x7xf32>, %gamma: tensor<5x1xf32>, %beta: tensor<5x1xf32>) -> tensor<2x5x7xf32> {
  %mean = graph.mean %x {axes = [1], keepdims = true}
  %d = graph.sub %mean, %x
  %square = graph.mul %d, %d
  %var = graph.mean %square {axes = [1], keepdims = true}
  %std = graph.sqrt %var
  %factor = graph.div %gamma, %std
  %moved = graph.mul %mean, %factor
  %shift = graph.sub %beta, %moved
  %scaled = graph.mul %x, %factor
  %y = graph.add %scaled, %shift
  func.return %y : tensor<2x5x7xf32>
}

// A sum over a symbolic count is a mean.
// CHECK-LABEL: @rms_norm(
// CHECK:       %y = nn.rms_norm %x {axis = 1, epsilon = 0.0}
func.func @rms_norm(%x: tensor<5x?xf32, #graph.dims<n>>) -> tensor<5x?xf32, #graph.dims<n>> {
  %square = graph.mul %x, %x
  %total = graph.sum %square {axes = [1], keepdims = true}
  %count = graph.fill {value = n} : tensor<f32>
  %mean = graph.div %total, %count
  %power = graph.fill {value = -0.5} : tensor<f32>
  %factor = graph.pow %mean, %power
  %y = graph.mul %factor, %x
  func.return %y : tensor<5x?xf32, #graph.dims<n>>
}

// The deviation is returned too, so the norm starts from it.
// CHECK-LABEL: @shared_deviation(
// CHECK:       %y = nn.rms_norm %d
func.func @shared_deviation(%x: tensor<5x7xf32>) -> (tensor<5x7xf32>, tensor<5x7xf32>) {
  %mean = graph.mean %x {axes = [1], keepdims = true}
  %d = graph.sub %x, %mean
  %square = graph.mul %d, %d
  %var = graph.mean %square {axes = [1], keepdims = true}
  %std = graph.sqrt %var
  %y = graph.div %d, %std
  func.return %y, %d : tensor<5x7xf32>, tensor<5x7xf32>
}

// The constants are outside the loop, and one of them is computed.
// CHECK-LABEL: @gelu_in_a_loop(
// CHECK:       scf.for
// CHECK-NEXT:  %y = nn.gelu %x
// CHECK-NEXT:  scf.yield %y
func.func @gelu_in_a_loop(%first: tensor<7xf32>) -> tensor<7xf32> {
  %one = graph.fill {value = 1.0} : tensor<f32>
  %two = graph.fill {value = 2.0} : tensor<f32>
  %root = graph.sqrt %two
  %start = arith.constant 0 : index
  %step = arith.constant 1 : index
  %stop = arith.constant 9 : index
  %last = scf.for %i = %start to %stop step %step iter_args(%x = %first) -> (tensor<7xf32>) {
    %u = graph.div %x, %root
    %erf = graph.erf %u
    %sum = graph.add %one, %erf
    %half = graph.div %x, %two
    %y = graph.mul %sum, %half
    scf.yield %y : tensor<7xf32>
  }
  func.return %last : tensor<7xf32>
}

// CHECK-LABEL: @tanh_gelu(
// CHECK:       %y = nn.gelu %x {approximate = "tanh"}
func.func @tanh_gelu(%x: tensor<7xf32>) -> tensor<7xf32> {
  %one = graph.fill {value = 1.0} : tensor<f32>
  %half = graph.fill {value = 0.5} : tensor<f32>
  %cubic = graph.fill {value = 0.044715} : tensor<f32>
  %slope = graph.fill {value = 0.7978845608} : tensor<f32>
  %a = graph.mul %x, %cubic
  %b = graph.mul %a, %x
  %c = graph.add %b, %one
  %d = graph.mul %x, %slope
  %u = graph.mul %d, %c
  %tanh = graph.tanh %u
  %e = graph.mul %x, %tanh
  %f = graph.add %e, %x
  %y = graph.mul %f, %half
  func.return %y : tensor<7xf32>
}

// The softmax is spelt out too, in f32.
// CHECK-LABEL: @attention(
// CHECK:       %[[KEYS:.*]] = graph.transpose %k
// CHECK:       %[[SEEN:.*]] = graph.not %hidden
// CHECK:       nn.attention %q, %[[KEYS]], %v, %[[SEEN]], %bias {
// CHECK-DAG:   scale = 0.25
// CHECK-DAG:   masked_score = -10000.0
// CHECK-DAG:   zeroed_rows = "undefined"
func.func @attention(%q: tensor<2x5x8xf16>, %k: tensor<2x8x7xf16>, %v: tensor<2x7x3xf16>, %hidden: tensor<5x7xi1>, %bias: tensor<7xf16>) -> tensor<2x5x3xf16> {
  %four = graph.fill {value = 4.0} : tensor<f16>
  %low = graph.fill {value = -10000.0} : tensor<f16>
  %zero = graph.fill {value = 0.0} : tensor<f16>
  %product = graph.matmul %q, %k
  %scaled = graph.div %product, %four
  %masked = graph.select %hidden, %low, %scaled
  %biased = graph.add %bias, %masked
  %x = graph.cast %biased : tensor<2x5x7xf32>
  %top = graph.max %x {axes = [2], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [2], keepdims = true}
  %wide = graph.div %e, %total
  %shares = graph.cast %wide : tensor<2x5x7xf16>
  %undefined = graph.is_nan %shares
  %safe = graph.select %undefined, %zero, %shares
  %y = graph.matmul %safe, %v
  func.return %y : tensor<2x5x3xf16>
}

// A weight for each group becomes one for each channel.
// CHECK-LABEL: @group_norm(
// CHECK:       %y = nn.group_norm %x, %{{.*}} {{.*}}groups = 2
// CHECK-NEXT:  func.return %y
func.func @group_norm(%x: tensor<3x6x5x7xf32>, %gamma: tensor<2xf32>) -> tensor<3x6x5x7xf32> {
  %grouped = graph.reshape %x : tensor<3x2x105xf32>
  %unit = nn.group_norm %grouped, %gamma {groups = 2}
  %y = graph.reshape %unit : tensor<3x6x5x7xf32>
  func.return %y : tensor<3x6x5x7xf32>
}
