// RUN: fusec-opt %s --pass-pipeline=raise-composites | filecheck %s

// It overflows where the composite does not.
// CHECK-LABEL: @softmax_without_shift(
// CHECK:       graph.exp
func.func @softmax_without_shift(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %e = graph.exp %x
  %total = graph.sum %e {axes = [1], keepdims = true}
  %y = graph.div %e, %total
  func.return %y : tensor<7x7xf32>
}

// The sum is not along the maximum's axis.
// CHECK-LABEL: @softmax_over_two_axes(
// CHECK:       graph.exp
func.func @softmax_over_two_axes(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [0], keepdims = true}
  %y = graph.div %e, %total
  func.return %y : tensor<7x7xf32>
}

// Without its axis, the total broadcasts along the wrong one.
// CHECK-LABEL: @softmax_with_crossed_totals(
// CHECK:       graph.exp
func.func @softmax_with_crossed_totals(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [1]}
  %y = graph.div %e, %total
  func.return %y : tensor<7x7xf32>
}

// The total has another reader.
// CHECK-LABEL: @softmax_with_shared_total(
// CHECK:       graph.exp
func.func @softmax_with_shared_total(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>, tensor<7x1xf32>) {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [1], keepdims = true}
  %y = graph.div %e, %total
  func.return %y, %total : tensor<7x7xf32>, tensor<7x1xf32>
}

// The maximum is never taken off the result.
// CHECK-LABEL: @log_softmax_without_shift(
// CHECK:       graph.log
func.func @log_softmax_without_shift(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [1], keepdims = true}
  %log = graph.log %total
  %y = graph.sub %x, %log
  func.return %y : tensor<7x7xf32>
}

// The sum is of another tensor.
// CHECK-LABEL: @log_softmax_of_another(
// CHECK:       graph.log
func.func @log_softmax_of_another(%x: tensor<7x7xf32>, %z: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %top = graph.max %x {axes = [1], keepdims = true}
  %shifted = graph.sub %x, %top
  %e = graph.exp %shifted
  %total = graph.sum %e {axes = [1], keepdims = true}
  %log = graph.log %total
  %own = graph.sub %z, %top
  %y = graph.sub %own, %log
  func.return %y : tensor<7x7xf32>
}

// Epsilon is added to the root.
// CHECK-LABEL: @layer_norm_with_epsilon_outside(
// CHECK:       graph.sqrt
func.func @layer_norm_with_epsilon_outside(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %mean = graph.mean %x {axes = [1], keepdims = true}
  %d = graph.sub %x, %mean
  %square = graph.mul %d, %d
  %var = graph.mean %square {axes = [1], keepdims = true}
  %std = graph.sqrt %var
  %epsilon = graph.fill {value = 0.001} : tensor<f32>
  %padded = graph.add %std, %epsilon
  %y = graph.div %d, %padded
  func.return %y : tensor<7x7xf32>
}

// A count is exact, although 1023 and 1024 are as close as two f16 can be.
// CHECK-LABEL: @layer_norm_unbiased(
// CHECK:       graph.sqrt
func.func @layer_norm_unbiased(%x: tensor<2x1024xf16>) -> (tensor<2x1024xf16>) {
  %mean = graph.mean %x {axes = [1], keepdims = true}
  %d = graph.sub %x, %mean
  %square = graph.mul %d, %d
  %total = graph.sum %square {axes = [1], keepdims = true}
  %count = graph.fill {value = 1023.0} : tensor<f16>
  %var = graph.div %total, %count
  %std = graph.sqrt %var
  %y = graph.div %d, %std
  func.return %y : tensor<2x1024xf16>
}

// The numerator keeps its mean.
// CHECK-LABEL: @layer_norm_not_centred(
// CHECK:       graph.sqrt
func.func @layer_norm_not_centred(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %mean = graph.mean %x {axes = [1], keepdims = true}
  %d = graph.sub %x, %mean
  %square = graph.mul %d, %d
  %var = graph.mean %square {axes = [1], keepdims = true}
  %std = graph.sqrt %var
  %y = graph.div %x, %std
  func.return %y : tensor<7x7xf32>
}

// This is the L2 norm.
// CHECK-LABEL: @rms_norm_of_a_sum(
// CHECK:       graph.sqrt
func.func @rms_norm_of_a_sum(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %square = graph.mul %x, %x
  %total = graph.sum %square {axes = [1], keepdims = true}
  %norm = graph.sqrt %total
  %y = graph.div %x, %norm
  func.return %y : tensor<7x7xf32>
}

// The squares are rounded to a type that is narrower than the result's.
// CHECK-LABEL: @rms_norm_with_a_narrow_step(
// CHECK:       graph.sqrt
func.func @rms_norm_with_a_narrow_step(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %square = graph.mul %x, %x
  %narrow = graph.cast %square : tensor<7x7xf16>
  %wide = graph.cast %narrow : tensor<7x7xf32>
  %mean = graph.mean %wide {axes = [1], keepdims = true}
  %norm = graph.sqrt %mean
  %y = graph.div %x, %norm
  func.return %y : tensor<7x7xf32>
}

// `x / x` is NaN at 0.
// CHECK-LABEL: @rms_norm_that_cancels(
// CHECK:       graph.sqrt
func.func @rms_norm_that_cancels(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %square = graph.mul %x, %x
  %mean = graph.mean %square {axes = [1], keepdims = true}
  %norm = graph.sqrt %mean
  %unit = graph.div %square, %norm
  %y = graph.div %unit, %x
  func.return %y : tensor<7x7xf32>
}

