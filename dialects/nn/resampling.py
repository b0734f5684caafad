"""Resizing and sampling. An element of the result is a weighted sum of a few gathered ones."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from fusec.dialects.dtypes import F64, I64, DType
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import GraphBuilder, Operand, Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import picked, taken
from fusec.dialects.index import Index
from fusec.dialects.limits import require_within

TIE = 1e-6
"""The distance from a half within which a coordinate is taken to be a tie."""
_REACH = {"linear": 1, "cubic": 2}
MOST_TAPS = 4096
"""The most taps in a filter. Each is a few ops."""


def filter_weight(distance: Tensor, mode: str, a: float = -0.75) -> Tensor:
    """Returns the filter's weight at a distance: a triangle, or Keys' cubic."""
    d = abs(distance)
    if mode == "linear":
        return (1 - d).apply(ew.Maximum, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return select(d < 1, near, select(d < 2, far, 0))


@dataclass(frozen=True)
class Stretch:
    """The resizing of one axis. Its scale is `above / below`."""

    axis: int
    old: Index
    new: Index
    above: Operand
    below: Index
    roi: tuple[Operand, Operand]

    def coordinates(self, builder: GraphBuilder, mode: str, dtype: DType) -> Tensor:
        """Returns where each new element lies among the old.

        Rounding decides which element is nearest, so the order of the steps is onnxruntime's.
        """
        at = builder.iota(self.new, dtype)
        old, new = at.like(self.old), at.like(self.new)
        last, scale = old - 1, at.like(self.above).cast(dtype) / at.like(self.below)
        if mode == "align_corners":
            return select(new > 1, at * last / (new - 1), 0)
        if mode == "tf_crop_and_resize":
            start, end = (at.like(each).cast(dtype) for each in self.roi)
            spread = start * last + at * (end - start) * last / (new - 1)
            return select(new > 1, spread, (start + end) * 0.5 * last)
        if mode == "asymmetric":
            return at / scale
        if mode == "tf_half_pixel_for_nn":
            return select(scale.equals(1), at, (at + 0.5) / scale)
        if mode == "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (scale * old))
            return (offset.cast(F64) + (at.cast(F64) + 0.5) / scale.cast(F64) - 0.5).cast(dtype)
        centers = (at + 0.5) / scale - 0.5
        if mode == "pytorch_half_pixel":
            return select(new > 1, centers, 0)
        return {"half_pixel": centers}[mode]


def repeat_count(s: Stretch, transformation: str, rounding: str) -> int | None:
    """Returns how often each element appears, if taking the nearest just repeats them all."""
    is_plain = transformation == "asymmetric" and rounding == "floor"
    is_plain |= transformation == "half_pixel" and rounding.startswith("round")
    count = s.new // s.old
    is_whole = isinstance(count, int) and s.new == count * s.old and s.above == count * s.below
    return count if is_plain and is_whole and isinstance(count, int) else None


def nearest(at: Tensor, rounding: str) -> Tensor:
    """Returns the coordinates, rounded to whole numbers."""
    if rounding in ("floor", "ceil"):
        return at.apply(ew.BY_NAME[rounding])
    below = at.apply(ew.Floor)
    excess = at - below - 0.5
    is_above = {"round_prefer_floor": excess > TIE, "round_prefer_ceil": ~(excess < -TIE)}[rounding]
    return select(is_above, below + 1, below)


def interpolated(
    x: Tensor,
    s: Stretch,
    at: Tensor,
    mode: str,
    a: float,
    shrink: float,
    inside: bool,
    folded: Callable[[Tensor], Tensor],
) -> Tensor:
    """Returns x, interpolated along one axis.

    With `shrink` below 1 the filter is widened, and with `inside` it ends at the edges. `folded`
    may replace the positions and weights of a tap with constants.
    """
    reach = math.ceil(_REACH[mode] / shrink)
    require_within(2 * reach, MOST_TAPS, "the width of the filter")
    taps = [at.apply(ew.Floor) + offset for offset in range(1 - reach, reach + 1)]
    weights = [filter_weight((tap - at) * shrink, mode, a) for tap in taps]
    if inside:
        weights = [
            select((t < 0) | (t > s.old - 1), 0, w) for t, w in zip(taps, weights, strict=True)
        ]
    total = reduce(operator.add, weights)
    pairs = zip(taps, weights, strict=True)
    tables = ((folded(tap.cast(I64)), folded((w / total).cast(x.dtype))) for tap, w in pairs)
    return weighted_taps(x, s.axis, tables)


def weighted_taps(x: Tensor, axis: int, taps: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    """Returns the sum of x at each vector of positions along the axis, times any weights."""

    def term(positions: Tensor, weights: Tensor | None) -> Tensor:
        values = taken(x, axis, positions, clamp=True)
        return values if weights is None else values * weights.along(axis, x.rank)

    return reduce(Tensor.__add__, itertools.starmap(term, taps))


def _reflected(at: Tensor, length: Index, align_corners: bool) -> Tensor:
    """Returns the coordinates, folded back into the axis at its ends."""
    margin = 0 if align_corners else 0.5
    span = at.like(length - 1) + 2 * margin
    folded = span - abs((at + margin).apply(ew.Remainder, 2 * span) - span)
    return select(span > 0, folded - margin, 0)


def grid_sampled(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    """Returns the images x, sampled at the coordinates in `grid`, which run from -1 to 1.

    `padding_mode` says what lies outside an image: "zeros", its "border", or its "reflection".
    """
    count = x.rank - 2
    require_within((2 * _REACH.get(mode, 0)) ** count, MOST_TAPS, "the number of neighbours")

    def taps(axis: int) -> list[tuple[Tensor, Tensor]]:
        length = x.shape[2 + axis]
        unit = picked(grid.widen(), grid.rank - 1, count - 1 - axis) + 1
        at = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if padding_mode == "reflection" and mode == "nearest":
            at = _reflected(at, length, align_corners)
        if mode == "nearest":
            found = [(at.apply(ew.Round), at.like(1))]
        else:
            near = (at.apply(ew.Floor) + n for n in range(1 - _REACH[mode], _REACH[mode] + 1))
            found = [(tap, filter_weight(tap - at, mode)) for tap in near]
        if padding_mode == "reflection":
            return [(_reflected(tap, length, align_corners), weight) for tap, weight in found]
        return found

    pixels = x.transpose([0, *range(2, x.rank), 1]).cast(
        x.dtype.working if x.dtype.is_float else F64
    )
    sample = x.builder.iota(x.shape[0]).along(0, grid.rank - 1)

    def term(corner: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        places = [tap for tap, _ in corner]
        kept = [clipped(tap, 0, n - 1) for tap, n in zip(places, x.shape[2:], strict=True)]
        values = pixels.apply(Gather, sample, *(tap.cast(I64) for tap in kept), clamp=True)
        if padding_mode == "zeros":
            is_inside = reduce(Tensor.__and__, map(Tensor.equals, places, kept))
            values = select(is_inside.reshape((*is_inside.shape, 1)), values, 0)
        weight = reduce(Tensor.__mul__, (weight for _, weight in corner)).cast(values.dtype)
        return values * weight.reshape((*weight.shape, 1))

    y = reduce(Tensor.__add__, map(term, itertools.product(*map(taps, range(count)))))
    return y.transpose([0, x.rank - 1, *range(1, x.rank - 1)]).cast(x.dtype)
