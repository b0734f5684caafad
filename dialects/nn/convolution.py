"""Convolutions over any number of axes. As everywhere in deep learning, they are correlations."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeVar

from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, ceildiv, exact_quotient, maximum, product
from fusec.dialects.nn.windowed import (
    MOST_UNROLLED_TAPS,
    Axis,
    Windowed,
    channels_last,
    padded,
    windows,
)
from fusec.dialects.op import INTEGER, param
from fusec.dialects.tensors import Spec

T = TypeVar("T")
FEW_CHANNELS = 8


class Convolving(Windowed):
    arity: ClassVar[int | range] = range(2, 4)
    groups = param(INTEGER, 1)

    @property
    def window(self) -> Indices:
        return self.forward_operands[1].shape[2:]

    def forward_spec(self) -> Spec:
        space = [axis.windows for axis in self.axes]
        outputs, each, *_ = self.forward_operands[1].shape
        return self.result_spec(each * self.groups, outputs, space)

    def result_spec(self, inputs: Index, outputs: Index, space: Sequence[Index]) -> Spec:
        x, weight, *bias = self.forward_operands
        require_kind(ew.NUMBERS, x, weight, *bias)
        fits = self.groups > 0 and inputs == x.shape[1]
        if not fits or None in (exact_quotient(each, self.groups) for each in (inputs, outputs)):
            raise FusecError(f"the weight {weight} does not suit {x} in {self.groups} groups")
        require_same(Spec((outputs,), x.dtype), *bias)
        return Spec((x.shape[0], outputs, *space), x.dtype)

    def finished(self, y: Tensor, bias: Sequence[Tensor]) -> list[Tensor]:
        for each in bias:
            y = y + each.widen().along(1, y.rank)
        return [y.cast(self.spec.dtype)]


def _needs_channels_last(each: Index, outputs: Index, groups: int) -> bool:
    """Returns whether x must be copied to channels-last.

    A depthwise convolution's channels run across vector lanes. An image's few channels form one
    loop with the taps.
    """
    if each == 1:
        return outputs == groups >= FEW_CHANNELS
    return groups == 1 and estimate(each) < FEW_CHANNELS and estimate(outputs) > 1


def convolved(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Returns the convolution as a contraction, channels-last as the next layer will want it."""
    count = len(axes)
    batch, (outputs, each, *window) = x.shape[0], weight.shape
    space = [axis.windows for axis in axes]
    x = padded(x, axes, 0)
    if _needs_channels_last(each, outputs, groups):
        x = x.apply(Copy, order=channels_last(x.rank))
    patches = windows(x, axes).reshape((batch, groups, 1, each, *space, *window))
    inside = range(4 + count, 4 + 2 * count)
    patches = patches.transpose([0, *range(4, 4 + count), 1, 2, *inside, 3])
    filters = weight.transpose([0, *range(2, 2 + count), 1])
    filters = filters.reshape((*(1,) * (1 + count), groups, outputs // groups, *window, each))
    y = patches.apply(Contract, filters, axes=tuple(range(3 + count, patches.rank)))
    return y.reshape((batch, *space, outputs)).transpose([0, count + 1, *range(1, count + 1)])


def is_stencil(weight_shape: Sequence[Index], groups: int) -> bool:
    """Returns whether the convolution is depthwise, with few enough taps to spell out."""
    outputs, each, *window = weight_shape
    is_small = estimate(product(window)) <= MOST_UNROLLED_TAPS
    return is_small and groups > 1 and (outputs, each) == (groups, 1)


def _depthwise(x: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """Returns a small depthwise convolution as a stencil, which needs no padded copy of x."""
    count, channels = len(axes), x.shape[1]
    filters = weight.transpose([1, 0, *range(2, 2 + count)])
    filters = filters.apply(Copy, order=channels_last(x.rank))
    x = padded(x, axes, 0)
    shape, steps = (*x.shape[:2], *(a.windows for a in axes)), (1, 1, *(a.stride for a in axes))
    terms = (
        x.slice((0, 0, *(at * a.dilation for at, a in zip(tap, axes, strict=True))), shape, steps)
        * filters.slice((0, 0, *tap), (1, channels, *(1,) * count))
        for tap in itertools.product(*(range(estimate(axis.size)) for axis in axes))
    )
    # A sum starts from +0.0.
    return sum(terms, x.like(0))


class Conv(Convolving):
    """`(x, weight[, bias])`, where the weight is `[outputs, channels / groups, *window]`."""

    name = "nn.conv"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [self.forward_spec()]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, weight, *bias = operands
        if is_stencil(weight.shape, self.groups) and self.spec.size != 0:
            return self.finished(_depthwise(x.widen(), weight.widen(), self.axes), bias)
        return self.finished(convolved(x.widen(), weight.widen(), self.axes, self.groups), bias)


class _Phases(NamedTuple):
    """Neighbouring outputs, `width` in each stride, that come from one convolution.

    The first phase has `taps` weights, `step` apart, the last of which is at `last`.
    """

    width: int
    last: int
    taps: int
    step: int
    axis: Axis


def _phases(axis: Axis) -> list[_Phases]:
    """Returns the polyphase decomposition of a transposed convolution along one axis.

    No zero weight is inserted to fill a gap, as it would turn an infinite x into NaN.
    """
    size, stride, dilation = axis.size, axis.stride, axis.dilation
    assert isinstance(size, int)
    common, more = math.gcd(stride, dilation), (size - 1) * dilation // stride
    is_even = dilation == 1 and size % stride == 0
    found: list[_Phases] = []
    for phase in range(1 if is_even else stride):
        taps = [tap for tap in range(size) if tap * dilation % stride == phase]
        nearest, furthest = (end(taps, default=0) * dilation // stride for end in (min, max))
        plain = Axis(axis.length, len(taps), 1, dilation // common, furthest, more - nearest)
        found.append(
            _Phases(
                stride if is_even else 1, max(taps, default=0), len(taps), stride // common, plain
            )
        )
    return found


class ConvTranspose(Convolving):
    """`(x, weight[, bias])`, where the weight is `[channels, outputs / groups, *window]`.

    It is the gradient of `nn.conv` with respect to x. `before` and `after` are cut off the result,
    or where they are negative, added to it.
    """

    name = "nn.conv_transpose"

    def _lengths(self) -> list[Index]:
        return [(a.length - 1) * a.stride + a.span - a.before - a.after for a in self.axes]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if not all(isinstance(size, int) and size > 0 for size in self.window):
            raise FusecError(f"the window {list(self.window)} must be positive numbers")
        space = self._lengths()
        channels, each, *_ = operands[1].shape
        return [self.result_spec(channels, each * self.groups, space)]

    def requirements(self) -> list[tuple[Index, str]]:
        lengths = *self._lengths(), *self.operand_specs[0].shape[2:]
        return [(length - 1, "needs at least one element along each axis") for length in lengths]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, weight, *bias = operands
        woven = self._woven(x.widen(), weight.widen(), [])
        space = map(product, zip(woven.shape[2::2], woven.shape[3::2], strict=True))
        y = woven.reshape((*woven.shape[:2], *space))
        start = (0, 0, *(maximum(axis.before, 0) for axis in self.axes))
        low = (0, 0, *(maximum(-axis.before, 0) for axis in self.axes))
        ends = zip(start, self.spec.shape, low, y.shape, strict=True)
        high = tuple(maximum(at + wanted - added - have, 0) for at, wanted, added, have in ends)
        y = y.apply(Pad, 0, before=low, after=high).slice(start, self.spec.shape)
        return self.finished(y, bias)

    def _woven(self, x: Tensor, weight: Tensor, chosen: list[_Phases]) -> Tensor:
        """Returns the interleaved phases, `[batch, outputs, strides, phases, strides, ...]`.

        `chosen` holds the phases that are fixed so far, for the first axes.
        """
        axes = self.axes
        if len(chosen) < len(axes):
            first, *rest = (
                self._woven(x, weight, [*chosen, p]) for p in _phases(axes[len(chosen)])
            )
            return first.apply(Concat, *rest, axis=3 + 2 * len(chosen))
        count, groups, (channels, each, *_) = len(axes), self.groups, weight.shape
        strides = [axis.length - 1 + ceildiv(axis.span, axis.stride) for axis in axes]
        phases = [p.width for p in chosen]
        shape = (x.shape[0], groups * each, *_alternating(strides, phases))
        if not all(p.taps for p in chosen):
            return x.builder.fill(0, x.dtype, shape)
        for number, p in enumerate(chosen):
            at = 2 + 2 * number
            before, after = weight.shape[:at], weight.shape[at + 1 :]
            weight = weight.reshape((*before, weight.shape[at] // p.width, p.width, *after))
            start, size, step = [0] * weight.rank, list(weight.shape), [1] * weight.rank
            start[at], size[at], step[at] = p.last // p.width, p.taps, -(p.step // p.width)
            weight = weight.slice(start, size, step)
        weight = weight.reshape((groups, channels // groups, *weight.shape[1:]))
        weight = weight.transpose([0, *range(4, weight.rank, 2), 2, 1, *range(3, weight.rank, 2)])
        weight = weight.reshape((product(weight.shape[: count + 2]), *weight.shape[count + 2 :]))
        y = convolved(x, weight, [p.axis for p in chosen], groups)
        y = y.reshape((x.shape[0], groups, *phases, each, *strides))
        spatial = _alternating(range(count + 3, y.rank), range(2, count + 2))
        return y.transpose([0, 1, count + 2, *spatial]).reshape(shape)


def _alternating(first: Sequence[T], second: Sequence[T]) -> list[T]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


OPS = (Conv, ConvTranspose)
