"""Convolutions and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

from fusec.dialects.function import estimate
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import UpdateSlice
from fusec.dialects.graph.storage import Copy
from fusec.dialects.nn.convolution import Conv, ConvTranspose, is_stencil
from fusec.dialects.nn.windowed import Axis, padded, params_of, windows
from fusec.frontends.torch.ops.registry import Site, converts, require


def each_axis(values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """torch lets one value stand for all."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def _axes(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[Axis]:
    stride, padding, dilation = (each_axis(v, x.rank - 2) for v in (stride, padding, dilation))
    return list(map(Axis, x.shape[2:], weight.shape[2:], stride, dilation, padding, padding))


def _convolved(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    return x.widen().apply(Conv, weight.widen(), groups=groups, **params_of(axes))


@converts("convolution")
def convolution(site: Site, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, is_transposed, _, groups = rest
    require(not is_transposed, "it is transposed")
    y = _convolved(x, weight, _axes(x, weight, stride, padding, dilation), groups)
    return y if bias is None else y + bias.cast(y.dtype).along(1, y.rank)


def _spread(dy: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """For a few depthwise taps: each one's share of dy is added where that tap reads."""
    channels_last = (0, *range(2, dy.rank), 1)
    filters = weight.transpose([1, 0, *range(2, dy.rank)]).apply(Copy, order=channels_last)
    zeros = dy.builder.fill(0, dy.dtype, (*dy.shape[:2], *(axis.padded for axis in axes)))
    total, steps = zeros, (1, 1, *(axis.stride for axis in axes))
    for tap in itertools.product(*(range(estimate(axis.size)) for axis in axes)):
        share = dy * filters.slice((0, 0, *tap), (1, dy.shape[1], *(1,) * len(axes)))
        start = (0, 0, *(at * axis.dilation for at, axis in zip(tap, axes, strict=True)))
        total = total + zeros.apply(UpdateSlice, share, start=start, step=steps)
    start, space = zip(*((axis.before, axis.length) for axis in axes), strict=True)
    # It is stored, since each of its readers would otherwise test every tap again.
    return total.slice((0, 0, *start), (*dy.shape[:2], *space)).apply(Copy, order=channels_last)


def _input_gradient(dy: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    if all(a.stride == 1 and isinstance(a.span, int) and a.span > a.before for a in axes):  # type: ignore[operator]
        outputs, each, *window = weight.shape
        turned = weight.reshape((groups, outputs // groups, each, *window))
        turned = turned.transpose([0, 2, 1, *range(3, turned.rank)])
        turned = turned.reshape((groups * each, outputs // groups, *window))
        turned = turned.apply(Flip, axes=tuple(range(2, turned.rank)))
        axes = [
            a._replace(length=length, before=a.span - 1 - a.before, after=a.span - 1 - a.after)
            for a, length in zip(axes, dy.shape[2:], strict=True)
        ]
        return _convolved(dy, turned, axes, groups)
    if is_stencil(weight, groups):
        return _spread(dy.widen(), weight.widen(), axes)
    axes = [
        axis._replace(after=(count - 1) * axis.stride + axis.span - axis.before - axis.length)
        for axis, count in zip(axes, dy.shape[2:], strict=True)
    ]
    return dy.apply(ConvTranspose, weight, groups=groups, **params_of(axes))


def _weight_gradient(dy: Tensor, x: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Sums over the batch and space, for `[groups, *window, channels, outputs]`."""
    count, (batch, outputs, *space), each = len(axes), dy.shape, x.shape[1] // groups
    window = [axis.size for axis in axes]
    patches = windows(padded(x, axes, 0), axes).reshape((batch, groups, each, 1, *space, *window))
    pixels = range(4, 4 + count)
    patches = patches.transpose([1, *range(4 + count, patches.rank), 2, 3, 0, *pixels])
    slopes = dy.reshape((batch, groups, outputs // groups, *space))
    slopes = slopes.transpose([1, 2, 0, *range(3, slopes.rank)])
    slopes = slopes.reshape((groups, *(1,) * (count + 1), *slopes.shape[1:]))
    totals = patches.apply(Contract, slopes, axes=tuple(range(3 + count, patches.rank)))
    totals = totals.transpose([0, count + 2, count + 1, *range(1, count + 1)])
    return totals.reshape((outputs, each, *window))


@converts("convolution_backward")
def convolution_backward(
    site: Site, dy: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor | None]:
    _, stride, padding, dilation, is_transposed, _, groups, wanted = rest
    require(not is_transposed, "it is transposed")
    axes = _axes(x, weight, stride, padding, dilation)
    return [
        _input_gradient(dy, weight, axes, groups) if wanted[0] else None,
        _weight_gradient(dy.widen(), x.widen(), axes, groups) if wanted[1] else None,
        None,
    ]
