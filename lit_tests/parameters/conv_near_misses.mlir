// RUN: fusec-opt %s --parameters random -p fold-into-conv --pass-statistics -o %t 2>&1 | filecheck %s
// RUN: not grep 'w#' %t

// CHECK-DAG: 0 FoldIntoConvOutput

!x = tensor<1x2x2x2xf32>
!w = tensor<2x2x1x1xf32>
!c = tensor<2xf32>

// CHECK-DAG: did not apply: the result of nn.conv is also read by func.return
func.func @result_escapes(%x: !x) -> (!x, !x) {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  func.return %y#0, %conv : !x, !x
}

// CHECK-DAG: did not apply: the batch norm's statistics are read by func.return
func.func @statistics_escape(%x: !x) -> (!x, !c) {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  func.return %y#0, %y#2 : !x, !c
}

// CHECK-DAG: did not apply: the batch norm is in training
func.func @in_training(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: the batch norm's parameters are not constants
func.func @gamma_is_an_argument(%x: !x, %gamma: !c) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %gamma, %c, %c, %c {training = false}
  func.return %y#0 : !x
}

func.func @filter_is_an_argument(%x: !x, %w: !w) -> !x {
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: the batch norm's axis is not the channels of nn.conv
func.func @other_axis(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false, axis = 3}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: nn.batch_norm has the unknown attribute 'frozen'
func.func @unknown_attribute(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false} attributes {frozen}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: a scale is zero or subnormal
func.func @zero_gamma(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %k = graph.constant {values = [1.0, 0.0]} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %k, %c, %c, %c {training = false}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: a scale is infinite or NaN
func.func @negative_variance(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %k = graph.constant {values = [1.0, -1.0]} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %k {training = false}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: the bias would be infinite or NaN
func.func @infinite_mean(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %k = graph.constant {values = [1.0, inf]} : !c
  %conv = nn.conv %x, %w
  %y:5 = nn.batch_norm %conv, %c, %c, %k, %c {training = false}
  func.return %y#0 : !x
}

// CHECK-DAG: did not apply: a scaled weight would overflow f32
func.func @overflow(%x: !x) -> !x {
  %w = graph.constant {values = [1.0, 1.0, 1.0, 1.0e30]} : !w
  %k = graph.constant {values = [1.0, 1.0e10]} : tensor<2x1x1xf32>
  %conv = nn.conv %x, %w
  %y = graph.mul %conv, %k
  func.return %y : !x
}

// CHECK-DAG: did not apply: a scaled weight would underflow f32
func.func @underflow(%x: !x) -> !x {
  %w = graph.constant {values = [1.0, 1.0, 1.0, 1.0e-30]} : !w
  %k = graph.constant {values = [1.0, 1.0e-10]} : tensor<2x1x1xf32>
  %conv = nn.conv %x, %w
  %y = graph.mul %conv, %k
  func.return %y : !x
}

// CHECK-DAG: did not apply: a negative scale gives -0.0 where the folded layer would give 0.0
func.func @signed_zero(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %k = graph.constant {values = [1.0, -2.0]} : tensor<2x1x1xf32>
  %conv = nn.conv %x, %w
  %y = graph.mul %conv, %k
  func.return %y : !x
}

func.func @scale_varies_in_space(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %k = graph.constant {values = [2.0, 3.0]} : !c
  %conv = nn.conv %x, %w
  %y = graph.mul %conv, %k
  func.return %y : !x
}

func.func @scale_stretches(%x: !x) -> tensor<2x2x2x2xf32> {
  %w = graph.parameter {key = "w"} : !w
  %k = graph.constant {values = [2.0, 3.0]} : tensor<2x1x1x1xf32>
  %conv = nn.conv %x, %w
  %y = graph.mul %conv, %k
  func.return %y : tensor<2x2x2x2xf32>
}

func.func @behind_a_barrier(%x: !x) -> !x {
  %w = graph.parameter {key = "w"} : !w
  %c = graph.parameter {key = "c"} : !c
  %inner = nn.conv %x, %w
  %conv = graph.barrier %inner
  %y:5 = nn.batch_norm %conv, %c, %c, %c, %c {training = false}
  func.return %y#0 : !x
}
