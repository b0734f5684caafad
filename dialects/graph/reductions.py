"""Ops that combine elements along axes. Floats are accumulated in f32 or wider."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusec.dialects import reducers
from fusec.dialects.dtypes import F64, Array, DType
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.graph.elementwise import ANY, ARITHMETIC, NUMBERS
from fusec.dialects.index import Index, product
from fusec.dialects.op import FLAG, INTEGER, INTEGERS, optional, param
from fusec.dialects.reducers import Reducer
from fusec.dialects.tensors import Spec, normalize_axes


class OverAxes(GraphOp):
    """Removes `axes`, by default all of them, or with `keepdims` leaves them with size 1."""

    kinds: ClassVar[str] = NUMBERS
    needs_elements: ClassVar[bool] = False
    axes = optional(INTEGERS)
    keepdims = param(FLAG, False)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        rank = self.operand_specs[0].rank
        return tuple(sorted(normalize_axes(range(rank) if self.axes is None else self.axes, rank)))

    @property
    def count(self) -> Index:
        shape = self.operand_specs[0].shape
        return product(shape[axis] for axis in self.reduced_axes)

    def drop_reduced(self, per_axis: Sequence[Index], placeholder: Index) -> tuple[Index, ...]:
        """Turns the operand's shape, or an index into it, into the result's."""
        reduced = self.reduced_axes
        return tuple(
            placeholder if axis in reduced else item
            for axis, item in enumerate(per_axis)
            if self.keepdims or axis not in reduced
        )

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(self.kinds, *operands)
        return [Spec(self.drop_reduced(operands[0].shape, 1), operands[0].dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(self.count - 1, "has no answer for an empty axis")] if self.needs_elements else []


def exact_type(dtype: DType) -> np.dtype[Any]:
    """Returns the reference's accumulator type, which is wide enough for any order of summing."""
    if dtype.is_complex:
        return np.result_type(exact_type(dtype.real), np.complex64)
    if dtype is F64:
        return np.dtype(np.longdouble)
    return F64.numpy if dtype.is_float else dtype.numpy


class Reduction(OverAxes):
    reducer: ClassVar[Reducer]

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.spec.dtype
        total = self.reducer.ufunc.reduce(
            operands[0].astype(dtype.working.numpy, copy=False),
            self.reduced_axes,
            exact_type(dtype),
            keepdims=self.keepdims,
        )
        return np.asarray(total, dtype.working.numpy).astype(dtype.numpy)


class Sum(Reduction):
    """The sum. Its order is unspecified but fixed.

    It is as accurate as a pairwise sum, unless it is `plain`: added up in its own type throughout.
    One that `contracts` is what is left of a `graph.contract`, and may be computed as that is.
    """

    name = "graph.sum"
    reducer = reducers.ADD
    kinds = ARITHMETIC
    plain = param(FLAG, False)
    contracts = param(FLAG, False)


class Prod(Reduction):
    """The product."""

    name = "graph.prod"
    reducer = reducers.MUL
    kinds = ARITHMETIC


class Max(Reduction):
    """The greatest element, or NaN if there is one."""

    name = "graph.max"
    reducer = reducers.MAX
    kinds = ANY
    needs_elements = True


class Min(Reduction):
    """The least element, or NaN if there is one."""

    name = "graph.min"
    reducer = reducers.MIN
    kinds = ANY
    needs_elements = True


class AnyTrue(Reduction):
    """Whether any element is true."""

    name = "graph.any"
    reducer = reducers.OR
    kinds = "b"


class AllTrue(Reduction):
    """Whether every element is true."""

    name = "graph.all"
    reducer = reducers.AND
    kinds = "b"


class Scan(GraphOp):
    reducer: ClassVar[Reducer]
    kinds: ClassVar[str] = NUMBERS
    axis = param(INTEGER, 0)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(self.kinds, *operands)
        normalize_axes([self.axis], operands[0].rank)
        return operands

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.spec.dtype
        widened = operands[0].astype(dtype.working.numpy, copy=False)
        running = self.reducer.ufunc.accumulate(widened, self.axis, exact_type(dtype))
        return running.astype(dtype.working.numpy).astype(dtype.numpy)


class CumSum(Scan):
    """The running sum along `axis`."""

    name = "graph.cumsum"
    kinds = ARITHMETIC
    reducer = reducers.ADD


class CumProd(Scan):
    """The running product along `axis`."""

    name = "graph.cumprod"
    kinds = ARITHMETIC
    reducer = reducers.MUL


class CumMax(Scan):
    """The running maximum along `axis`."""

    name = "graph.cummax"
    reducer = reducers.MAX


class CumMin(Scan):
    """The running minimum along `axis`."""

    name = "graph.cummin"
    reducer = reducers.MIN


OPS = (Sum, Prod, Max, Min, AnyTrue, AllTrue, CumSum, CumProd, CumMax, CumMin)
