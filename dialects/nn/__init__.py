"""The `nn` dialect: neural-network composites. Each works in f32 or wider and rounds once."""

from xdsl.ir import Dialect

from fusec.dialects.nn import (
    activations,
    channels,
    checks,
    convolution,
    labels,
    masks,
    norms,
    optimizers,
    pools,
    softmax,
)

_MODULES = (
    activations,
    softmax,
    labels,
    norms,
    channels,
    convolution,
    pools,
    masks,
    optimizers,
    checks,
)
NN = Dialect("nn", [op for module in _MODULES for op in module.OPS])
