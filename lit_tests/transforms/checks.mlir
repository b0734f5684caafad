// RUN: fusec-opt %s --pass-pipeline=simplify | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=fuse,lower-to-loops | filecheck %s --check-prefix=HOST

// CHECK-LABEL: @passed(
// CHECK-NEXT:  return
func.func @passed() {
  %no = graph.fill {value = false} : tensor<8xi1>
  %0 = graph.check %no {message = "never"}
  func.return
}

// CHECK-LABEL: @failed(
// CHECK:       graph.check
func.func @failed() {
  %yes = graph.fill {value = true} : tensor<8xi1>
  %0 = graph.check %yes {message = "always"}
  func.return
}

// The second check needs no total, so it runs first. It is still reported second.
// HOST-LABEL: @in_order(
// HOST:       host.check {{.*}}"first"
// HOST-NEXT:  host.check {{.*}}"second"
// HOST:       host.launch
func.func @in_order(%x: tensor<100000xf32>) {
  %total = graph.sum %x
  %small = graph.lt %x, %total
  %0 = graph.check %small {message = "first"}
  %nan = graph.is_nan %x
  %1 = graph.check %nan {message = "second"}
  %twice = graph.add %x, %x
  graph.assign %x, %twice
  func.return
}
