"""Activation functions."""

import math
from collections.abc import Sequence

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.op import FLAG, one_of, param
from fusec.dialects.tensors import Spec

TANH_GELU_SLOPE, TANH_GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_APPROXIMATION = one_of("none", "tanh")


class Activation(Composite):
    def formula(self, *operands: Tensor) -> Tensor:
        raise NotImplementedError

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.FLOATS, *operands)
        require_same(*operands)
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [self.formula(*(x.widen() for x in operands)).cast(self.spec.dtype)]


class Relu(Activation):
    """`max(x, 0)`. NaN stays NaN."""

    name = "nn.relu"

    def formula(self, *operands: Tensor) -> Tensor:
        # Of two equal operands the second is given, so -0 stays, as it does in torch.
        return operands[0].like(0).apply(ew.Maximum, operands[0])


class ReluGrad(Activation):
    """`(dy, y)`: `dy` where `y > 0`, else 0. With `passes_nan`, `dy` where `y` is NaN too."""

    name = "nn.relu_grad"
    passes_nan = param(FLAG, False)
    arity = 2

    def formula(self, *operands: Tensor) -> Tensor:
        dy, y = operands
        return select(~y.apply(ew.LessEqual, 0) if self.passes_nan else y > 0, dy, 0)


class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`."""

    name = "nn.sigmoid"

    def formula(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        # exp(-|x|) cannot overflow, so very negative inputs keep their tiny results.
        small = (-abs(x)).apply(ew.Exp)
        return select(x < 0, small, 1) / (1 + small)


class Silu(Activation):
    """`x * sigmoid(x)`."""

    name = "nn.silu"

    def formula(self, *operands: Tensor) -> Tensor:
        return operands[0] * operands[0].apply(Sigmoid)


class Softplus(Activation):
    """`log(1 + exp(x))`, without overflow."""

    name = "nn.softplus"

    def formula(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        return x.apply(Relu) + (-abs(x)).apply(ew.Exp).apply(ew.Log1p)


class Gelu(Activation):
    """`x` times the normal distribution function, exactly or by the usual tanh approximation."""

    name = "nn.gelu"
    approximate = param(_APPROXIMATION, "none")

    def formula(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        if self.approximate == "none":
            return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply(ew.Erf))
        # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
        scale = -2 * TANH_GELU_SLOPE
        return x / (1 + (x * (scale + TANH_GELU_CUBIC * scale * (x * x))).apply(ew.Exp))


class GeluGrad(Activation):
    """`(dy, x)`: `dy` times the slope of `nn.gelu` at `x`."""

    name = "nn.gelu_grad"
    approximate = param(_APPROXIMATION, "none")
    arity = 2

    def formula(self, *operands: Tensor) -> Tensor:
        dy, x = operands
        if self.approximate == "none":
            density = (-0.5 * x * x).apply(ew.Exp) * (1 / math.sqrt(2 * math.pi))
            return dy * (0.5 * (1 + (x * math.sqrt(0.5)).apply(ew.Erf)) + x * density)
        scale = 2 * TANH_GELU_SLOPE
        share = (x * (scale + TANH_GELU_CUBIC * scale * (x * x))).apply(Sigmoid)
        spread = x * share * (1 - share)
        return dy * (share + spread * (scale + 3 * TANH_GELU_CUBIC * scale * (x * x)))


OPS = (Relu, ReluGrad, Sigmoid, Silu, Softplus, Gelu, GeluGrad)
