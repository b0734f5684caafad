"""Ops that take integer labels."""

from collections.abc import Sequence

from fusec.dialects.dtypes import F64, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.sources import Iota
from fusec.dialects.index import Index, product
from fusec.dialects.op import INDEX, INTEGER, param
from fusec.dialects.tensors import Spec, normalize_axes

MOST_WIDE_TOTALS = 1 << 20


def never_from_the_end(labels: Tensor, count: Index) -> Tensor:
    """A negative label would count from the end as an index, so it is made out of bounds."""
    labels = labels.cast(I64)
    return select(labels < 0, count, labels)


class OneHot(Composite):
    """`(labels, on, off)`: a new `axis` of `depth` classes, `on` at the label and else `off`.

    A label that is no class is `off` throughout.
    """

    name = "nn.one_hot"
    arity = 3
    depth = param(INDEX)
    axis = param(INTEGER, -1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        labels, on, off = operands
        require_kind(ew.INTEGERS, labels)
        require_same(Spec((), on.dtype), on, off)
        (axis,) = normalize_axes([self.axis], labels.rank + 1)
        return [Spec((*labels.shape[:axis], self.depth, *labels.shape[axis:]), on.dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(self.depth, "the depth cannot be negative")]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        labels, on, off = operands
        rank = labels.rank + 1
        axis = self.axis % rank
        classes = labels.builder.op(Iota, spec=Spec((self.depth,), I64)).along(axis, rank)
        column = labels.cast(I64).reshape((*labels.shape[:axis], 1, *labels.shape[axis:]))
        return [select(column.equals(classes), on, off)]


class SegmentSum(Composite):
    """`(x, labels)`: for each of the `segments`, the sum of the parts of x that have its label.

    The labels cover x's first axes, in any order. One that is no segment is an error. Floats are
    added in order, in f64 unless there are known to be more than 2^20 totals.
    """

    name = "nn.segment_sum"
    arity = 2
    segments = param(INDEX)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, labels = operands
        require_kind(ew.NUMBERS, x)
        require_kind(ew.INTEGERS, labels)
        if x.shape[: labels.rank] != labels.shape:
            raise FusecError(f"the shape of {labels} is not how that of {x} starts")
        return [Spec((self.segments, *x.shape[labels.rank :]), x.dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(self.segments - 1, "needs at least one segment")]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, labels = operands
        count, size = product(labels.shape), self.spec.size
        is_small = not isinstance(size, int) or size <= MOST_WIDE_TOTALS
        rows = x.cast(F64) if x.dtype.is_float and is_small else x.widen()
        rows = rows.reshape((count, *self.spec.shape[1:]))
        positions = never_from_the_end(labels, self.segments).reshape((count,))
        return [rows.apply(ScatterAdd, positions, length=self.segments).cast(x.dtype)]


OPS = (OneHot, SegmentSum)
