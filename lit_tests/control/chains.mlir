// RUN: fusec-opt %s --split-input-file -p bufferize | filecheck %s

// Six pointwise updates whose windows nearly coincide are one store of the box around them.
// CHECK-LABEL: @overlapping(
// CHECK:       %[[BOX:.*]] = graph.slice %x0 {start = [0], size = [805]}
// CHECK-NEXT:  graph.update_slice %[[BOX]], %v0 {start = [0]}
// CHECK:       graph.assign
// CHECK-NEXT:  %[[NEW:.*]] = graph.fence %x0
// CHECK:       %[[REST:.*]] = graph.slice %[[NEW]] {start = [6], size = [802]}
// CHECK-NEXT:  graph.update_slice %[[REST]], %v6 {start = [0]}
// CHECK:       graph.assign
// CHECK-NOT:   graph.assign
func.func @overlapping(%x0: tensor<900xf32>) {
  %w0 = graph.slice %x0 {start = [0], size = [800]}
  %v0 = graph.neg %w0
  %x1 = graph.update_slice %x0, %v0 {start = [0]}
  %w1 = graph.slice %x1 {start = [1], size = [800]}
  %v1 = graph.neg %w1
  %x2 = graph.update_slice %x1, %v1 {start = [1]}
  %w2 = graph.slice %x2 {start = [2], size = [800]}
  %v2 = graph.neg %w2
  %x3 = graph.update_slice %x2, %v2 {start = [2]}
  %w3 = graph.slice %x3 {start = [3], size = [800]}
  %v3 = graph.neg %w3
  %x4 = graph.update_slice %x3, %v3 {start = [3]}
  %w4 = graph.slice %x4 {start = [4], size = [800]}
  %v4 = graph.neg %w4
  %x5 = graph.update_slice %x4, %v4 {start = [4]}
  %w5 = graph.slice %x5 {start = [5], size = [800]}
  %v5 = graph.neg %w5
  %x6 = graph.update_slice %x5, %v5 {start = [5]}
  %w6 = graph.slice %x6 {start = [6], size = [800]}
  %v6 = graph.neg %w6
  %x7 = graph.update_slice %x6, %v6 {start = [6]}
  %w7 = graph.slice %x7 {start = [7], size = [800]}
  %v7 = graph.neg %w7
  %x8 = graph.update_slice %x7, %v7 {start = [7]}
  %w8 = graph.slice %x8 {start = [8], size = [800]}
  %v8 = graph.neg %w8
  %x9 = graph.update_slice %x8, %v8 {start = [8]}
  graph.assign %x0, %x9
  func.return
}

// -----

// Near miss: windows that lie far apart are stored one by one.
// CHECK-LABEL:   @apart(
// CHECK-NOT:     graph.update_slice
// CHECK-COUNT-9: graph.assign
func.func @apart(%x0: tensor<1100xf32>) {
  %w0 = graph.slice %x0 {start = [0], size = [800]}
  %v0 = graph.neg %w0
  %x1 = graph.update_slice %x0, %v0 {start = [0]}
  %w1 = graph.slice %x1 {start = [300], size = [800]}
  %v1 = graph.neg %w1
  %x2 = graph.update_slice %x1, %v1 {start = [300]}
  %w2 = graph.slice %x2 {start = [0], size = [800]}
  %v2 = graph.neg %w2
  %x3 = graph.update_slice %x2, %v2 {start = [0]}
  %w3 = graph.slice %x3 {start = [300], size = [800]}
  %v3 = graph.neg %w3
  %x4 = graph.update_slice %x3, %v3 {start = [300]}
  %w4 = graph.slice %x4 {start = [0], size = [800]}
  %v4 = graph.neg %w4
  %x5 = graph.update_slice %x4, %v4 {start = [0]}
  %w5 = graph.slice %x5 {start = [300], size = [800]}
  %v5 = graph.neg %w5
  %x6 = graph.update_slice %x5, %v5 {start = [300]}
  %w6 = graph.slice %x6 {start = [0], size = [800]}
  %v6 = graph.neg %w6
  %x7 = graph.update_slice %x6, %v6 {start = [0]}
  %w7 = graph.slice %x7 {start = [300], size = [800]}
  %v7 = graph.neg %w7
  %x8 = graph.update_slice %x7, %v7 {start = [300]}
  %w8 = graph.slice %x8 {start = [0], size = [800]}
  %v8 = graph.neg %w8
  %x9 = graph.update_slice %x8, %v8 {start = [0]}
  graph.assign %x0, %x9
  func.return
}

// -----

// Near miss: an update that reads a shifted window would need a temporary, so it stays fused.
// CHECK-LABEL: @shifted(
// CHECK-NOT:   graph.fence
func.func @shifted(%x0: tensor<900xf32>) {
  %w0 = graph.slice %x0 {start = [1], size = [800]}
  %v0 = graph.neg %w0
  %x1 = graph.update_slice %x0, %v0 {start = [0]}
  %w1 = graph.slice %x1 {start = [2], size = [800]}
  %v1 = graph.neg %w1
  %x2 = graph.update_slice %x1, %v1 {start = [1]}
  %w2 = graph.slice %x2 {start = [3], size = [800]}
  %v2 = graph.neg %w2
  %x3 = graph.update_slice %x2, %v2 {start = [2]}
  %w3 = graph.slice %x3 {start = [4], size = [800]}
  %v3 = graph.neg %w3
  %x4 = graph.update_slice %x3, %v3 {start = [3]}
  %w4 = graph.slice %x4 {start = [5], size = [800]}
  %v4 = graph.neg %w4
  %x5 = graph.update_slice %x4, %v4 {start = [4]}
  %w5 = graph.slice %x5 {start = [6], size = [800]}
  %v5 = graph.neg %w5
  %x6 = graph.update_slice %x5, %v5 {start = [5]}
  %w6 = graph.slice %x6 {start = [7], size = [800]}
  %v6 = graph.neg %w6
  %x7 = graph.update_slice %x6, %v6 {start = [6]}
  %w7 = graph.slice %x7 {start = [8], size = [800]}
  %v7 = graph.neg %w7
  %x8 = graph.update_slice %x7, %v7 {start = [7]}
  %w8 = graph.slice %x8 {start = [9], size = [800]}
  %v8 = graph.neg %w8
  %x9 = graph.update_slice %x8, %v8 {start = [8]}
  graph.assign %x0, %x9
  func.return
}
