"""The `nn` dialect: neural-network composites. Each works in f32 or wider and rounds once."""

from xdsl.ir import Dialect

from fusec.dialects.nn import activations, checks, norms, softmax

NN = Dialect("nn", [*activations.OPS, *softmax.OPS, *norms.OPS, *checks.OPS])
