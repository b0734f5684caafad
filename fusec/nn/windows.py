"""Convolutions and pools, on arrays of `[batch, channels, *space]` in any layout."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.nn import convolution, pools
from fusec.dialects.nn.convolution_gradients import ConvInputGrad, ConvWeightGrad
from fusec.dialects.nn.pool_gradients import AvgPoolGrad, MaxPoolGrad
from fusec.dialects.nn.windowed import per_axis
from fusec.frontends.numpy.ops import fix_length

PerAxis = int | Sequence[int]
"""A number for each axis of space, or one for all."""
Padding = int | Sequence[int | Sequence[int]]
"""As PerAxis, but an axis may have a pair: before, and after."""


def _per_axis(name: str, value: Any, count: int) -> tuple[int, ...]:
    items = list(value) if isinstance(value, Sequence) else [value]
    try:
        numbers = tuple(map(operator.index, per_axis(items, count)))
    except TypeError:
        numbers = ()
    if len(numbers) != count:
        raise FusecError(f"{name} must be an integer, or {count} of them, not {value!r}")
    return numbers


def _space_axes(x: Any) -> int:
    if np.ndim(x) < 3:
        raise FusecError(f"x must be [batch, channels, *space], but has {np.ndim(x)} axes")
    return np.ndim(x) - 2


def _sides(padding: Any, count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(padding, str) or not isinstance(padding, Sequence):
        padding = _per_axis("padding", padding, count)
    pairs = [_per_axis("an axis's padding", each, 2) for each in padding]
    before, after = (_per_axis("padding", [pair[side] for pair in pairs], count) for side in (0, 1))
    if any(width < 0 for width in (*before, *after)):
        raise FusecError(f"padding cannot be negative, but is {padding!r}")
    return before, after


def _layer_operands(x: Any, weight: Any, bias: Any) -> list[Any]:
    """Returns a convolution's operands.

    The trace is specialised to the weight's shape, since the schedule is made for it.
    """
    if np.ndim(weight) != _space_axes(x) + 2:
        raise FusecError(f"the weight has {np.ndim(weight)} axes, but x has {np.ndim(x)}")
    operands = [x, weight] if bias is None else [x, weight, bias]
    fix_length(x, 1)
    for each in operands[1:]:
        for axis in range(np.ndim(each)):
            fix_length(each, axis)
    return operands


def _same_padding(weight: Any, stride: tuple[int, ...], dilation: tuple[int, ...]) -> Padding:
    if set(stride) != {1}:
        raise FusecError(f"padding='same' needs a stride of 1, not {list(stride)}")
    window = map(operator.index, np.shape(weight)[2:])
    totals = (max(size - 1, 0) * step for size, step in zip(window, dilation, strict=True))
    return [(total // 2, total - total // 2) for total in totals]


def _conv_params(
    weight: Any, stride: PerAxis, padding: Padding | str, dilation: PerAxis, groups: int
) -> dict[str, Any]:
    count = np.ndim(weight) - 2
    stride, dilation = _per_axis("stride", stride, count), _per_axis("dilation", dilation, count)
    if isinstance(padding, str) and padding in ("same", "valid"):
        padding = _same_padding(weight, stride, dilation) if padding == "same" else 0
    before, after = _sides(padding, count)
    params = {"stride": stride, "dilation": dilation, "before": before, "after": after}
    return {"groups": _per_axis("groups", groups, 1)[0], **params}


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Returns the convolution of x with a weight of `[outputs, channels / groups, *window]`.

    `padding` may be "same" or "valid".
    """
    operands = _layer_operands(x, weight, bias)
    params = _conv_params(weight, stride, padding, dilation, groups)
    return apply(convolution.Conv, *operands, **params)


def conv_grad(
    dy: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> tuple[Array, Array]:
    """Returns `(dx, dweight)`. The bias's gradient is `bias_add_grad(dy)`."""
    operands = dy, *_layer_operands(x, weight, None)
    params = _conv_params(weight, stride, padding, dilation, groups)
    return apply(ConvInputGrad, *operands, **params), apply(ConvWeightGrad, *operands, **params)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """Returns the gradient of `conv` with respect to x.

    The weight is `[channels, outputs / groups, ...]`.
    `padding` is cut off both ends of the result, and `output_padding` is added to its far end.
    """
    count, operands = _space_axes(x), _layer_operands(x, weight, bias)
    before, after = _sides(padding, count)
    added = _per_axis("output_padding", output_padding, count)
    if min(added) < 0:
        raise FusecError(f"output_padding cannot be negative, but is {output_padding!r}")
    return apply(
        convolution.ConvTranspose,
        *operands,
        stride=_per_axis("stride", stride, count),
        dilation=_per_axis("dilation", dilation, count),
        before=before,
        after=tuple(map(operator.sub, after, added)),
        groups=_per_axis("groups", groups, 1)[0],
    )


def _pool_params(
    x: Any, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil: bool
) -> dict[str, Any]:
    count = _space_axes(x)
    before, after = _sides(padding, count)
    size = _per_axis("kernel_size", size, count)
    stride = size if stride is None else _per_axis("stride", stride, count)
    steps = {"stride": stride, "dilation": _per_axis("dilation", dilation, count)}
    return {"size": size, **steps, "before": before, "after": after, "ceil": bool(ceil)}


def max_pool(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """Returns the greatest element of each window, or NaN if there is one."""
    params = _pool_params(x, kernel_size, stride, padding, dilation, ceil_mode)
    return apply(pools.MaxPool, x, **params)


def max_pool_grad(
    dy: Any,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """Returns x's gradient. Each window's goes to its first maximum, or its first NaN."""
    params = _pool_params(x, kernel_size, stride, padding, dilation, ceil_mode)
    return apply(MaxPoolGrad, dy, x, **params)


def avg_pool(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """Returns the mean of each window. Without a `stride`, windows lie side by side."""
    params = _pool_params(x, kernel_size, stride, padding, 1, ceil_mode)
    return apply(pools.AvgPool, x, counts_padding=bool(count_include_pad), **params)


def avg_pool_grad(
    dy: Any,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """Returns x's gradient, for which only the shape of x is read."""
    params = _pool_params(x, kernel_size, stride, padding, 1, ceil_mode)
    return apply(AvgPoolGrad, dy, x, counts_padding=bool(count_include_pad), **params)
