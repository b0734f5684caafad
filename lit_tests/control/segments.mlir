// RUN: fusec-opt %s --pass-pipeline=form-segments | filecheck %s

!m = tensor<8x8xf32>

// The product waits for its reader, and the assignment for the end. The check keeps its place.
// The transpose is repeated in the branch, where it costs no copy.
// CHECK-LABEL: @sinks(
// CHECK-NEXT:  graph.check
// CHECK-NEXT:  graph.item
// CHECK-NEXT:  scf.if
// CHECK-NEXT:  graph.transpose %x
// CHECK-NEXT:  graph.exp
// CHECK:       }
// CHECK:       }
// CHECK-NEXT:  graph.mul
// CHECK-NEXT:  graph.assign
// CHECK-NEXT:  graph.add
func.func @sinks(%x: !m, %flag: tensor<i1>) -> !m {
  %square = graph.mul %x, %x
  graph.assign %x, %square
  %turned = graph.transpose %x {permutation = [1, 0]}
  %0 = graph.check %flag {message = "set"}
  %c = graph.item %flag : i1
  %y = scf.if %c -> (!m) {
    %e = graph.exp %turned
    scf.yield %e : !m
  } else {
    scf.yield %x : !m
  }
  %z = graph.add %y, %square
  func.return %z : !m
}
