"""Elementwise ops that let the reductions along a row be formed a block at a time.

Each is an ordinary op wherever rows are kept whole.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusec.dialects.dtypes import I64, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.elementwise import FLOATS, TRANSCENDENTAL_COST, Elementwise
from fusec.dialects.op import FLAG, param
from fusec.dialects.scalar import Scalar, where
from fusec.dialects.tensors import Spec, broadcast_shapes


def _require_one_for_each_row(x: Spec, *others: Spec) -> None:
    for each in others:
        if each.shape[-1:] not in ((), (1,)) or broadcast_shapes(x.shape, each.shape) != x.shape:
            raise FusecError(f"needs one element for each row of {x}, got {each}")


def shifted_exp(x: Scalar, shift: Scalar, only_finite: bool) -> Scalar:
    if only_finite:
        return where(shift.is_finite(), (x - shift).apply("math.exp"), 0)
    return (x - where(shift.equals(-math.inf), 0, shift)).apply("math.exp")


class ShiftedExp(Elementwise):
    """`(x, shift)`: `exp(x - shift)`, with a shift for each row. A shift of -inf counts as 0.

    With `only_finite`, a row whose shift is not finite gives zeros. If the shift is the row's
    maximum, sums of the results may be formed by an online softmax. Not for 16-bit floats.
    """

    name = "graph.shifted_exp"
    arity = 2
    cost = TRANSCENDENTAL_COST
    only_finite = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, shift = operands
        require_kind(FLOATS, x, shift)
        _require_one_for_each_row(x, shift)
        if x.dtype.working is not x.dtype:
            raise FusecError(f"needs floats of 32 bits or more, got {x}")
        return [x]

    def evaluate(self, *operands: Array) -> Array:
        x, shift = operands
        weights = np.exp(x - np.where(shift == -np.inf, 0, shift))
        return np.where(np.isfinite(shift) | (not self.only_finite), weights, 0)

    def scalar(self, *operands: Scalar) -> Scalar:
        x, shift = operands
        return shifted_exp(x, shift, self.only_finite)


class Bounded(Elementwise):
    """`(x, first, stop)`: x itself, with two `i64` positions for each row.

    It promises that only the elements from `first` up to `stop` change any reduction of what is
    computed from the row. A kernel may leave the others out.
    """

    name = "graph.bounded"
    arity = 3
    cost = 0

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, *bounds = operands
        _require_one_for_each_row(x, *bounds)
        if not x.rank or any(each.dtype is not I64 for each in bounds):
            raise FusecError("needs a tensor with an axis, and bounds of type i64")
        return [x]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def scalar(self, *operands: Scalar) -> Scalar:
        return operands[0]


OPS = (ShiftedExp, Bounded)