// One of its ops is unfused.
// CHECK-LABEL: @rms_norm_placed_apart(
// CHECK:       graph.sqrt
func.func @rms_norm_placed_apart(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %square = graph.mul %x, %x attributes {placement = "unfused"}
  %mean = graph.mean %square {axes = [1], keepdims = true}
  %norm = graph.sqrt %mean
  %y = graph.div %x, %norm
  func.return %y : tensor<7x7xf32>
}

// 0.7071 is not the nearest f32.
// CHECK-LABEL: @gelu_with_a_short_constant(
// CHECK:       graph.erf
func.func @gelu_with_a_short_constant(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %c = graph.fill {value = 0.7071} : tensor<f32>
  %one = graph.fill {value = 1.0} : tensor<f32>
  %half = graph.fill {value = 0.5} : tensor<f32>
  %u = graph.mul %x, %c
  %curve = graph.erf %u
  %sum = graph.add %curve, %one
  %share = graph.mul %sum, %half
  %y = graph.mul %share, %x
  func.return %y : tensor<7x7xf32>
}

// The distribution function is returned too.
// CHECK-LABEL: @gelu_with_shared_share(
// CHECK:       graph.erf
func.func @gelu_with_shared_share(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>, tensor<7x7xf32>) {
  %c = graph.fill {value = 0.70710678} : tensor<f32>
  %one = graph.fill {value = 1.0} : tensor<f32>
  %half = graph.fill {value = 0.5} : tensor<f32>
  %u = graph.mul %x, %c
  %curve = graph.erf %u
  %sum = graph.add %curve, %one
  %share = graph.mul %sum, %half
  %y = graph.mul %share, %x
  func.return %y, %share : tensor<7x7xf32>, tensor<7x7xf32>
}

// The tanh approximation lacks a term.
// CHECK-LABEL: @gelu_without_its_cube(
// CHECK:       graph.tanh
func.func @gelu_without_its_cube(%x: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %c = graph.fill {value = 0.7978845608} : tensor<f32>
  %one = graph.fill {value = 1.0} : tensor<f32>
  %half = graph.fill {value = 0.5} : tensor<f32>
  %u = graph.mul %x, %c
  %curve = graph.tanh %u
  %sum = graph.add %curve, %one
  %share = graph.mul %sum, %half
  %y = graph.mul %share, %x
  func.return %y : tensor<7x7xf32>
}

// The weights are returned too.
// CHECK-LABEL: @attention_with_shared_shares(
// CHECK:       nn.softmax %s
func.func @attention_with_shared_shares(%q: tensor<7x7xf32>, %k: tensor<7x7xf32>, %v: tensor<7x7xf32>) -> (tensor<7x7xf32>, tensor<7x7xf32>) {
  %s = graph.matmul %q, %k
  %p = nn.softmax %s
  %y = graph.matmul %p, %v
  func.return %y, %p : tensor<7x7xf32>, tensor<7x7xf32>
}

// The softmax is along the other axis.
// CHECK-LABEL: @attention_over_queries(
// CHECK:       nn.softmax %s
func.func @attention_over_queries(%q: tensor<7x7xf32>, %k: tensor<7x7xf32>, %v: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %s = graph.matmul %q, %k
  %p = nn.softmax %s {axis = 0}
  %y = graph.matmul %p, %v
  func.return %y : tensor<7x7xf32>
}

// The weights are the second factor.
// CHECK-LABEL: @attention_on_the_right(
// CHECK:       nn.softmax %s
func.func @attention_on_the_right(%q: tensor<7x7xf32>, %k: tensor<7x7xf32>, %v: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %s = graph.matmul %q, %k
  %p = nn.softmax %s
  %y = graph.matmul %v, %p
  func.return %y : tensor<7x7xf32>
}

// The mask is scaled too.
// CHECK-LABEL: @attention_scaled_last(
// CHECK:       nn.softmax %t
func.func @attention_scaled_last(%q: tensor<7x7xf32>, %k: tensor<7x7xf32>, %v: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %s = graph.matmul %q, %k
  %c = graph.fill {value = 0.5} : tensor<f32>
  %m = graph.add %s, %v
  %t = graph.mul %m, %c
  %p = nn.softmax %t
  %y = graph.matmul %p, %v
  func.return %y : tensor<7x7xf32>
}

// NaN becomes 1, not 0.
// CHECK-LABEL: @attention_with_another_filler(
// CHECK:       nn.softmax %s
func.func @attention_with_another_filler(%q: tensor<7x7xf32>, %k: tensor<7x7xf32>, %v: tensor<7x7xf32>) -> (tensor<7x7xf32>) {
  %s = graph.matmul %q, %k
  %c = graph.fill {value = 1.0} : tensor<f32>
  %p = nn.softmax %s
  %bad = graph.is_nan %p
  %safe = graph.select %bad, %c, %p
  %y = graph.matmul %safe, %v
  func.return %y : tensor<7x7xf32>
}

// A group ends in the middle of a channel.
// CHECK-LABEL: @groups_that_split_a_channel(
// CHECK:       nn.group_norm %grouped
func.func @groups_that_split_a_channel(%x: tensor<3x5x4xf32>) -> (tensor<3x5x4xf32>) {
  %grouped = graph.reshape %x : tensor<3x2x10xf32>
  %unit = nn.group_norm %grouped {groups = 2}
  %y = graph.reshape %unit : tensor<3x5x4xf32>
  func.return %y : tensor<3x5x4xf32>
}

// CHECK-LABEL: @groups_across_samples(
// CHECK:       nn.group_norm %grouped
func.func @groups_across_samples(%x: tensor<4x6x5xf32>) -> (tensor<4x6x5xf32>) {
  %grouped = graph.reshape %x : tensor<2x3x20xf32>
  %unit = nn.group_norm %grouped {groups = 3}
  %y = graph.reshape %unit : tensor<4x6x5xf32>
  func.return %y : tensor<4x6x5xf32>
}
