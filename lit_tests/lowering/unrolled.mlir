// RUN: fusec-opt %s -p lower-to-loops | filecheck %s

!part = tensor<100xf32>

// Eight kernels that differ only in an offset and a constant are one. The offset stays aligned.
// CHECK:       loop.kernel @kernel0(%[[X:\w+]]: {{.*}}, %{{\w+}}: {{.*}}, %[[TABLE:\w+]]: memref<?xf32>)
// CHECK:       loop.load %[[X]][o.0 + 16*step.0 - 16]
// CHECK-NEXT:  loop.load %[[TABLE]][0]
// CHECK-NOT:   loop.kernel
// CHECK-LABEL: func.func @steps(
// CHECK:       %[[LAST:\w+]] = graph.constant {values = [9.0]}
// CHECK:       host.call %x, %y7, %[[LAST]] {kernel = "kernel0", sizes = [8]
func.func @steps(%x: tensor<4000xf32>) -> (!part, !part, !part, !part, !part, !part, !part, !part) {
  %y0 = fusion.region : !part do {
    %w = graph.slice %x {start = [0], size = [100], step = [1]}
    %c = graph.fill {value = 2.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y1 = fusion.region : !part do {
    %w = graph.slice %x {start = [16], size = [100], step = [1]}
    %c = graph.fill {value = 3.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y2 = fusion.region : !part do {
    %w = graph.slice %x {start = [32], size = [100], step = [1]}
    %c = graph.fill {value = 4.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y3 = fusion.region : !part do {
    %w = graph.slice %x {start = [48], size = [100], step = [1]}
    %c = graph.fill {value = 5.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y4 = fusion.region : !part do {
    %w = graph.slice %x {start = [64], size = [100], step = [1]}
    %c = graph.fill {value = 6.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y5 = fusion.region : !part do {
    %w = graph.slice %x {start = [80], size = [100], step = [1]}
    %c = graph.fill {value = 7.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y6 = fusion.region : !part do {
    %w = graph.slice %x {start = [96], size = [100], step = [1]}
    %c = graph.fill {value = 8.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y7 = fusion.region : !part do {
    %w = graph.slice %x {start = [112], size = [100], step = [1]}
    %c = graph.fill {value = 9.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  func.return %y0, %y1, %y2, %y3, %y4, %y5, %y6, %y7
    : !part, !part, !part, !part, !part, !part, !part, !part
}

// Near miss: one of eight has another stride, and seven are too few.
// CHECK-COUNT-8: loop.kernel
// CHECK-LABEL:   func.func @strides(
// CHECK-NOT:     graph.constant
func.func @strides(%x: tensor<4000xf32>) -> (!part, !part, !part, !part, !part, !part, !part, !part) {
  %y0 = fusion.region : !part do {
    %w = graph.slice %x {start = [0], size = [100], step = [1]}
    %c = graph.fill {value = 2.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y1 = fusion.region : !part do {
    %w = graph.slice %x {start = [16], size = [100], step = [1]}
    %c = graph.fill {value = 3.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y2 = fusion.region : !part do {
    %w = graph.slice %x {start = [32], size = [100], step = [1]}
    %c = graph.fill {value = 4.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y3 = fusion.region : !part do {
    %w = graph.slice %x {start = [48], size = [100], step = [2]}
    %c = graph.fill {value = 5.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y4 = fusion.region : !part do {
    %w = graph.slice %x {start = [64], size = [100], step = [1]}
    %c = graph.fill {value = 6.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y5 = fusion.region : !part do {
    %w = graph.slice %x {start = [80], size = [100], step = [1]}
    %c = graph.fill {value = 7.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y6 = fusion.region : !part do {
    %w = graph.slice %x {start = [96], size = [100], step = [1]}
    %c = graph.fill {value = 8.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  %y7 = fusion.region : !part do {
    %w = graph.slice %x {start = [112], size = [100], step = [1]}
    %c = graph.fill {value = 9.0} : tensor<f32>
    %p = graph.mul %w, %c
    fusion.yield %p
  }
  func.return %y0, %y1, %y2, %y3, %y4, %y5, %y6, %y7
    : !part, !part, !part, !part, !part, !part, !part, !part
}
