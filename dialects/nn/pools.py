"""Pooling over windows."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.index import Indices, ceildiv, maximum, minimum, product
from fusec.dialects.nn.windowed import MOST_UNROLLED_TAPS, Axis, Windowed, padded, windows
from fusec.dialects.op import FLAG, INTEGERS, param
from fusec.dialects.tensors import Spec


def _without_idle_taps(axis: Axis) -> Axis:
    """A huge window that hangs over the end is one way to spell a global pool."""
    reach = ceildiv(axis.before + axis.length - 1, axis.dilation) + 1
    if not isinstance(reach, int) or not 0 < reach < estimate(axis.size):
        return axis
    return axis._replace(size=reach, after=axis.after - (axis.size - reach) * axis.dilation)


class Pool(Windowed):
    """With `ceil`, a last window may hang over the end, if it starts before the padding there."""

    kinds: ClassVar[str]
    reduction: ClassVar[type[GraphOp]]
    combine: ClassVar[type[GraphOp]]
    size = param(INTEGERS)
    ceil = param(FLAG, False)

    @property
    def window(self) -> Indices:
        return self.size

    @property
    def axes(self) -> list[Axis]:
        return [self._overhanging(axis) if self.ceil else axis for axis in super().axes]

    def _overhanging(self, axis: Axis) -> Axis:
        last = ceildiv(axis.padded - axis.span, axis.stride)
        last = minimum(last, (axis.before + axis.length - 1) // axis.stride)
        return axis._replace(
            after=maximum(last * axis.stride + axis.span - axis.before - axis.length, 0)
        )

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(self.kinds, *operands)
        space = (axis.windows for axis in self.axes)
        return [Spec((*operands[0].shape[:2], *space), operands[0].dtype)]

    def pooled(self, x: Tensor, axes: list[Axis], filler: Operand) -> Tensor:
        axes = [*map(_without_idle_taps, axes)]
        taps, sizes = windows(padded(x, axes, filler), axes), [estimate(a.size) for a in axes]
        if math.prod(sizes) > MOST_UNROLLED_TAPS:
            return taps.reduce(self.reduction, range(x.rank, taps.rank), keepdims=False)
        shape, ones = taps.shape[: x.rank], (1,) * len(axes)
        each = (
            taps.slice((*(0,) * x.rank, *tap), (*shape, *ones)).reshape(shape)
            for tap in itertools.product(*map(range, sizes))
        )
        return functools.reduce(lambda so_far, tap: so_far.apply(self.combine, tap), each)


class MaxPool(Pool):
    """The greatest element of each window, or NaN if there is one."""

    name = "nn.max_pool"
    kinds, reduction, combine = ew.NUMBERS, reductions.Max, ew.Maximum

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [self.pooled(operands[0], self.axes, self.spec.dtype.limits[0])]


class AvgPool(Pool):
    """The mean of each window. With `counts_padding` the padding is zeros, and else left out."""

    name = "nn.avg_pool"
    kinds, reduction, combine = ew.FLOATS, reductions.Sum, ew.Add
    counts_padding = param(FLAG, False)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, axes = operands[0].widen(), self.axes
        counted = axes
        if self.counts_padding:
            stated = self.after or (0,) * len(axes)
            counted = [
                axis._replace(length=axis.padded - beyond, before=0, after=beyond)
                for axis, after in zip(axes, stated, strict=True)
                for beyond in [maximum(axis.after - after, 0)]
            ]
        count: Operand = product(self.size)
        if any(axis.before or axis.after for axis in counted):
            ones = x.builder.fill(1, x.dtype, tuple(axis.length for axis in counted))
            count = self.pooled(ones, counted, 0)
        return [(self.pooled(x, axes, 0) / count).cast(self.spec.dtype)]


OPS = (MaxPool, AvgPool)
