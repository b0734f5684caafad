// RUN: fusec-opt %s -p remove-dropout | filecheck %s

!x = tensor<8xf32>

// CHECK-LABEL: @inference
// CHECK-NEXT:  %[[MASK:.*]] = graph.fill {value = true}
// CHECK-NEXT:  func.return %x, %[[MASK]]
func.func @inference(%x: !x, %seed: tensor<i64>) -> (!x, tensor<8xi1>) {
  %y:2 = nn.dropout %x, %seed {rate = 0.5, training = false}
  func.return %y#0, %y#1 : !x, tensor<8xi1>
}

// CHECK-LABEL: @rate_of_zero
// CHECK-NEXT:  func.return %x
func.func @rate_of_zero(%x: !x, %seed: tensor<i64>) -> !x {
  %y:2 = nn.dropout %x, %seed {rate = 0.0}
  func.return %y#0 : !x
}

// CHECK-LABEL: @training
// CHECK-NEXT:  nn.dropout
func.func @training(%x: !x, %seed: tensor<i64>) -> !x {
  %y:2 = nn.dropout %x, %seed {rate = 0.5}
  func.return %y#0 : !x
}
