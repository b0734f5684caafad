// RUN: fusec-opt %s --split-input-file -p simplify,fuse-bn-add-relu-grad | filecheck %s
// RUN: fusec-opt %s --split-input-file -p fuse,lower-to-cpu > %t

// The fused op waits for what a matched op waited for, and an assignment follows its new value.
// CHECK-LABEL: func.func @carried_over
// CHECK:         %[[X:.*]] = graph.after %x, %early
// CHECK-NEXT:    %out, %mean, %inv, %new_m, %new_v = fused.bn_relu %[[X]],
// CHECK-NEXT:    graph.assign %m, %new_m
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @carried_over(%x: !t, %g: !c, %m: !c) -> !t {
  %y, %mean, %inv, %new_m, %new_v = nn.batch_norm %x, %g, %g, %m, %g
  graph.assign %m, %new_m
  %early = graph.exp %g
  %later = graph.after %y, %early
  %out = nn.relu %later
  func.return %out : !t
}

// -----

// Waiting for a value is no use of it. What waited for it waits for the fused op.
// CHECK-LABEL: func.func @waited_for
// CHECK-NEXT:    %out, {{.*}} = fused.bn_relu
// CHECK-NEXT:    graph.after %g, %out
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @waited_for(%x: !t, %g: !c) -> (!t, !c) {
  %y, %mean, %inv, %new_m, %new_v = nn.batch_norm %x, %g, %g, %g, %g
  %later = graph.after %g, %y
  %out = nn.relu %y
  func.return %out, %later : !t, !c
}

// -----

// Near miss: the residual waits for the batch norm, so the fused op would wait for itself.
// CHECK-LABEL: func.func @cycle_through_an_operand
// CHECK-NOT:     fused.
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @cycle_through_an_operand(%x: !t, %z: !t, %g: !c) -> !t {
  %y, %mean, %inv, %new_m, %new_v = nn.batch_norm %x, %g, %g, %g, %g
  %residual = graph.after %z, %y
  %sum = graph.add %y, %residual
  %out = nn.relu %sum
  func.return %out : !t
}

// -----

// Near miss: the ReLU waits for something that is made from the statistics.
// CHECK-LABEL: func.func @cycle_through_a_wait
// CHECK-NOT:     fused.
!t = tensor<4x3x5xf32>
!c = tensor<3xf32>
func.func @cycle_through_a_wait(%x: !t, %g: !c) -> !t {
  %y, %mean, %inv, %new_m, %new_v = nn.batch_norm %x, %g, %g, %g, %g
  %made = graph.exp %mean
  %later = graph.after %y, %made
  %out = nn.relu %later
  func.return %out : !t
}

// -----

// Conversions cancel across a wait, which is rebuilt on the original value.
// CHECK-LABEL: func.func @cancelled
// CHECK-NEXT:    %[[Y:.*]] = graph.after %x, %other : tensor<8xf16>
// CHECK-NEXT:    func.return %[[Y]]
!t = tensor<8xf16>
func.func @cancelled(%x: !t, %other: !t) -> !t {
  %wide = graph.cast %x : tensor<8xf32>
  %later = graph.after %wide, %other
  %y = graph.cast %later : !t
  func.return %y : !t
}

// -----

// Folding does not drop a wait either.
// CHECK-LABEL: func.func @folded
// CHECK:         %[[FILL:.*]] = graph.fill {value = -2.0}
// CHECK-NEXT:    graph.after %[[FILL]], %other
!t = tensor<8xf32>
func.func @folded(%other: !t) -> !t {
  %two = graph.fill {value = 2.0} : !t
  %later = graph.after %two, %other
  %y = graph.neg %later
  func.return %y : !t
}
