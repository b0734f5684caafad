"""Ops that take integer labels."""

import math
from collections.abc import Sequence

from fusec.dialects.dtypes import F64, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Concat, Gather
from fusec.dialects.graph.positions import unsigned
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import Index, product
from fusec.dialects.op import INDEX, INTEGER, param
from fusec.dialects.target import target_of
from fusec.dialects.tensors import Spec, normalize_axes

MOST_WIDE_ACCUMULATORS = 1 << 20
LONGEST_PLAIN = 16
"""The longest segment that needs no wide accumulator. NumPy adds as many terms in sequence."""


def never_from_the_end(labels: Tensor, count: Index) -> Tensor:
    """Returns the labels as indices, with negative ones put out of bounds and not wrapped."""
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
        classes = labels.builder.iota(self.depth).along(axis, rank)
        column = labels.cast(I64).reshape((*labels.shape[:axis], 1, *labels.shape[axis:]))
        return [select(column.equals(classes), on, off)]


def _wide_sums(rows: Tensor, positions: Tensor, length: Index) -> Tensor:
    """Returns segment sums with f64 accumulators.

    An f64 input is split in two, so that each part leaves its accumulator half the bits to spare.
    """
    if rows.dtype is not F64:
        return rows.cast(F64).apply(ScatterAdd, positions, length=length)
    is_finite = abs(rows) < math.inf
    high = select(is_finite, (rows.bitcast(I64) & -(1 << 27)).bitcast(F64), 0)
    first, second = (x.apply(ScatterAdd, positions, length=length) for x in (high, rows - high))
    return first + second


def _sums_of_many_segments(rows: Tensor, positions: Tensor, length: Index) -> Tensor:
    """Returns segment sums in which only the few long segments have wide accumulators.

    Wide accumulators for all would outweigh the result. Long segments have slots from 1 on, and
    their sums are then added as further rows.
    """
    count, rank = rows.shape[0], rows.rank
    ones = rows.builder.fill(1, I64, (count,))
    is_long = ones.apply(ScatterAdd, positions, length=length) > LONGEST_PLAIN
    slots = select(is_long, is_long.cast(I64).apply(CumSum, axis=0), 0)
    slot_count = count // (LONGEST_PLAIN + 1) + 1
    segments = select(is_long, slots.positions(0, I64), 0)
    owners = segments.apply(ScatterAdd, slots, length=slot_count)
    own_slots = slots.apply(Gather, positions, clamp=True)
    # Short segments fill slot 0, which is not used, from a row that stays in cache.
    sources = select(own_slots > 0, own_slots.positions(0, I64), 0)
    wide = _wide_sums(rows.apply(Gather, sources, clamp=True), own_slots, slot_count)
    short = select(own_slots.along(0, rank) > 0, 0, rows)
    long = select(wide.positions(0, I64) > 0, wide.cast(rows.dtype), 0)
    return short.apply(Concat, long).apply(
        ScatterAdd, positions.apply(Concat, unsigned(owners)), length=length
    )


class SegmentSum(Composite):
    """`(x, labels)`: for each of the `segments`, the sum of the parts of x that have its label.

    The labels cover x's first axes, in any order. One that is no segment is an error. Floats are
    added in order, and in a long segment with more than their own precision.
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
        is_small = not isinstance(size, int) or size <= MOST_WIDE_ACCUMULATORS
        rows = x.widen().reshape((count, *self.spec.shape[1:]))
        positions = unsigned(labels).reshape((count,))
        if not x.dtype.is_float or (isinstance(count, int) and count <= LONGEST_PLAIN):
            totals = rows.apply(ScatterAdd, positions, length=self.segments)
        elif is_small or target_of(self).is_gpu:  # A GPU would fill slot 0 one row at a time.
            totals = _wide_sums(rows, positions, self.segments)
        else:
            totals = _sums_of_many_segments(rows, positions, self.segments)
        return [totals.cast(x.dtype)]


OPS = (OneHot, SegmentSum)
