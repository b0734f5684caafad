"""Resizing and grid sampling."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from fusec.dialects.dtypes import BOOL, F32, F64, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import repeated, taken
from fusec.dialects.index import Expr, Index, exact_quotient
from fusec.dialects.nn.resampling import Stretch, grid_sampled, interpolated, nearest, repeat_count
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import converts

BY_DIRECTION = "by_direction"
"""The rounding before opset 11: up along an axis that shrinks, and down along any other."""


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


def _stretches(
    c: Context,
    x: Tensor,
    axes: Sequence[int],
    roi: Sequence[float],
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
) -> list[Stretch]:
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
    return [Stretch(axis, old, new, *ratio, window) for axis, old, new, ratio, window in found]


def _keeps_shape(c: Context, stretches: Sequence[Stretch]) -> Tensor | None:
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
        at = s.coordinates(c.builder, how, F64 if y.dtype is F64 and mode != "nearest" else F32)
        at = at if is_same is None else select(is_same, c.iota(s.new, at.dtype), at)
        is_outside = is_outside | ((at < 0) | (at > s.old - 1)).along(s.axis, x.rank)
        if s.old == 0 or c.sizes.is_bound(s.old):
            c.require(s.old - c.sizes.minimum(s.new, 1), "an empty axis cannot be made longer")
        if mode != "nearest":
            y = c.nonempty(y, s.axis)
            shrink = min(_number(c, s.above) / _number(c, s.below), 1) if antialias else 1
            y = interpolated(
                y, s, at.cast(F64), mode, cubic_coeff_a, shrink, bool(exclude_outside), c.table
            )
        elif count := repeat_count(s, how, rounding):
            y = repeated(y, s.axis, count)
        else:
            positions = c.table(nearest(at, rounding).cast(I64))
            y = taken(c.nonempty(y, s.axis), s.axis, positions, clamp=True)
    y = select(is_outside, extrapolation_value, y) if crops else y
    if y.dtype.is_float and not x.dtype.is_float:
        y = clipped(y.apply(ew.Round), *x.dtype.limits)
    return y.cast(x.dtype)


def _number(c: Context, size: Index | float) -> float:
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
