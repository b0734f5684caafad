// A vector times a tensor filled with 3. The fill never reaches memory.
// RUN: fusec-opt %s --pass-pipeline=fuse-fill-mul | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=fuse,lower-to-cuda -t ptx | grep .entry
// RUN: fusec run %s --check

!vector = tensor<?xf32, #graph.dims<N>>

func.func @main(%x: !vector) -> !vector {
  %three = graph.fill {value = 3.0} : !vector
  %y = graph.mul %x, %three
  func.return %y : !vector
}

// CHECK-NOT:  graph.fill
// CHECK:      %y = fused.scale %x {factor = 3.0}
// CHECK-NEXT: func.return %y
