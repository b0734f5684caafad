// A value with two readers is computed twice if that is quicker than keeping it. A Zen 5 does twice
// the arithmetic of a Zen 3 in the time that it moves an element, so it recomputes more.
// RUN: fusec-opt %s --split-input-file -p 'fuse{processor=zen3}' | filecheck %s --check-prefixes=CHECK,ZEN3
// RUN: fusec-opt %s --split-input-file -p 'fuse{processor=zen5}' | filecheck %s --check-prefixes=CHECK,ZEN5

// CHECK-LABEL: @cheap_neighbours
// CHECK:       graph.mul %x, %x :
func.func @cheap_neighbours(%x: tensor<100000xf32>) -> tensor<99999xf32> {
  %y = graph.mul %x, %x
  %a = graph.slice %y {start = [0], size = [99999]}
  %b = graph.slice %y {start = [1], size = [99999]}
  %step = graph.sub %b, %a
  func.return %step : tensor<99999xf32>
}

// -----

// A tensor that stays in cache is quicker to keep than an exponential is to compute.
// CHECK-LABEL: @costly_neighbours_in_cache
// CHECK:       graph.exp %x attributes {plan
func.func @costly_neighbours_in_cache(%x: tensor<100000xf32>) -> tensor<99999xf32> {
  %y = graph.exp %x
  %a = graph.slice %y {start = [0], size = [99999]}
  %b = graph.slice %y {start = [1], size = [99999]}
  %step = graph.sub %b, %a
  func.return %step : tensor<99999xf32>
}

// -----

// CHECK-LABEL: @costly_neighbours_in_memory
// ZEN3:        graph.exp %x attributes {plan
// ZEN5:        graph.exp %x :
func.func @costly_neighbours_in_memory(%x: tensor<10000000xf32>) -> tensor<9999999xf32> {
  %y = graph.exp %x
  %a = graph.slice %y {start = [0], size = [9999999]}
  %b = graph.slice %y {start = [1], size = [9999999]}
  %step = graph.sub %b, %a
  func.return %step : tensor<9999999xf32>
}

// -----

// The second reader runs in a later launch, so a copy there loads its operand again.
// CHECK-LABEL: @later_loop
// ZEN3:        graph.neg %root attributes {plan
// ZEN5:        graph.neg %root :
func.func @later_loop(%x: tensor<1000000xf32>) -> tensor<1000000xf32> {
  %root = graph.sqrt %x
  %y = graph.neg %root
  %most = graph.max %y
  %z = graph.sub %y, %most
  func.return %z : tensor<1000000xf32>
}

// -----

// Each padded element is read 100 times, so its bounds are tested once and it is kept.
// CHECK-LABEL: @padding_of_long_windows
// CHECK:       graph.pad {{.*}} attributes {plan
func.func @padding_of_long_windows(%x: tensor<500xf32>, %taps: tensor<100xf32>) -> tensor<500xf32> {
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %padded = graph.pad %x, %zero {before = [99], after = [0]} : tensor<599xf32>
  %windows = graph.windows %padded {axes = [0], size = [100], step = [1], dilation = [1]} : tensor<500x100xf32>
  %terms = graph.mul %windows, %taps : tensor<500x100xf32>
  %sums = graph.sum %terms {axes = [1]} : tensor<500xf32>
  func.return %sums : tensor<500xf32>
}

// -----

// CHECK-LABEL: @padding_of_short_windows
// CHECK:       graph.pad {{.*}}after = [0]} :
func.func @padding_of_short_windows(%x: tensor<500xf32>, %taps: tensor<10xf32>) -> tensor<500xf32> {
  %zero = graph.fill {value = 0.0} : tensor<f32>
  %padded = graph.pad %x, %zero {before = [9], after = [0]} : tensor<509xf32>
  %windows = graph.windows %padded {axes = [0], size = [10], step = [1], dilation = [1]} : tensor<500x10xf32>
  %terms = graph.mul %windows, %taps : tensor<500x10xf32>
  %sums = graph.sum %terms {axes = [1]} : tensor<500xf32>
  func.return %sums : tensor<500xf32>
}
