// Without fusion each op is a kernel of its own.
// RUN: fusec-opt %s --pass-pipeline=lower-to-cpu | filecheck %s

func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %negated = graph.neg %x
  %y = nn.relu %negated
  func.return %y : tensor<100xf32>
}

// CHECK-LABEL: func.func @main
// CHECK:       host.call %x, %negated
// CHECK:       host.call %negated, %y

// The store goes through the slice to the argument.
// CHECK-LABEL: func.func @window
// CHECK:       host.call {{.*}}%x {
func.func @window(%x: tensor<100xf32>, %part: tensor<10xf32>) {
  %window = graph.slice %x {start = [5], size = [10]}
  graph.assign %window, %part
  func.return
}
