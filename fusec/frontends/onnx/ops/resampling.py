"""Resizing and grid sampling."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, F32, F64, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.moves import picked, repeated, taken
from fusec.dialects.index import Index, exact_quotient
from fusec.dialects.nn.resampling import Stretch, grid_sampled, interpolated, nearest, repeat_count
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import converts

BY_DIRECTION = "by_direction"
"""The rounding before opset 11: up along an axis that shrinks, and down along any other."""

Resized = tuple[Index, Operand, Index]
"""An axis's new length, and the numerator and denominator of its scale."""


def _scaled_length(c: Context, old: Index, scale: float | Tensor) -> Index:
    if isinstance(scale, float):
        above, below = scale.as_integer_ratio()
        if isinstance(old, int):
            return int(np.float32(scale) * np.float32(old))
        if below <= 64:
            return old * above // below
        parts = round(1 / scale)
        is_reciprocal = parts > 1 and scale == np.float32(1 / parts) and scale * parts >= 1
        if is_reciprocal and (quotient := exact_quotient(old, parts)) is not None:
            message = "an axis that is resized by this scale is past the limit of 2^24 elements"
            flow.require(c.builder, (1 << 24) - old, message)
            return quotient
    return flow.size_from(c.builder.fill(old, F32) * scale)


def _floats(c: Context, x: Tensor | None, is_static: bool = False) -> list[Any]:
    """Returns a vector's elements: as numbers if they are known, and else as tensors."""
    if x is None:
        return []
    if (values := c.array(x) if is_static else c.numbers(x)) is not None:
        return list(values.tolist())
    return [picked(x, 0, at) for at in range(c.sizes.fix(x.shape[0]))]


def _guesses_unchanged(c: Context, x: Tensor, axis: int, is_unchanged: Tensor) -> bool:
    """Returns whether to take it that data which could resize this axis does not.

    The batch and the channels seldom change, and each resized axis multiplies the work.
    """
    if x.rank < 3 or axis > 1 or not c.sizes.may_guess or c.sizes.is_final:
        return False
    return c.sizes.guess(flow.size_from(is_unchanged) - 1, True, f"these inputs resize axis {axis}")


def _by_scales(c: Context, x: Tensor, axes: Sequence[int], scales: list[Any]) -> list[Resized]:
    if not scales or not all(isinstance(each, Tensor) or each > 0 for each in scales):
        raise FusecError("needs sizes, or positive scales")
    if isinstance(scales[0], Tensor):
        c.check(reduce(Tensor.__and__, (each > 0 for each in scales)), "needs positive scales")
        pairs = zip(axes, scales, strict=True)
        scales = [1.0 if _guesses_unchanged(c, x, a, n.equals(1)) else n for a, n in pairs]
    return [(_scaled_length(c, x.shape[a], n), n, 1) for a, n in zip(axes, scales, strict=True)]


def _by_size(c: Context, x: Tensor, axis: int, new: Index) -> Resized:
    old = x.shape[axis]
    if new != old and c.sizes.is_bound(new):
        new = old if _guesses_unchanged(c, x, axis, c.builder.fill(new, I64).equals(old)) else new
    return new, new, old


def _window(c: Context, x: Tensor, axis: int, start: Any, end: Any) -> tuple[Operand, Operand]:
    if isinstance(start, Tensor) and _guesses_unchanged(
        c, x, axis, start.equals(0) & end.equals(1)
    ):
        return 0, 1
    return start, end


def _in_proportion(
    c: Context, olds: Sequence[Index], news: Sequence[Index], policy: str
) -> list[Resized]:
    """Scales all axes alike, by the least or the greatest of their ratios."""
    lengths = [c.builder.fill(old, F32) for old in olds]
    extreme = {"not_larger": ew.Minimum, "not_smaller": ew.Maximum}[policy]
    ratios = (new / length for new, length in zip(news, lengths, strict=True))
    scale = reduce(lambda a, b: a.apply(extreme, b), ratios)
    rounded = [((length * scale).cast(F64) + 0.5).cast(I64) for length in lengths]
    if (known := c.numbers(scale)) is None:
        return [(flow.size_from(each), scale, 1) for each in rounded]
    return [(c.number(each), known.item(), 1) for each in rounded]


