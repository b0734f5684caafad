// RUN: fusec-opt %s --parameters random -p merge-layers | filecheck %s

!x = tensor<?x4xf32, #graph.dims<N>>
!w = tensor<4x4xf32>
!image = tensor<1x4x6x6xf32>

// CHECK-LABEL: @query_key_value
// CHECK-NEXT:  %[[W:.*]] = graph.parameter {{.*}} : tensor<4x12xf32>
// CHECK-NEXT:  %[[B:.*]] = graph.parameter {{.*}} : tensor<12xf32>
// CHECK-NEXT:  %[[P:.*]] = graph.matmul %x, %[[W]]
// CHECK-NEXT:  %[[Y:.*]] = graph.add %[[P]], %[[B]]
// CHECK-NEXT:  %q = graph.slice %[[Y]] {start = [0, 0], size = [N, 4]}
// CHECK-NEXT:  %k = graph.slice %[[Y]] {start = [0, 4], size = [N, 4]}
// CHECK-NEXT:  %v = graph.slice %[[Y]] {start = [0, 8], size = [N, 4]}
// CHECK-NEXT:  func.return
func.func @query_key_value(%x: !x) -> (!x, !x, !x) {
  %b = graph.parameter {key = "b"} : tensor<4xf32>
  %wq = graph.parameter {key = "q"} : !w
  %xq = graph.matmul %x, %wq
  %q = graph.add %b, %xq
  %wk = graph.parameter {key = "k"} : !w
  %k = graph.matmul %x, %wk
  %wv = graph.parameter {key = "v"} : !w
  %xv = graph.matmul %x, %wv
  %v = nn.bias_add %xv, %b
  func.return %q, %k, %v : !x, !x, !x
}

// CHECK-LABEL: @integers_stay_narrow
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<4x8xi8>
// CHECK-NEXT:  graph.cast
// CHECK-NEXT:  graph.parameter {{.*}} : tensor<1x8xi32>
// CHECK-NEXT:  graph.sub
// CHECK-NEXT:  graph.matmul
// CHECK-NEXT:  graph.slice
func.func @integers_stay_narrow(%x: tensor<4x4xi32>) -> (tensor<4x4xi32>, tensor<4x4xi32>) {
  %a = graph.parameter {key = "a8"} : tensor<4x4xi8>
  %b = graph.parameter {key = "b8"} : tensor<4x4xi8>
  %zero = graph.fill {value = 3} : tensor<i32>
  %wide_a = graph.cast %a : tensor<4x4xi32>
  %wide_b = graph.cast %b : tensor<4x4xi32>
  %centred = graph.sub %wide_a, %zero
  %y = graph.matmul %x, %centred
  %z = graph.matmul %x, %wide_b
  func.return %y, %z : tensor<4x4xi32>, tensor<4x4xi32>
}

// CHECK-LABEL: @wide_integer_layers_keep_their_epilogues
// CHECK-NOT:   graph.slice
func.func @wide_integer_layers_keep_their_epilogues(%x: tensor<4x4xi32>) -> (tensor<4x64xi32>, tensor<4x64xi32>) {
  %a = graph.parameter {key = "wide_a"} : tensor<4x64xi32>
  %b = graph.parameter {key = "wide_b"} : tensor<4x64xi32>
  %y = graph.matmul %x, %a
  %z = graph.matmul %x, %b
  func.return %y, %z : tensor<4x64xi32>, tensor<4x64xi32>
}

// CHECK-LABEL: @convolutions
// CHECK:       nn.conv %x, {{.*}} : tensor<1x8x6x6xf32>
// CHECK:       %padded = nn.conv %x, %three
// CHECK-NEXT:  %strided = nn.conv %x, %a
func.func @convolutions(%x: !image) -> (!image, !image, !image, tensor<1x4x3x3xf32>) {
  %a = graph.parameter {key = "a1"} : tensor<4x4x1x1xf32>
  %b = graph.parameter {key = "b1"} : tensor<4x4x1x1xf32>
  %three = graph.parameter {key = "three"} : tensor<4x4x3x3xf32>
  %y = nn.conv %x, %a
  %z = nn.conv %x, %b {stride = [1, 1]}
  %padded = nn.conv %x, %three {before = [1, 1], after = [1, 1]}
  %strided = nn.conv %x, %a {stride = [2, 2]}
  func.return %y, %z, %padded, %strided : !image, !image, !image, tensor<1x4x3x3xf32>
}

// CHECK-LABEL: @groups
// CHECK-NOT:   graph.slice
func.func @groups(%x: !image) -> (!image, !image) {
  %a = graph.parameter {key = "a2"} : tensor<4x2x1x1xf32>
  %b = graph.parameter {key = "b2"} : tensor<4x2x1x1xf32>
  %y = nn.conv %x, %a {groups = 2}
  %z = nn.conv %x, %b {groups = 2}
  func.return %y, %z : !image, !image
}

// CHECK-LABEL: @other_side_or_not_constant
// CHECK-NOT:   graph.slice
func.func @other_side_or_not_constant(%x: !w, %given: !w) -> (!w, !w, !w) {
  %w = graph.parameter {key = "q"} : !w
  %right = graph.matmul %x, %w
  %left = graph.matmul %w, %x
  %other = graph.matmul %x, %given
  func.return %right, %left, %other : !w, !w, !w
}
