// RUN: fusec-opt %s -p fuse,lower-to-numba | filecheck %s
// RUN: fusec-opt %s -p fuse,lower-to-numba | fusec-opt -t numba | filecheck %s --check-prefix=PYTHON
// RUN: not fusec-opt %s -p fuse,lower-to-loops -t numba 2>&1 | filecheck %s --check-prefix=NESTS
// RUN: not fusec-opt %s -p fuse,lower-to-cpu -t numba 2>&1 | filecheck %s --check-prefix=VECTORS
!t = tensor<?x64xf32, #graph.dims<N>>
func.func @main(%x: !t) -> !t {
  %y = nn.softmax %x
  func.return %y : !t
}

// CHECK:         loop.kernel
// CHECK-COUNT-3:   loop.for
// CHECK-NOT:     {{loop.kernel|loop.nest|vector<}}
// CHECK:         host.call

// PYTHON:         def exp_of_f32(p0):
// PYTHON:         def kernel(in0, out0, {{.*}}start, stop):
// PYTHON:           for i in range(start, stop):
// PYTHON-COUNT-3:     for j in range(64):

// NESTS:   error: {{.*}}the kernel must first be lowered by numba-loops
// VECTORS: error: {{.*}}{{cannot be run by numba as it is|must first be lowered}}