def _keeps_shape(c: Context, stretches: Sequence[Stretch]) -> Tensor | None:
    """Returns a flag for whether no scale changes a length, or None if that cannot be so."""
    scales = (s.above for s in stretches)
    if not all(isinstance(n, Tensor) or (isinstance(n, float) and n < 2) for n in scales):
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
    chosen = normalize_axes(axes or range(x.rank), x.rank)
    y = x if mode == "nearest" else x.widen() if x.dtype.is_float else x.cast(F32)
    is_outside = c.builder.fill(False, BOOL)
    if sizes is None or sizes.spec.size == 0:
        # With antialiasing, the scale decides how many taps the filter has.
        resized = _by_scales(c, x, chosen, _floats(c, scales, is_static=bool(antialias)))
    elif keep_aspect_ratio_policy == "stretch":
        resized = [_by_size(c, x, *pair) for pair in zip(chosen, c.indices(sizes), strict=True)]
    else:
        olds = [x.shape[axis] for axis in chosen]
        resized = _in_proportion(c, olds, c.indices(sizes), keep_aspect_ratio_policy)
    ends = _floats(c, roi if crops else None) or [0] * len(chosen) + [1] * len(chosen)
    found = zip(chosen, resized, ends[: len(chosen)], ends[len(chosen) :], strict=True)
    stretches = [Stretch(a, x.shape[a], *each, _window(c, x, a, *pair)) for a, each, *pair in found]
    is_planar = all(s.above == s.below for s in stretches if s.axis < x.rank - 2)
    # The innermost axis gathers single elements, so its taps go first, before the rows multiply.
    is_inside_out = mode != "nearest" and not any(map(_shrinks, stretches))
    for s in sorted(stretches, key=lambda s: s.axis, reverse=is_inside_out):
        if s.new == s.old and (s.above == s.below or antialias) and s.roi == (0, 1):
            continue
        # onnxruntime copies a tensor that keeps its shape, or with antialiasing, an axis.
        is_same = None if crops else _keeps_shape(c, [s] if antialias else stretches)
        at = s.coordinates(c.builder, how, F64 if y.dtype is F64 and mode != "nearest" else F32)
        at = at if is_same is None else select(is_same, c.iota(s.new, at.dtype), at)
        is_outside = is_outside | ((at < 0) | (at > s.old - 1)).along(s.axis, x.rank)
        if c.may_be_empty(s.old):
            c.require(s.old - c.sizes.minimum(s.new, 1), "an empty axis cannot be made longer")
        if mode == "nearest":
            y = _nearest_elements(c, y, s, at, how, nearest_mode)
            continue
        filled = c.nonempty(y, s.axis)
        shrink = min(_number(c, s.above) / _number(c, s.below), 1) if antialias else 1
        y = interpolated(
            filled, s, at.cast(F64), mode, cubic_coeff_a, shrink, bool(exclude_outside), c.table
        )
        if not (crops or is_planar) and (is_idle := _is_idle(c, s)) is not None:
            # A weight of 0 would still spread an infinity to the next sample or channel.
            y = select(is_idle, taken(filled, s.axis, c.iota(s.new), clamp=True), y)
    y = select(is_outside, extrapolation_value, y) if crops else y
    if y.dtype.is_float and not x.dtype.is_float:
        y = clipped(y.apply(ew.Round), *x.dtype.limits)
    return y.cast(x.dtype)


def _shrinks(s: Stretch) -> bool:
    """Returns whether the axis is likely to get shorter."""
    return estimate(s.new) < estimate(s.old) or (isinstance(s.above, float) and s.above < 1)


def _nearest_elements(
    c: Context, x: Tensor, s: Stretch, at: Tensor, how: str, rounding: str
) -> Tensor:
    if rounding == BY_DIRECTION and not isinstance(s.above, Tensor):
        rounding = "ceil" if _number(c, s.above) < 1 else "floor"
    if count := repeat_count(s, how, rounding):
        return repeated(x, s.axis, count)
    if rounding == BY_DIRECTION:
        at = select(at.like(s.above) < 1, nearest(at, "ceil"), nearest(at, "floor"))
    else:
        at = nearest(at, rounding)
    return taken(c.nonempty(x, s.axis), s.axis, c.table(at.cast(I64)), clamp=True)


def _is_idle(c: Context, s: Stretch) -> Tensor | None:
    """Returns a flag for whether the scale is 1, if only a run tells."""
    if isinstance(s.above, Tensor):
        return s.above.equals(1)
    if isinstance(s.above, float) or isinstance(gap := s.above - s.below, int):
        return None
    return c.builder.fill(gap, I64).equals(0)


def _number(c: Context, size: Operand) -> float:
    if isinstance(size, Tensor):
        return float(c.number(size))
    return size if isinstance(size, float) else c.sizes.fix(size)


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
    c.sizes.match((x.shape[0], count), (grid.shape[0], grid.shape[-1]))

    return grid_sampled(x, grid, mode, padding_mode, bool(align_corners))
