"""Convolutions and pools."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Mean
from fusec.dialects.graph.moves import narrowed, taken
from fusec.dialects.index import Index, Indices, ceildiv, product
from fusec.dialects.nn import columns
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.nn.pools import AvgPool, MaxPool, MaxPoolIndices
from fusec.dialects.nn.windowed import Axis, params_of
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops.registry import converts


def _halves(total: Index, auto_pad: str) -> tuple[Index, Index]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _axes(
    c: Context,
    space: Indices,
    window: Sequence[Index],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Axis]:
    count, auto_pad = len(window), auto_pad or "NOTSET"
    ones, widths = (1,) * count, pads if pads and auto_pad == "NOTSET" else (0,) * 2 * count
    columns = space, window, strides or ones, dilations or ones, widths[:count], widths[count:]
    if any(len(column) != count for column in columns) or min(strides or ones) < 1:
        raise FusecError(f"the window, strides, dilations and pads do not suit {list(space)}")
    axes = list(map(Axis, *columns))
    if auto_pad in ("NOTSET", "VALID"):
        return axes
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise FusecError(f"there is no auto_pad {auto_pad!r}")
    for number, axis in enumerate(axes):
        total = (ceildiv(axis.length, axis.stride) - 1) * axis.stride + axis.span - axis.length
        if not c.sizes.holds(axis.span - axis.stride):
            total = c.sizes.maximum(total, 0)
        before, after = _halves(total, auto_pad)
        axes[number] = axis._replace(before=before, after=after)
    return axes


@converts("Conv")
def conv(
    c: Context,
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    window = [c.sizes.fix(size) for size in weight.shape[2:]]
    c.sizes.unify(x.shape[1], weight.shape[1] * group)
    for each in bias:
        c.sizes.match(each.shape, weight.shape)
    axes = _axes(c, x.shape[2:], window, **geometry)
    return x.apply(Conv, weight, *bias, groups=group, **params_of(axes))


@converts("ConvTranspose")
def conv_transpose(
    c: Context,
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    window = [c.sizes.fix(size) for size in weight.shape[2:]]
    c.sizes.unify(x.shape[1], weight.shape[0])
    axes = _axes(c, x.shape[2:], window, **geometry)
    for number, axis in enumerate(axes):
        extra = output_padding[number] if output_padding else 0
        before, after = (0, 0) if auto_pad == "VALID" else (axis.before, axis.after)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[number - len(axes)] if output_shape else axis.length * axis.stride
            total = (axis.length - 1) * axis.stride + axis.span + extra - wanted
            before, after = _halves(total, auto_pad) if c.sizes.holds(total) else (0, total)
        axes[number] = axis._replace(before=before, after=after - extra)
    filled = reduce(c.nonempty, range(2, x.rank), x)
    y = filled.apply(ConvTranspose, weight, *bias, groups=group, **params_of(axes))
    for number, axis in enumerate(axes, 2):
        excess = (filled.shape[number] - axis.length) * axis.stride
        y = narrowed(y, number, 0, y.shape[number] - excess)
    return y


def _pool_params(
    c: Context, x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **geometry: Any
) -> dict[str, Any]:
    axes = _axes(c, x.shape[2:], kernel_shape, **geometry)
    # With automatic padding, the standard's formulas give the same shape in both modes.
    ceil = bool(ceil_mode) and geometry.get("auto_pad", "") in ("", "NOTSET")
    return {"size": tuple(kernel_shape), "ceil": ceil, **params_of(axes)}


@converts("AveragePool")
def average_pool(c: Context, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    params = _pool_params(c, x, **geometry)
    if count_include_pad and params["ceil"] and "dilation" in params:
        # The standard's tests count what hangs over the end here, and onnxruntime does not.
        raise Unsupported(
            "unsupported ops: dilated AveragePool with ceil_mode and count_include_pad"
        )
    return x.apply(AvgPool, counts_padding=bool(count_include_pad), **params)


def _flat_positions(c: Context, x: Tensor, within: Tensor, is_column_major: bool) -> Tensor:
    """Returns the positions in all of x, given the row-major ones within each channel."""
    space, count = x.shape[2:], product(x.shape[2:])
    if is_column_major:
        renumbered = c.iota(count).reshape(space[::-1]).transpose(range(len(space))[::-1])
        within = taken(renumbered.reshape([count]), 0, within, clamp=True)
    return within + (within.positions(0, I64) * x.shape[1] + within.positions(1, I64)) * count


@converts("MaxPool")
def max_pool(c: Context, x: Tensor, *, storage_order: int = 0, **geometry: Any) -> list[Tensor]:
    y = x.apply(MaxPool, **(params := _pool_params(c, x, **geometry)))
    if c.output_count == 1:
        return [y]
    return [y, _flat_positions(c, x, x.apply(MaxPoolIndices, **params), bool(storage_order))]


def _powers(x: Tensor, p: int) -> Tensor:
    return abs(x.widen()).apply(ew.Pow, p)


@converts("LpPool")
def lp_pool(c: Context, x: Tensor, *, p: int = 2, **geometry: Any) -> Tensor:
    pool = x.apply(AvgPool, **_pool_params(c, x, **geometry)).value.owner
    assert isinstance(pool, AvgPool)
    return pool.pooled(_powers(x, p), pool.axes, 0).apply(ew.Pow, 1 / p).cast(x.dtype)


@converts("GlobalAveragePool")
def global_average_pool(c: Context, x: Tensor) -> Tensor:
    return x.reduce(Mean, range(2, x.rank), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(c: Context, x: Tensor) -> Tensor:
    return x.max(range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(c: Context, x: Tensor, *, p: int = 2) -> Tensor:
    return _powers(x, p).sum(range(2, x.rank), keepdims=True).apply(ew.Pow, 1 / p).cast(x.dtype)


@converts("Col2Im")
def columns_to_image(
    c: Context, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any
) -> Tensor:
    window = c.integers(block_shape)
    axes = _axes(c, tuple(c.indices(image_shape)), window, **geometry)
    c.sizes.unify(x.shape[2], product(axis.windows for axis in axes))
    planes = x.shape[0], c.sizes.divide(x.shape[1], product(window))
    return columns.columns_to_image(x, planes, axes)
