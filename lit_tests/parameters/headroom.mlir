// RUN: fusec-opt %s --parameters random -p fold-into-matmul | filecheck %s
// RUN: fusec-opt %s --parameters random -p fold-into-matmul,apply-headroom | filecheck %s --check-prefix APPLIED

!x = tensor<4x4xf32>
!h = tensor<4x4xf16>

// CHECK-LABEL:   @scale_above_one
// CHECK:         [[Y:%.*]] = graph.matmul %x, %{{.*}} attributes {headroom = 8 : i64}
// CHECK-NEXT:    func.return [[Y]]
// APPLIED-LABEL: @scale_above_one
// APPLIED-NOT:   headroom
// APPLIED:       graph.fill {value = 8.0}
// APPLIED-NEXT:  graph.mul
func.func @scale_above_one(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !x
  %s = graph.fill {value = 5.0} : !x
  %product = graph.matmul %x, %w
  %y = graph.mul %product, %s
  func.return %y : !x
}

// Neither a scale of the input, nor one below 1, nor a sum of f16 terms can overflow.
// CHECK-LABEL:   @no_room_needed
// CHECK-NOT:     headroom
// CHECK-NOT:     graph.mul
// APPLIED-LABEL: @no_room_needed
func.func @no_room_needed(%x: !x, %h: !h) -> (!x, !h) {
  %w = graph.parameter {key = "w"} : !x
  %v = graph.parameter {key = "v"} : !h
  %s = graph.fill {value = 5.0} : !x
  %t = graph.fill {value = 5.0} : !h
  %scaled = graph.mul %x, %s
  %product = graph.matmul %scaled, %w
  %y = graph.div %product, %s
  %narrow = graph.matmul %h, %v
  %z = graph.mul %narrow, %t
  func.return %y, %z : !x, !h
}

// Near misses: a scale that is too large, and a bias that could bring an f16 product into range.
// CHECK-LABEL:   @near_misses
// CHECK-COUNT-2: graph.mul
func.func @near_misses(%x: !x, %h: !h) -> (!x, !h) {
  %w = graph.parameter {key = "w"} : !x
  %v = graph.parameter {key = "v"} : !h
  %s = graph.fill {value = 5000.0} : !x
  %t = graph.fill {value = 5.0} : !h
  %product = graph.matmul %x, %w
  %y = graph.mul %product, %s
  %narrow = graph.matmul %h, %v
  %shifted = graph.sub %narrow, %t
  %z = graph.mul %shifted, %t
  func.return %y, %z : !x, !h
}
