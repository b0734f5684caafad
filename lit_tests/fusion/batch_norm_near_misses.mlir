// RUN: fusec-opt %s -p fuse-bn-add-relu-grad --pass-statistics -o %t 2>&1 | filecheck %s
// RUN: not grep fused %t

!t = tensor<2x3x5xf32>
!c = tensor<3xf32>

// CHECK-DAG: near_misses.mlir:11:3: FuseBnAddRelu did not apply: the result of graph.add is also read by func.return
func.func @sum_escapes(%x: !t, %z: !t, %c: !c) -> (!t, !t) {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %sum = graph.add %y#0, %z
  %out = nn.relu %sum
  func.return %out, %sum : !t, !t
}

// CHECK-DAG: FuseBnRelu did not apply: the result of nn.batch_norm is also read by graph.neg
func.func @normalized_escapes(%x: !t, %c: !c) -> (!t, !t) {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %other = graph.neg %y#0
  %out = nn.relu %y#0
  func.return %out, %other : !t, !t
}

func.func @relu_of_a_statistic(%x: !t, %c: !c) -> !c {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %out = nn.relu %y#1
  func.return %out : !c
}

// CHECK-DAG: FuseBnAddRelu did not apply: the residual stretches the batch norm's result
func.func @larger_residual(%x: !t, %z: tensor<4x2x3x5xf32>, %c: !c) -> tensor<4x2x3x5xf32> {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %sum = graph.add %y#0, %z
  %out = nn.relu %sum
  func.return %out : tensor<4x2x3x5xf32>
}

// CHECK-DAG: FuseBnAddRelu did not apply: the residual is the batch norm's own result
func.func @doubled(%x: !t, %c: !c) -> !t {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %sum = graph.add %y#0, %y#0
  %out = nn.relu %sum
  func.return %out : !t
}

// CHECK-DAG: FuseBnAddRelu did not apply: an operand is computed from a result, so fusing would make a cycle
func.func @residual_from_the_mean(%x: !t, %c: !c) -> !t {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %z = graph.reshape %y#1 : tensor<3x1xf32>
  %sum = graph.add %y#0, %z
  %out = nn.relu %sum
  func.return %out : !t
}

// CHECK-DAG: FuseBnAddReluGrad did not apply: an operand is computed from a result
func.func @gamma_from_dz(%dy: !t, %y: !t, %x: !t, %c: !c) -> !t {
  %dz = nn.relu_grad %dy, %y
  %gamma = graph.sum %dz {axes = [0, 2]}
  %d:3 = nn.batch_norm_grad %dz, %x, %gamma, %c, %c
  func.return %d#0 : !t
}

// CHECK-DAG: FuseBnRelu did not apply: nn.batch_norm has training = false
func.func @inference(%x: !t, %c: !c) -> !t {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c {training = false}
  %out = nn.relu %y#0
  func.return %out : !t
}

// CHECK-DAG: FuseBnReluGrad did not apply: nn.relu_grad has the unknown attribute 'slope'
func.func @unknown_attribute(%dy: !t, %y: !t, %x: !t, %c: !c) -> !t {
  %dz = nn.relu_grad %dy, %y attributes {slope = 0.1 : f32}
  %d:3 = nn.batch_norm_grad %dz, %x, %c, %c, %c
  func.return %d#0 : !t
}

func.func @relu_grad_is_the_input(%dy: !t, %y: !t, %c: !c) -> !t {
  %x = nn.relu_grad %dy, %y
  %d:3 = nn.batch_norm_grad %dy, %x, %c, %c, %c
  func.return %d#0 : !t
}
