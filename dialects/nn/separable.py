"""Separable filters, which resize one axis at a time: torch's interpolation and adaptive pooling.

Along an axis such a filter is a banded matrix, and so is its transpose. So a gradient does not
scatter. Each element gathers from the few neighbouring results that have read it:

    dx[i] = sum of weight(j, i) * dy[j],    for j from first(i) to first(i) + count - 1
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fusec.dialects.dtypes import F32, F64, I64, DType
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import GraphBuilder, Operand, Tensor, select
from fusec.dialects.graph.composites import Mean
from fusec.dialects.graph.moves import picked, repeated, taken
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, ceildiv, exact_quotient, maximum, minimum
from fusec.dialects.nn.pools import reduce_taps
from fusec.dialects.nn.resampling import filter_weight, weighted_taps
from fusec.dialects.nn.windowed import MOST_UNROLLED_TAPS, Axis, windows

_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
_ROUNDING = 2.0**-21
"""A bound on the relative error of a coordinate."""
LONGEST_AXIS = 1 << 21
"""The most results along an axis, if rounding is to move no coordinate by more than one."""


def _band(x: Tensor, axis: int, at: Tensor, is_read: Tensor, weights: Tensor | None) -> Tensor:
    """Returns the weighted sum of the elements that a table of `[count, length]` positions reads.

    Any other is left out and not multiplied by 0, as it may be infinite.
    """
    tables = [at, is_read, *([] if weights is None else [weights])]
    tables = [each.apply(Copy, order=(0, 1)) for each in tables]

    def term(at: Tensor, is_read: Tensor, *weights: Tensor) -> Tensor:
        values = taken(x, axis, at, clamp=True)
        for weight in weights:
            values = values * weight.along(axis, x.rank)
        return select(is_read.along(axis, x.rank), values, 0)

    if isinstance(count := at.shape[0], int) and count <= MOST_UNROLLED_TAPS:
        terms = (term(*(picked(each, 0, tap) for each in tables)) for tap in range(count))
        return reduce(Tensor.__add__, terms)
    return term(*tables).sum([axis])


def _counted(first: Tensor, count: Index) -> Tensor:
    return first + first.builder.iota(count).along(0, 2)


def _block_sums(x: Tensor, counts: Sequence[Index]) -> Tensor:
    """Returns the sums of blocks of these sizes along the last axes."""
    pairs = zip(x.shape[-len(counts) :], counts, strict=True)
    blocks = windows(x, [Axis(length, n, estimate(n), 1, 0, 0) for length, n in pairs])
    return reduce_taps([blocks], len(counts), reductions.Sum, ew.Add)


@dataclass(frozen=True)
class Interpolation:
    """The resizing of one axis. Its coordinates are rounded as torch's kernels round them."""

    old: Index
    new: Index
    mode: str
    align_corners: bool = False
    scale: float | None = None
    """The factor that the user gave, which may not be quite `new / old`."""

    @property
    def is_nearest(self) -> bool:
        return _TAPS[self.mode] == 1

    @property
    def repeats(self) -> int | None:
        """How often each element appears, if taking the nearest just repeats them all."""
        count = exact_quotient(self.new, self.old)
        if not self.is_nearest or not isinstance(count, int) or self.scale not in (None, count):
            return None
        if count.bit_count() == 1:
            return count
        if not isinstance(self.new, int):
            return None
        at = np.arange(self.new)
        rounded = ((at + self._offset) * np.float64(np.float32(1 / count))).astype(np.float32)
        return count if np.array_equal(np.floor(rounded), at // count) else None

    @property
    def _offset(self) -> float:
        """Where in an element its coordinate is taken."""
        return 0 if self.align_corners or self.mode == "nearest" else 0.5

    def _step(self, builder: GraphBuilder, dtype: DType) -> Tensor:
        old, new = (builder.fill(length, dtype) for length in (self.old, self.new))
        if self.align_corners:
            return select(new > 1, (old - 1) / (new - 1), 0)
        step = old / new if self.scale is None else old.like(1 / self.scale)
        return select(old.equals(new), 1, step) if self.mode == "linear" else step

    def taps(self, at: Tensor, dtype: DType) -> list[tuple[Tensor, Tensor | None]]:
        """Returns the position and weight of each element that the results at `at` read."""
        dtype, last = F32 if self.is_nearest else dtype, self.old - 1
        # In float64 this rounds once, as a fused multiply-add does.
        source = self._step(at.builder, dtype).cast(F64) * (at.cast(F64) + self._offset)
        source = (source if self.is_nearest else source - self._offset).cast(dtype)
        source = source.apply(ew.Maximum, 0) if self.mode == "linear" else source
        below = source.apply(ew.Floor).apply(ew.Minimum, last)
        position, part = below.cast(I64), clipped(source - below, 0, 1)
        if self.is_nearest:
            return [(position, None)]
        if self.mode == "linear":
            is_copy = at.like(self.old).equals(self.new)
            following = select(is_copy, position, (position + 1).apply(ew.Minimum, last))
            return [(position, 1 - part), (following, part)]
        return [
            (clipped(position + n, 0, last), filter_weight(part - n, self.mode))
            for n in range(-1, 3)
        ]

    def apply(self, x: Tensor, axis: int) -> Tensor:
        if count := self.repeats:
            return repeated(x, axis, count)
        return weighted_taps(x, axis, self.taps(x.builder.iota(self.new), x.dtype))

    def _ratio(self) -> float | None:
        """Returns the most results for each element, if that is the same in every call."""
        ends = int(self.align_corners)
        old, new = self.old - ends, self.new - ends
        if self.scale is not None and not self.align_corners:
            may_copy = self.mode == "linear" and (old == new or not isinstance(new - old, int))
            return max(self.scale, 1) if may_copy else self.scale
        if isinstance(old, int) and isinstance(new, int):
            return new / old if old else None
        return whole if isinstance(whole := exact_quotient(new, old), int) else None

    def _most_readers(self) -> Index:
        """Returns a bound on the number of results that read one element."""
        taps, new = _TAPS[self.mode], self.new
        # Results that lie before the first element read the second too, with a weight of 0.
        is_clamped = self.mode == "linear" and not self.align_corners
        if (ratio := self._ratio()) is None:
            old = maximum(self.old - self.align_corners, 1)
            return minimum(ceildiv((2 * taps + is_clamped) * new, 2 * old) + 2, new)
        span = taps * ratio + is_clamped * max(ratio - 1, 0) / 2
        if math.frexp(ratio)[0] != 0.5:  # Only a power of two makes the coordinates exact.
            span += (new + 1) * _ROUNDING if isinstance(new, int) else 1
        return max(math.ceil(span), 1)

    def _first_readers(self, builder: GraphBuilder, dtype: DType) -> Tensor:
        """Returns the first result that reads each element, or else that reads a later one."""
        element, step = builder.iota(self.old), self._step(builder, F64)
        source = (
            element.cast(F64) - _TAPS[self.mode] // 2 + (0 if self.is_nearest else self._offset)
        )
        guess = select(step > 0, source / step - self._offset, 0).apply(ew.Floor)
        guess = (guess.cast(I64) - 1).apply(ew.Maximum, 0)
        # Rounding may move it by one, so the guess is early, and the results that fall short count.
        furthest, _ = self.taps(_counted(guess, 3), dtype)[-1]
        return guess + (furthest < element).cast(I64).sum([0])

    def gradient(self, dy: Tensor, axis: int) -> Tensor:
        builder, dtype = dy.builder, dy.dtype
        at = _counted(self._first_readers(builder, dtype), self._most_readers())
        hits = [(read.equals(builder.iota(self.old)), w) for read, w in self.taps(at, dtype)]
        is_read = reduce(operator.or_, (hit for hit, _ in hits)) & (at < self.new)
        weights = [select(hit, weight, 0) for hit, weight in hits if weight is not None]
        return _band(dy, axis, at, is_read, reduce(operator.add, weights) if weights else None)


def _shrinking_first(
    filters: Sequence[Interpolation], rank: int
) -> list[tuple[int, Interpolation]]:
    """Returns the last axes with their filters, in the order in which to resize them.

    The innermost axis may gather single elements, so it goes when there are the fewest rows.
    """
    axes = list(enumerate(filters, rank - len(filters)))
    shrinking = [(axis, each) for axis, each in axes if estimate(each.new) < estimate(each.old)]
    return shrinking + [pair for pair in reversed(axes) if pair not in shrinking]


def interpolate(x: Tensor, filters: Sequence[Interpolation]) -> Tensor:
    """Returns x with its last axes resized."""
    for axis, each in _shrinking_first(filters, x.rank):
        x = each.apply(x, axis)
    return x


def interpolate_gradient(dy: Tensor, filters: Sequence[Interpolation]) -> Tensor:
    """Returns the gradient of `interpolate`. No axis of dy may be longer than `LONGEST_AXIS`."""
    counts = [each.repeats or 0 for each in filters]
    if all(counts):
        return _block_sums(dy, counts)
    for axis, each in reversed(_shrinking_first(filters, dy.rank)):
        dy = each.gradient(dy, axis)
    return dy


def _overlapping(x: Tensor, axis: int, length: Index) -> Tensor:
    """Returns, for each of `length` equal parts of the axis, the sum of the elements it touches."""
    old = x.shape[axis]
    start, stop = _ends(x.builder, old, length)
    count = ceildiv(old, length) + 1
    if isinstance(old, int) and isinstance(length, int):
        count = ceildiv(old + length - math.gcd(old, length), length)
    at = _counted(start, count)
    return _band(x, axis, at, at < stop, None)


def _ends(builder: GraphBuilder, old: Operand, new: Index) -> tuple[Tensor, Tensor]:
    """Returns the first element that each of `new` equal parts touches, and that after its last."""
    at = builder.iota(new)
    return (at * old).apply(ew.FloorDiv, new), ((at + 1) * old + (new - 1)).apply(ew.FloorDiv, new)


def _over_areas(y: Tensor, lengths: Sequence[Index]) -> Tensor:
    """Divides each result of an adaptive pool by the size of its window."""
    area = y.builder.fill(1, I64)
    for axis, old in enumerate(lengths, y.rank - len(lengths)):
        start, stop = _ends(y.builder, old, y.shape[axis])
        area = area * (stop - start).along(axis, y.rank)
    return y / area.cast(y.dtype)


def adaptive_mean(x: Tensor, lengths: Sequence[Index]) -> Tensor:
    """Returns the means of windows that cut the last axes into these numbers of equal parts."""
    first, y = x.rank - len(lengths), x
    counts = [*map(exact_quotient, x.shape[first:], lengths)]
    if None not in counts:
        sizes = [n for pair in zip(lengths, counts, strict=True) for n in pair if n is not None]
        tiles = x.reshape((*x.shape[:first], *sizes))
        return tiles.reduce(Mean, range(first + 1, tiles.rank, 2), keepdims=False)
    for axis, length in enumerate(lengths, first):
        y = y if length == y.shape[axis] else _overlapping(y, axis, length)
    return _over_areas(y, x.shape[first:])


def adaptive_mean_gradient(dy: Tensor, lengths: Sequence[Index]) -> Tensor:
    """Returns the gradient of `adaptive_mean`, whose operand had these lengths."""
    dx = _over_areas(dy, lengths)
    for axis, length in reversed(list(enumerate(lengths, dy.rank - len(lengths)))):
        count = exact_quotient(length, dy.shape[axis])
        dx = _overlapping(dx, axis, length) if count is None else repeated(dx, axis, count)
    return dx
