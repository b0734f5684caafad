// Each failure exits with 1 and prints one message.
// RUN: not fusec-opt %s -p fuse,fuse-fil-mul 2>&1 | filecheck %s --check-prefix=PASS
// RUN: not fusec-opt %s -p 'fuse{policy=some}' 2>&1 | filecheck %s --check-prefix=POLICY
// RUN: not fusec-opt %s -p 'fuse{' 2>&1 | filecheck %s --check-prefix=SYNTAX
// RUN: not fusec-opt %s -t llvm-ir 2>&1 | filecheck %s --check-prefix=TARGET
// RUN: not fusec-opt %t.missing 2>&1 | filecheck %s --check-prefix=MISSING
// RUN: not fusec run %s --size N=0 2>&1 | filecheck %s --check-prefix=EMPTY
// RUN: not fusec run %s --target tpu 2>&1 | filecheck %s --check-prefix=DEVICE
// RUN: not fusec run %s %s 2>&1 | filecheck %s --check-prefix=INPUT
// RUN: not fusec-opt %s -t 'ptx{sm=x}' 2>&1 | filecheck %s --check-prefix=OPTION
func.func @main(%x: tensor<?xf32, #graph.dims<N>>) -> tensor<f32> {
  %y = graph.max %x
  func.return %y : tensor<f32>
}

// PASS:    {{^}}error: --pass-pipeline: unknown pass 'fuse-fil-mul' (did you mean 'fuse-fill-mul'?)
// POLICY:  {{^}}error: the pass fuse: unknown fusion policy 'some'
// SYNTAX:  {{^}}error: --pass-pipeline:
// TARGET:  {{^}}error: the option -t llvm-ir: there are no kernels
// MISSING: {{^}}error: {{.*}}.missing: No such file or directory
// EMPTY:   {{^}}error: {{.*}}commands.mlir:12:3: graph.max: has no answer for an empty axis
// DEVICE:  {{^}}error: unknown target 'tpu'
// INPUT:   {{^}}error: {{.*}}commands.mlir: cannot be read as a .npy or .npz file
// OPTION:  {{^}}error: --target:
