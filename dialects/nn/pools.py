"""Pooling over windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from fusec.dialects.dtypes import I32, I64, DType
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.index import Index, Indices, ceildiv, maximum, minimum, product
from fusec.dialects.nn.windowed import MOST_UNROLLED_TAPS, Axis, Windowed, padded, windows
from fusec.dialects.op import FLAG, INTEGERS, param
from fusec.dialects.tensors import Spec


def _without_idle_taps(axis: Axis) -> Axis:
    """Returns the axis without its last taps, if they only ever read padding.

    A huge window that hangs over the end is one way to write a global pool.
    """
    reach = ceildiv(axis.before + axis.length - 1, axis.dilation) + 1
    if not isinstance(reach, int) or not 0 < reach < estimate(axis.size):
        return axis
    return axis._replace(size=reach, after=axis.after - (axis.size - reach) * axis.dilation)


def position_type(count: Index) -> DType:
    """Returns a type that counts this far. A vector holds twice as many of the narrower one."""
    return I32 if isinstance(count, int) and count < I32.limits[1] else I64


def reduce_taps(
    operands: Sequence[Tensor],
    count: int,
    reduction: type[GraphOp],
    combine: type[GraphOp],
    term: Callable[..., Tensor] = lambda tap: tap,
) -> Tensor:
    """Reduces `term(*operands)` over the last `count` axes, along which the operands broadcast.

    A few taps are worked out and combined one by one, which is elementwise.
    """
    sizes = [*map(estimate, operands[0].shape[-count:])]
    if math.prod(sizes) > MOST_UNROLLED_TAPS:
        terms = term(*operands)
        return terms.reduce(reduction, range(terms.rank - count, terms.rank), keepdims=False)

    def at(x: Tensor, tap: Sequence[int]) -> Tensor:
        shape = x.shape[:-count]
        start = [0 if size == 1 else n for n, size in zip(tap, x.shape[-count:], strict=True)]
        return x.slice((*(0,) * len(shape), *start), (*shape, *(1,) * count)).reshape(shape)

    taps = itertools.product(*map(range, sizes))
    each = (term(*(at(x, tap) for x in operands)) for tap in taps)
    return functools.reduce(lambda so_far, tap: so_far.apply(combine, tap), each)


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

    @property
    def useful_axes(self) -> list[Axis]:
        """The axes without the taps that only ever read padding."""
        return [*map(_without_idle_taps, self.axes)]

    def _overhanging(self, axis: Axis) -> Axis:
        last = ceildiv(axis.padded - axis.span, axis.stride)
        last = minimum(last, (axis.before + axis.length - 1) // axis.stride)
        return axis._replace(
            after=maximum(last * axis.stride + axis.span - axis.before - axis.length, 0)
        )

    def forward_spec(self) -> Spec:
        x = self.forward_operands[0]
        require_kind(self.kinds, x)
        return Spec((*x.shape[:2], *(axis.windows for axis in self.axes)), x.dtype)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [self.forward_spec()]

    def pooled(self, x: Tensor, axes: list[Axis], filler: Operand) -> Tensor:
        axes = [*map(_without_idle_taps, axes)]
        taps = windows(padded(x, axes, filler), axes)
        return reduce_taps([taps], len(axes), self.reduction, self.combine)

    def passes(self) -> list[list[Axis]]:
        """Returns the axes of each pool in a chain that has the same maxima as this one.

        Large windows that overlap take one axis at a time, the last first, and so share work.
        """
        axes = self.useful_axes
        is_large = estimate(product(axis.size for axis in axes)) > MOST_UNROLLED_TAPS
        if not is_large or not any(axis.stride < estimate(axis.span) for axis in axes):
            return [axes]
        before = [Axis(axis.length, 1, 1, 1, 0, 0) for axis in axes]
        after = [Axis(axis.windows, 1, 1, 1, 0, 0) for axis in axes]
        return [[*before[:n], axes[n], *after[n + 1 :]] for n in reversed(range(len(axes)))]


class MaxPool(Pool):
    """The greatest element of each window, or NaN if there is one."""

    name = "nn.max_pool"
    kinds, reduction, combine = ew.NUMBERS, reductions.Max, ew.Maximum

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (y,) = operands
        for axes in self.passes():
            y = self.pooled(y, axes, y.dtype.limits[0])
        return [y]


class MaxPoolIndices(Pool):
    """Where in its channel, in row-major order, each window's first maximum or first NaN is.

    With `last_nan`, it is the last NaN that counts.
    """

    name = "nn.max_pool_indices"
    kinds, reduction, combine = ew.NUMBERS, reductions.Max, ew.Maximum
    last_nan = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec(self.forward_spec().shape, I64)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,), count = operands, product(operands[0].shape[2:])
        positions = x.builder.iota(count, position_type(count)).reshape(x.shape[2:])

        def rank(value: Tensor, best: Tensor, position: Tensor) -> Tensor:
            if_number = select(value.equals(best), position, count)
            if not x.dtype.is_float:
                return if_number
            # The complement of a later position is less.
            return select(value.equals(value), if_number, ~position if self.last_nan else position)

        for axes in self.passes():
            candidates = windows(padded(positions, axes, count), axes)
            values = windows(padded(x, axes, x.dtype.limits[0]), axes)
            x = self.pooled(x, axes, x.dtype.limits[0])
            taps = values, x.reshape((*x.shape, *(1,) * len(axes))), candidates
            least = reduce_taps(taps, len(axes), reductions.Min, ew.Minimum, rank)
            positions = least.apply(ew.Maximum, ~least) if self.last_nan else least
        return [positions.cast(I64)]


class Averaging(Pool):
    """With `counts_padding` the padding is zeros, and else it is left out of the mean."""

    kinds, reduction, combine = ew.FLOATS, reductions.Sum, ew.Add
    counts_padding = param(FLAG, False)

    def counts(self, like: Tensor) -> Operand:
        """Returns the divisor of each window, in the given tensor's element type."""
        counted = axes = self.axes
        if self.counts_padding:
            stated = self.after or (0,) * len(axes)
            counted = [
                axis._replace(length=axis.padded - beyond, before=0, after=beyond)
                for axis, after in zip(axes, stated, strict=True)
                for beyond in [maximum(axis.after - after, 0)]
            ]
        if not any(axis.before or axis.after for axis in counted):
            return product(self.size)
        ones = like.builder.fill(1, like.dtype, tuple(axis.length for axis in counted))
        return self.pooled(ones, counted, 0)


class AvgPool(Averaging):
    """The mean of each window."""

    name = "nn.avg_pool"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0].widen()
        counts = self.counts(x)
        return [(self.pooled(x, self.axes, 0) / counts).cast(self.spec.dtype)]


OPS = (MaxPool, MaxPoolIndices, AvgPool)
