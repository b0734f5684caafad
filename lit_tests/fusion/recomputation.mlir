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
