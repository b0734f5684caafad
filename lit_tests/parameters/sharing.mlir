// RUN: python -c "import numpy as np, sys; from fusec.api.safetensors import write; \
// RUN:   zeros = np.zeros(1000, np.float32); signed = zeros.copy(); signed[1] = -0.0; \
// RUN:   write(sys.argv[1], dict(a=zeros, b=zeros, signed=signed, whole=zeros.view(np.int32)))" %t
// RUN: fusec-opt %s --parameters %t -p share-parameters | filecheck %s

!f = tensor<1000xf32>

// CHECK: func.return %a, %a, %signed, %whole
func.func @main() -> (!f, !f, !f, tensor<1000xi32>) {
  %a = graph.parameter {key = "a"} : !f
  %b = graph.parameter {key = "b"} : !f
  %signed = graph.parameter {key = "signed"} : !f
  %whole = graph.parameter {key = "whole"} : tensor<1000xi32>
  func.return %a, %b, %signed, %whole : !f, !f, !f, tensor<1000xi32>
}
