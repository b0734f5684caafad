"""The `fused` dialect: what the named fusions make.

Each is a composite like any other, so the general scheduler compiles it.
"""

from collections.abc import Sequence

from xdsl.ir import Dialect

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import AddN, Composite
from fusec.dialects.nn.activations import Relu, ReluGrad
from fusec.dialects.nn.channels import BatchNorm, BatchNormGrad, BatchNormParams, PerChannel
from fusec.dialects.nn.checks import FloatStatus, StatusOp, any_nonfinite
from fusec.dialects.op import FLAG, NUMBER, any_number, param
from fusec.dialects.tensors import Spec, broadcast_shapes


class BnRelu(BatchNormParams):
    """`nn.batch_norm` in training, with `relu(y)` as the first result."""

    name = "fused.bn_relu"
    arity = 5

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_channels(*operands[:5])
        return operands[:5]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        y, *statistics = operands[0].builder.results(BatchNorm, *operands[:5], **self.stated)
        return [sum(operands[5:], y).apply(Relu), *statistics]


class BnAddRelu(BnRelu):
    """`nn.batch_norm` in training with a sixth operand z, and `relu(y + z)` as the first result."""

    name = "fused.bn_add_relu"
    arity = 6

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, z = operands[0], operands[5]
        require_same(x, Spec(broadcast_shapes(x.shape, z.shape), z.dtype))
        return super().infer(*operands)


class BnAddReluGrad(PerChannel):
    """`(dy, y, x, gamma, mean, inv_std)` gives `(dx, dgamma, dbeta, dz)`.

    dz is `nn.relu_grad(dy, y)`, the residual branch's gradient; the rest is batch norm's.
    """

    name = "fused.bn_add_relu_grad"
    arity = 6
    passes_nan = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(*operands[:3])
        x, *vectors = operands[2:]
        self.check_channels(x, *vectors)
        return [x, vectors[0], vectors[0], x]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, y, *saved = operands
        dz = dy.apply(ReluGrad, y, passes_nan=self.passes_nan)
        return [*dz.builder.results(BatchNormGrad, dz, *saved, axis=self.axis), dz]


class BnReluGrad(BnAddReluGrad):
    """`fused.bn_add_relu_grad` without dz."""

    name = "fused.bn_relu_grad"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return super().infer(*operands)[:3]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return super().decompose(*operands)[:3]


class FloatStatusCount(StatusOp):
    """The number of operands that hold a NaN or an infinity."""

    name = "fused.float_status_count"
    arity = any_number(1)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        first, *others = (x.apply(FloatStatus) for x in operands)
        return [first.apply(AddN, *others)]


class FloatStatusFlag(StatusOp):
    """1 if any operand holds a NaN or an infinity, else 0. It stops at the first."""

    name = "fused.float_status_flag"
    arity = any_number(1)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [any_nonfinite(*operands)]


class Scale(Composite):
    """The operand times `factor`, which is first rounded to the element type."""

    name = "fused.scale"
    factor = param(NUMBER)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.NUMBERS, *operands)
        return operands

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [operands[0] * self.factor]


FUSED = Dialect(
    "fused",
    [BnRelu, BnAddRelu, BnAddReluGrad, BnReluGrad, FloatStatusCount, FloatStatusFlag, Scale],
)
