// RUN: fusec-opt %s --split-input-file -p 'fuse{target=cpu processor=zen5}' | filecheck %s

// The three copies of the first stencil make seven distinct loads, not fifteen.
// CHECK-LABEL: func.func @neighbours
// CHECK: fusion.region
// CHECK-NOT: fusion.region
// CHECK: func.return
func.func @neighbours(%x: tensor<4000000xf32>) -> tensor<3999994xf32> {
  %x0 = graph.slice %x {start = [0], step = [1], size = [3999996]}
  %x1 = graph.slice %x {start = [1], step = [1], size = [3999996]}
  %x2 = graph.slice %x {start = [2], step = [1], size = [3999996]}
  %x3 = graph.slice %x {start = [3], step = [1], size = [3999996]}
  %x4 = graph.slice %x {start = [4], step = [1], size = [3999996]}
  %p0 = graph.mul %x0, %x1
  %p1 = graph.add %p0, %x2
  %p2 = graph.mul %p1, %x3
  %p3 = graph.add %p2, %x4
  %p4 = graph.mul %p3, %x0
  %p5 = graph.add %p4, %x1
  %p6 = graph.mul %p5, %x2
  %p7 = graph.add %p6, %x3
  %p8 = graph.mul %p7, %x4
  %s = graph.add %p8, %x0
  %s0 = graph.slice %s {start = [0], step = [1], size = [3999994]}
  %s1 = graph.slice %s {start = [1], step = [1], size = [3999994]}
  %s2 = graph.slice %s {start = [2], step = [1], size = [3999994]}
  %t = graph.add %s0, %s1
  %y = graph.add %t, %s2
  func.return %y : tensor<3999994xf32>
}

// -----

// Copies that lie apart share no load.
// CHECK-LABEL: func.func @apart
// CHECK-COUNT-2: fusion.region
func.func @apart(%x: tensor<4000000xf32>) -> tensor<3999796xf32> {
  %x0 = graph.slice %x {start = [0], step = [1], size = [3999996]}
  %x1 = graph.slice %x {start = [1], step = [1], size = [3999996]}
  %x2 = graph.slice %x {start = [2], step = [1], size = [3999996]}
  %x3 = graph.slice %x {start = [3], step = [1], size = [3999996]}
  %x4 = graph.slice %x {start = [4], step = [1], size = [3999996]}
  %p0 = graph.mul %x0, %x1
  %p1 = graph.add %p0, %x2
  %p2 = graph.mul %p1, %x3
  %p3 = graph.add %p2, %x4
  %p4 = graph.mul %p3, %x0
  %p5 = graph.add %p4, %x1
  %p6 = graph.mul %p5, %x2
  %p7 = graph.add %p6, %x3
  %p8 = graph.mul %p7, %x4
  %s = graph.add %p8, %x0
  %s0 = graph.slice %s {start = [0], step = [1], size = [3999796]}
  %s1 = graph.slice %s {start = [100], step = [1], size = [3999796]}
  %s2 = graph.slice %s {start = [200], step = [1], size = [3999796]}
  %t = graph.add %s0, %s1
  %y = graph.add %t, %s2
  func.return %y : tensor<3999796xf32>
}
