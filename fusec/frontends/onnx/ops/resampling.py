"""Interpolation. An element of the result is a weighted sum of a few that are gathered."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fusec.dialects.dtypes import BOOL, F32, F64, I64, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import picked, repeated, taken
from fusec.dialects.index import Expr, Index, exact_quotient
from fusec.dialects.limits import require_within
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.elementwise import clipped
from fusec.frontends.onnx.ops.registry import converts

TIE = 1e-6
"""The distance from a half within which onnxruntime takes a coordinate to be a tie."""
BY_DIRECTION = "by_direction"
"""The rounding before opset 11: up along an axis that shrinks, and down along any other."""
_REACH = {"linear": 1, "cubic": 2}
MOST_TAPS = 4096
"""The most taps in a filter. Each is a few ops."""


def _weight(distance: Tensor, mode: str, a: float = -0.75) -> Tensor:
    """Returns the filter's weight at a distance: a triangle, or Keys' cubic."""
    d = abs(distance)
    if mode == "linear":
        return (1 - d).apply(ew.Maximum, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return select(d < 1, near, select(d < 2, far, 0))


@dataclass(frozen=True)
class _Stretch:
    """The resizing of one axis. Its scale is `above / below`."""

    axis: int
    old: Index
    new: Index
    above: Index | float
    below: Index
    roi: tuple[float, float]

    def coordinates(self, c: Context, mode: str, dtype: DType) -> Tensor:
        """Returns where each new element lies among the old.

        Rounding decides which element is nearest, so the order of the steps is onnxruntime's.
        """
        at = c.iota(self.new, dtype)
        old, new = at.like(self.old), at.like(self.new)
        last, scale = old - 1, at.like(self.above) / at.like(self.below)
        if mode == "align_corners":
            return select(new > 1, at * last / (new - 1), 0)
        if mode == "tf_crop_and_resize":
            start, end = map(at.like, self.roi)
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


def _nearest(at: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "ceil"):
        return at.apply(ew.BY_NAME[rounding])
    below = at.apply(ew.Floor)
    excess = at - below - 0.5
    is_above = {"round_prefer_floor": excess > TIE, "round_prefer_ceil": ~(excess < -TIE)}[rounding]
    return select(is_above, below + 1, below)


def _scaled_length(c: Context, old: Index, scale: float) -> Index:
    above, below = scale.as_integer_ratio()
    if isinstance(old, Expr) and below <= 64:
        return old * above // below
    if c.sizes.is_bound(old):
        parts = round(1 / scale)
        is_reciprocal = parts > 1 and scale == np.float32(1 / parts) and scale * parts >= 1
        if is_reciprocal and (quotient := exact_quotient(old, parts)) is not None:
            message = "an axis that is resized by this scale is past the limit of 2^24 elements"
            flow.require(c.builder, (1 << 24) - old, message)
            return quotient
        return flow.size_from(c.builder.fill(old, F32) * scale)
    return int(np.float32(scale) * np.float32(c.sizes.fix(old)))


def _repeats(s: _Stretch, transformation: str, rounding: str) -> int | None:
    """Returns how often each element appears, if taking the nearest just repeats them all."""
    is_plain = transformation == "asymmetric" and rounding == "floor"
    is_plain |= transformation == "half_pixel" and rounding.startswith("round")
    count = s.new // s.old
    is_whole = isinstance(count, int) and s.new == count * s.old and s.above == count * s.below
    return count if is_plain and is_whole and isinstance(count, int) else None


def _interpolated(
    c: Context, x: Tensor, s: _Stretch, at: Tensor, mode: str, a: float, shrink: float, inside: bool
) -> Tensor:
    """Returns x, interpolated along one axis.

    With `shrink` below 1 the filter is widened, and with `inside` it ends at the edges.
    """
    reach = math.ceil(_REACH[mode] / shrink)
    require_within(2 * reach, MOST_TAPS, "the width of the filter")
    taps = [at.apply(ew.Floor) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_weight((tap - at) * shrink, mode, a) for tap in taps]
    if inside:
        weights = [
            select((t < 0) | (t > s.old - 1), 0, w) for t, w in zip(taps, weights, strict=True)
        ]
    total = reduce(operator.add, weights)
    terms = (
        taken(x, s.axis, c.table(tap.cast(I64)), clamp=True)
        * c.table((weight / total).cast(x.dtype)).along(s.axis, x.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(Tensor.__add__, terms)


def _stretches(
    c: Context,
    x: Tensor,
    axes: Sequence[int],
    roi: Sequence[float],
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
) -> list[_Stretch]:
    olds = [x.shape[axis] for axis in axes]
    ratios: list[tuple[Index | float, Index]]
    if sizes is not None and sizes.spec.size != 0:
        news = c.indices(sizes)
        ratios = list(zip(news, olds, strict=True))
        if policy != "stretch":
            lengths = np.array([*map(c.sizes.fix, olds)], np.float32)
            each = np.array([*map(c.sizes.fix, news)], np.float32) / lengths
            scale = {"not_larger": min, "not_smaller": max}[policy](each.tolist())
            news = [int(length + 0.5) for length in (lengths * np.float32(scale)).tolist()]
            ratios = [(scale, 1)] * len(olds)
    elif scales is not None and (c.array(scales) > 0).all():
        factors = c.array(scales).tolist()
        news = [_scaled_length(c, old, scale) for old, scale in zip(olds, factors, strict=True)]
        ratios = [(scale, 1) for scale in factors]
    else:
        raise FusecError("needs sizes, or positive scales")
    windows = zip(roi[: len(axes)], roi[len(axes) :], strict=True) if roi else [(0, 1)] * len(axes)
    found = zip(axes, olds, news, ratios, windows, strict=True)
    return [_Stretch(axis, old, new, *ratio, window) for axis, old, new, ratio, window in found]


def _keeps_shape(c: Context, stretches: Sequence[_Stretch]) -> Tensor | None:
    """Returns a flag for whether no scale changes a length, or None if that cannot be so."""
    if not all(isinstance(s.above, float) and s.above < 2 for s in stretches):
        return None
    gaps = [s.new - s.old for s in stretches]
    if any(isinstance(gap, int) and gap for gap in gaps):
        return None
    return reduce(Tensor.__and__, (c.builder.fill(gap, I64).equals(0) for gap in gaps))


@converts("Resize")
def resize(
    c: Context,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    how = coordinate_transformation_mode
    crops = how == "tf_crop_and_resize"
    window = c.array(roi).tolist() if roi is not None and crops else ()
    chosen = normalize_axes(axes or range(x.rank), x.rank)
    y = x if mode == "nearest" else x.widen() if x.dtype.is_float else x.cast(F32)
    is_outside = c.builder.fill(False, BOOL)
    stretches = _stretches(c, x, chosen, window, scales, sizes, keep_aspect_ratio_policy)
    for s in stretches:
        if s.new == s.old and (s.above == s.below or antialias) and s.roi == (0, 1):
            continue
        # onnxruntime copies a tensor that keeps its shape, or with antialiasing, an axis.
        is_same = None if crops else _keeps_shape(c, [s] if antialias else stretches)
        rounding = nearest_mode
        if rounding == BY_DIRECTION:
            rounding = "ceil" if _number(c, s.above) < 1 else "floor"
        at = s.coordinates(c, how, F64 if y.dtype is F64 and mode != "nearest" else F32)
        at = at if is_same is None else select(is_same, c.iota(s.new, at.dtype), at)
        is_outside = is_outside | ((at < 0) | (at > s.old - 1)).along(s.axis, x.rank)
        if mode != "nearest":
            shrink = min(_number(c, s.above) / _number(c, s.below), 1) if antialias else 1
            y = _interpolated(
                c, y, s, at.cast(F64), mode, cubic_coeff_a, shrink, bool(exclude_outside)
            )
        elif count := _repeats(s, how, rounding):
            y = repeated(y, s.axis, count)
        else:
            y = taken(y, s.axis, c.table(_nearest(at, rounding).cast(I64)), clamp=True)
    y = select(is_outside, extrapolation_value, y) if crops else y
    if y.dtype.is_float and not x.dtype.is_float:
        y = clipped(y.apply(ew.Round), *x.dtype.limits)
    return y.cast(x.dtype)


def _number(c: Context, size: Index | float) -> float:
    return size if isinstance(size, float) else c.sizes.fix(size)


def _reflected(at: Tensor, length: Index, align_corners: int) -> Tensor:
    margin = 0 if align_corners else 0.5
    span = at.like(length - 1) + 2 * margin
    folded = span - abs((at + margin).apply(ew.Remainder, 2 * span) - span)
    return select(span > 0, folded - margin, 0)


@converts("GridSample")
def grid_sample(
    c: Context,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode, count = mode.removeprefix("bi"), x.rank - 2
    if padding_mode not in ("zeros", "border", "reflection") or grid.rank != x.rank:
        raise FusecError(f"cannot sample {x.spec} at {grid.spec} with padding {padding_mode!r}")
    require_within((2 * _REACH.get(mode, 0)) ** count, MOST_TAPS, "the number of neighbours")
    c.sizes.match((x.shape[0], count), (grid.shape[0], grid.shape[-1]))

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
            found = [(tap, _weight(tap - at, mode)) for tap in near]
        if padding_mode == "reflection":
            return [(_reflected(tap, length, align_corners), weight) for tap, weight in found]
        return found

    pixels = x.transpose([0, *range(2, x.rank), 1]).cast(
        x.dtype.working if x.dtype.is_float else F64
    )
    sample = c.iota(x.shape[0]).along(0, grid.rank - 1)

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
