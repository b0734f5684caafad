"""The `nn` dialect: neural-network composites. Each works in f32 or wider and rounds once."""

from xdsl.ir import Dialect

from fusec.dialects.nn import (
    activations,
    attention,
    channels,
    checks,
    convolution,
    convolution_gradients,
    labels,
    masks,
    norms,
    optimizers,
    pool_gradients,
    pools,
    quantization,
    softmax,
)

_MODULES = (
    activations,
    softmax,
    attention,
    labels,
    norms,
    channels,
    convolution,
    convolution_gradients,
    pools,
    pool_gradients,
    masks,
    optimizers,
    checks,
    quantization,
)
NN = Dialect("nn", [op for module in _MODULES for op in module.OPS])
