"""The overflow check of mixed-precision training."""

from collections.abc import Sequence

from fusec.dialects.dtypes import F32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import AnyOf
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Composite
from fusec.dialects.tensors import Spec

STATUS = Spec((1,), F32)


class StatusOp(Composite):
    """An op from float tensors of any shapes to one f32 of shape [1]."""

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        for operand in operands:
            require_kind(ew.FLOATS, operand)
        return [STATUS]


def any_nonfinite(*tensors: Tensor) -> Tensor:
    bad = [~x.apply(ew.IsFinite) for x in tensors]
    return bad[0].apply(AnyOf, *bad[1:]).cast(F32).reshape((1,))


class FloatStatus(StatusOp):
    """1 if any element is NaN or infinite, else 0."""

    name = "nn.float_status"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [any_nonfinite(*operands)]


OPS = (FloatStatus,)
