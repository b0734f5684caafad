"""The gradients of a convolution, which are convolutions and contractions themselves."""

import itertools
from collections.abc import Sequence

from fusec.dialects.function import estimate
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import UpdateSlice
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Indices
from fusec.dialects.nn.convolution import Conv, Convolving, ConvTranspose, is_stencil
from fusec.dialects.nn.windowed import (
    Axis,
    WindowedGrad,
    channels_last,
    padded,
    params_of,
    respelt,
    windows,
)
from fusec.dialects.tensors import Spec


class ConvGrad(WindowedGrad, Convolving):
    arity = 3


def _transposed_stencil(dy: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """Adds each of a few depthwise taps' share of dy where that tap reads."""
    order = channels_last(dy.rank)
    filters = weight.transpose([1, 0, *range(2, dy.rank)]).apply(Copy, order=order)
    zeros = dy.builder.fill(0, dy.dtype, (*dy.shape[:2], *(axis.padded for axis in axes)))
    total, steps = zeros, (1, 1, *(axis.stride for axis in axes))
    for tap in itertools.product(*(range(estimate(axis.size)) for axis in axes)):
        share = dy * filters.slice((0, 0, *tap), (1, dy.shape[1], *(1,) * len(axes)))
        start = (0, 0, *(at * axis.dilation for at, axis in zip(tap, axes, strict=True)))
        total = total + zeros.apply(UpdateSlice, share, start=start, step=steps)
    start, space = zip(*((axis.before, axis.length) for axis in axes), strict=True)
    # It is stored, since each of its readers would otherwise test every tap again.
    return total.slice((0, 0, *start), (*dy.shape[:2], *space)).apply(Copy, order=order)


def _is_reversible(axis: Axis) -> bool:
    """Returns whether the gradient along the axis is a convolution with the flipped window."""
    margins = axis.span - 1 - axis.before, axis.span - 1 - axis.after
    return axis.stride == 1 and all(isinstance(each, int) and each >= 0 for each in margins)


class ConvInputGrad(ConvGrad):
    """`(dy, x, weight)` gives the gradient of `nn.conv`'s x, of which it needs only the shape."""

    name = "nn.conv_input_grad"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_gradient()
        return operands[1:2]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, weight = operands
        dy, weight, axes = dy.widen(), weight.widen(), self.axes
        if all(map(_is_reversible, axes)):
            dx = self._with_flipped_window(dy, weight)
        elif is_stencil(weight.shape, self.groups):
            dx = _transposed_stencil(dy, weight, axes)
        else:
            cut = [
                a._replace(after=(count - 1) * a.stride + a.span - a.before - a.length)
                for a, count in zip(axes, dy.shape[2:], strict=True)
            ]
            dx = dy.apply(ConvTranspose, weight, groups=self.groups, **params_of(cut))
        return [respelt(dx, x.shape).cast(x.dtype)]

    def _with_flipped_window(self, dy: Tensor, weight: Tensor) -> Tensor:
        (outputs, each, *window), groups = weight.shape, self.groups
        flipped = weight.reshape((groups, outputs // groups, each, *window))
        flipped = flipped.transpose([0, 2, 1, *range(3, flipped.rank)])
        flipped = flipped.reshape((groups * each, outputs // groups, *window))
        flipped = flipped.apply(Flip, axes=tuple(range(2, flipped.rank)))
        axes = [
            a._replace(before=a.span - 1 - a.before, after=a.span - 1 - a.after) for a in self.axes
        ]
        return dy.apply(Conv, flipped, groups=groups, **params_of(axes))


class ConvWeightGrad(ConvGrad):
    """`(dy, x, weight)` gives the gradient of `nn.conv`'s weight, and needs only its shape."""

    name = "nn.conv_weight_grad"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_gradient()
        return operands[2:]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        """Sums over the batch and space, for `[groups, *window, channels, outputs]`."""
        dy, x, weight = operands
        dy, axes, groups = respelt(dy.widen(), self.forward_spec().shape), self.axes, self.groups
        count, (batch, outputs, *space), each = len(axes), dy.shape, weight.shape[1]
        shape: Indices = (batch, groups, each, 1, *space, *self.window)
        patches = windows(padded(x.widen(), axes, 0), axes).reshape(shape)
        pixels = range(4, 4 + count)
        patches = patches.transpose([1, *range(4 + count, patches.rank), 2, 3, 0, *pixels])
        slopes = dy.reshape((batch, groups, outputs // groups, *space))
        slopes = slopes.transpose([1, 2, 0, *range(3, slopes.rank)])
        slopes = slopes.reshape((groups, *(1,) * (count + 1), *slopes.shape[1:]))
        totals = patches.apply(Contract, slopes, axes=tuple(range(3 + count, patches.rank)))
        totals = totals.transpose([0, count + 2, count + 1, *range(1, count + 1)])
        return [totals.reshape(weight.shape).cast(weight.dtype)]


OPS = (ConvInputGrad, ConvWeightGrad)
