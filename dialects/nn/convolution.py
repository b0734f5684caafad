"""Convolutions over any number of axes. As everywhere in deep learning, they are correlations."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import ClassVar, NamedTuple

from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import BF16, I32
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.moves import moved, narrowed, repeated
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
from fusec.dialects.target import target_of
from fusec.dialects.tensors import Spec

FEW_CHANNELS = 8
DOT_GROUP = DOTS["i8"].group
CHANNEL_BLOCK = 16
"""The channels in the widest register."""
WIDEST_GROUP = 2 * CHANNEL_BLOCK - 1
"""The most outputs of a group that shares vectors with others. More fill a panel alone."""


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


def is_stencil(weight: Spec, groups: int) -> bool:
    """Returns whether the convolution is depthwise, with few enough taps to spell out.

    Integers are stored narrow, and a stencil would widen each of them again for every tap.
    """
    if weight.dtype.is_integer and is_channelwise(weight.shape, groups):
        return False
    outputs, each, *window = weight.shape
    is_small = estimate(product(window)) <= MOST_UNROLLED_TAPS
    return is_small and groups > 1 and (outputs, each) == (groups, 1)


def is_channelwise(weight_shape: Sequence[Index], groups: int) -> bool:
    """Returns whether the groups are so small that a vector should span several."""
    outputs, each, *_ = weight_shape
    width = outputs // groups
    if groups == 1 or not isinstance(width, int) or not isinstance(each, int) or not each * width:
        return False
    # A register's groups must read their channels from one short run, unless it holds only one.
    run = math.ceil((CHANNEL_BLOCK - 1) / width) * each if width % CHANNEL_BLOCK else 0
    return width <= WIDEST_GROUP and run < 4 * CHANNEL_BLOCK and groups * width >= FEW_CHANNELS


def has_few_outputs(weight_shape: Sequence[Index], groups: int) -> bool:
    """Returns whether the outputs would leave most of a vector empty, unlike the channels."""
    outputs, each, *window = map(estimate, weight_shape)
    return groups == 1 and 0 < outputs < FEW_CHANNELS <= each and math.prod(window) > 1


def arranged(x: Tensor, weight_shape: Sequence[Index], groups: int) -> Tensor:
    """Returns x in the layout that `convolved` needs, which must be given before any padding."""
    weight = Spec(tuple(weight_shape), x.dtype)
    needs_lanes = is_channelwise(weight_shape, groups) and not is_stencil(weight, groups)
    return x.apply(Copy, order=channels_last(x.rank)) if needs_lanes else x


def convolved(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Returns the convolution. All but a stencil are channels-last, as the next layer wants."""
    if is_stencil(weight.spec, groups) and x.spec.size != 0:
        return _stencil(x, weight, axes)
    if is_channelwise(weight.shape, groups):
        if weight.dtype is I32 and estimate(weight.shape[1]) > DOT_GROUP // 2:
            weight, groups = _in_wider_groups(weight, groups)
            return _dense(x, weight, axes, groups)
        return _channelwise(x, weight, axes, groups)
    is_small = estimate(product(weight.shape[2:])) <= 4 * MOST_UNROLLED_TAPS
    if has_few_outputs(weight.shape, groups) and is_small and {a.stride for a in axes} == {1}:
        return _shifted_products(x, weight, axes)
    return _dense(x, weight, axes, groups)


def _dense(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Returns a contraction for each group, with its outputs as the columns."""
    each = weight.shape[1]
    is_ragged = isinstance(each, int) and each % DOT_GROUP and (groups == 1 or each > 1)
    if weight.dtype is I32 and is_ragged:
        x, weight = _in_whole_groups(x, weight, axes, groups)
    count = len(axes)
    batch, (outputs, each, *window) = x.shape[0], weight.shape
    space = [axis.windows for axis in axes]
    x = padded(x, axes, 0)
    if groups == 1 and 1 < estimate(each) < FEW_CHANNELS and estimate(outputs) > 1:
        # An image's few channels form one loop with the taps.
        x = x.apply(Copy, order=channels_last(x.rank))
    patches = windows(x, axes).reshape((batch, groups, 1, each, *space, *window))
    inside = range(4 + count, 4 + 2 * count)
    patches = patches.transpose([0, *range(4, 4 + count), 1, 2, *inside, 3])
    filters = weight.transpose([0, *range(2, 2 + count), 1])
    filters = filters.reshape((*(1,) * (1 + count), groups, outputs // groups, *window, each))
    y = patches.apply(Contract, filters, axes=tuple(range(3 + count, patches.rank)))
    return y.reshape((batch, *space, outputs)).transpose([0, count + 1, *range(1, count + 1)])


def _in_whole_groups(
    x: Tensor, weight: Tensor, axes: list[Axis], groups: int
) -> tuple[Tensor, Tensor]:
    """Adds channels of zeros, so that a dot instruction can take the terms a group at a time."""
    batch, channels, *space = x.shape
    each = channels // groups
    x = x.reshape((batch, groups, each, *space)) if groups > 1 else x
    more = [Axis(0, 1, 1, 1, 0, -each % DOT_GROUP), *[Axis(0, 1, 1, 1, 0, 0)] * len(axes)]
    x, weight = padded(x, more, 0), padded(weight, more, 0)
    return x.reshape((batch, groups * weight.shape[1], *space)), weight


def _in_wider_groups(weight: Tensor, groups: int) -> tuple[Tensor, int]:
    """Joins groups until they fill a register, with weights of zero between them.

    Dot instructions more than make up for those, which among integers change nothing.
    """
    outputs, each, *window = weight.shape
    width = estimate(outputs) // groups
    fitting = (n for n in range(1, groups) if groups % n == 0 and n * width >= CHANNEL_BLOCK)
    count = next(fitting, groups)
    rows = moved(weight.reshape((groups // count, count, width, each * product(window))), 1, 2)
    # Rows that are a block too long, cut again at their true length, put the blocks on a diagonal.
    length = count * rows.shape[-1]
    run = rows.pad_last(length, 0).reshape((*rows.shape[:2], (count + 1) * length))
    rows = narrowed(run, -1, 0, count * length).reshape((*rows.shape[:3], length))
    return moved(rows, 2, 1).reshape((outputs, count * each, *window)), groups // count


def channelwise_patches(x: Tensor, axes: list[Axis], groups: int, outputs: Index) -> Tensor:
    """Returns what each output reads: `[batch, *space, outputs, *taps]`.

    A group's channels count as taps. They come before the last ones, which slide along a row.
    """
    x = windows(padded(x, axes, 0), axes)
    count, (batch, channels, *rest) = len(axes), x.shape
    x = repeated(x.reshape((batch, groups, channels // groups, *rest)), 1, outputs // groups)
    *taps, last = range(3 + count, x.rank)
    return x.transpose([0, *range(3, 3 + count), 1, *taps, 2, last])


def _channelwise(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Returns one contraction, with the outputs of all groups as the columns."""
    count, patches = len(axes), channelwise_patches(x, axes, groups, weight.shape[0])
    filters = moved(weight, 1, count)
    filters = filters.reshape((*(1,) * (1 + count), *filters.shape))
    y = patches.apply(Contract, filters, axes=tuple(range(2 + count, patches.rank)))
    return moved(y, count + 1, 1)


def _taps(x: Tensor, axes: list[Axis]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yields each tap, with the elements of x that it reads."""
    x = padded(x, axes, 0)
    shape, steps = (*x.shape[:2], *(a.windows for a in axes)), (1, 1, *(a.stride for a in axes))
    for tap in itertools.product(*(range(estimate(axis.size)) for axis in axes)):
        start = (at * axis.dilation for at, axis in zip(tap, axes, strict=True))
        yield tap, x.slice((0, 0, *start), shape, steps)


def _stencil(x: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """Returns a small depthwise convolution as elementwise ops, which suit any layout."""
    filters = weight.transpose([1, 0, *range(2, x.rank)]).apply(Copy, order=channels_last(x.rank))
    shape = (1, x.shape[1], *(1,) * len(axes))
    # A sum starts from +0.0.
    return sum((read * filters.slice((0, 0, *at), shape) for at, read in _taps(x, axes)), x.like(0))


def _shifted_products(x: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """Multiplies each pixel by all taps at once, as the columns, and then shifts and adds those."""
    outputs, each, *window = weight.shape
    filters = weight.transpose([*range(2, x.rank), 0, 1])
    filters = filters.reshape((outputs * product(window), each, *(1,) * len(axes)))
    products = _dense(x, filters, [Axis(a.length, 1, 1, 1, 0, 0) for a in axes], 1)
    products = products.apply(Copy, order=tuple(range(x.rank)))
    reads = (read for _, read in _taps(products, axes))
    y = sum((narrowed(z, 1, n * outputs, outputs) for n, z in enumerate(reads)), x.like(0))
    return y.apply(Copy, order=channels_last(x.rank))


class Conv(Convolving):
    """`(x, weight[, bias])`, where the weight is `[outputs, channels / groups, *window]`."""

    name = "nn.conv"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [self.forward_spec()]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, weight, *bias = operands
        each = weight.shape[1]
        is_odd = self.groups == 1 and isinstance(each, int) and each > 1 and each % 2
        if is_odd and x.dtype is BF16 and target_of(self).has("dot-bf16"):
            x, weight = _in_whole_groups(x, weight, self.axes, 1)
        x = arranged(x.widen(), weight.shape, self.groups)
        return self.finished(convolved(x, weight.widen(), self.axes, self.groups), bias)


class _Phases(NamedTuple):
    """Neighbouring outputs, `width` in each stride, that come from one convolution.

    The first phase has `taps` weights, `step` apart, the last of which is at `last`. Its first
    window starts at element `start` of x, which is in the padding if it is negative.
    """

    width: int
    last: int
    taps: int
    step: int
    dilation: int
    start: int

    def length(self, strides: Index) -> Index:
        """Returns the elements of x that this many windows cover."""
        return strides + (self.taps - 1) * self.dilation


class _Polyphase(NamedTuple):
    """A transposed convolution along one axis, for `strides` strides after the first `skipped`
    elements of the uncut result.
    """

    skipped: int
    strides: Index
    phases: list[_Phases]


def _spread(axis: Axis) -> Axis:
    """Gives one element a stride of its whole window, so that no tap multiplies padding."""
    is_single = axis.length == 1 and axis.dilation == 1 and isinstance(axis.size, int)
    return axis._replace(stride=estimate(axis.size)) if is_single else axis


def _polyphase(axis: Axis, length: Index, may_merge: bool) -> _Polyphase:
    """Returns the polyphase decomposition for a result of this length.

    No zero weight is inserted to fill a gap, as it would turn an infinite x into NaN.
    """
    size, stride, dilation = axis.size, axis.stride, axis.dilation
    assert isinstance(size, int)
    width = stride if may_merge and dilation == 1 and size % stride == 0 else 1
    skipped = axis.before // width * width if isinstance(axis.before, int) else 0
    common, phases = math.gcd(stride, dilation), list[_Phases]()
    for at in range(skipped, skipped + stride, width):
        taps = [tap for tap in range(size) if (at - tap * dilation) % stride == 0]
        last = max(taps, default=0)
        start = (at - last * dilation) // stride
        phases.append(_Phases(width, last, len(taps), stride // common, dilation // common, start))
    needed = length + axis.before - skipped
    return _Polyphase(skipped, ceildiv(maximum(needed, 1), stride), phases)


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
        (channels, each, *_), groups = weight.shape, self.groups
        form = groups * each, channels // groups
        # Merged phases would come between the channels of neighbouring groups.
        may_merge = not is_channelwise(form, groups)
        axes = [*map(_spread, self.axes)] if may_merge else self.axes
        splits = [_polyphase(*pair, may_merge) for pair in zip(axes, self._lengths(), strict=True)]
        largest = [max(p.taps for p in split.phases) for split in splits]
        frame = [*map(_frame, axes, splits)]
        x = padded(arranged(x.widen(), (*form, *largest), groups), frame, 0)
        first, *rest = (
            self._phase(x, weight.widen(), frame, splits, chosen)
            for chosen in itertools.product(*(split.phases for split in splits))
        )
        y = _woven(first.apply(Concat, *rest, axis=first.rank - 2) if rest else first, splits)
        gaps = [axis.before - split.skipped for axis, split in zip(axes, splits, strict=True)]
        y = padded(y, [Axis(0, 1, 1, 1, maximum(-gap, 0), 0) for gap in gaps], 0)
        y = y.slice((0, 0, *(maximum(gap, 0) for gap in gaps)), self.spec.shape)
        return self.finished(y, bias)

    def _phase(
        self,
        x: Tensor,
        weight: Tensor,
        frame: Sequence[Axis],
        splits: Sequence[_Polyphase],
        chosen: Sequence[_Phases],
    ) -> Tensor:
        """Returns `[batch, *strides, *widths, 1, outputs]` for one choice of each axis's phases."""
        count, groups, (channels, each, *_) = len(chosen), self.groups, weight.shape
        strides, widths = [split.strides for split in splits], [p.width for p in chosen]
        shape = (x.shape[0], *strides, *widths, 1, groups * each)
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
        axes = [
            Axis(p.length(n), p.taps, 1, p.dilation, 0, 0)
            for p, n in zip(chosen, strides, strict=True)
        ]
        starts = (axis.before + p.start for axis, p in zip(frame, chosen, strict=True))
        x = x.slice((0, 0, *starts), (*x.shape[:2], *(axis.length for axis in axes)))
        y = convolved(x, weight, axes, groups).reshape((shape[0], groups, *widths, each, *strides))
        return y.transpose(
            [0, *range(count + 3, y.rank), *range(2, count + 2), 1, count + 2]
        ).reshape(shape)


def _frame(axis: Axis, split: _Polyphase) -> Axis:
    """Returns the axis with the padding that serves all of its phases."""
    phases = [p for p in split.phases if p.taps]
    end = reduce(maximum, (p.start + p.length(split.strides) for p in phases))
    before = max(0, *(-p.start for p in phases))
    return axis._replace(before=before, after=maximum(end - axis.length, 0))


def _woven(y: Tensor, splits: Sequence[_Polyphase]) -> Tensor:
    """Interleaves `[batch, *strides, *widths, phases, outputs]` into an image."""
    count = len(splits)
    y = y.reshape((*y.shape[:-2], *(len(split.phases) for split in splits), y.shape[-1]))
    order = [1 + part * count + axis for axis in range(count) for part in (0, 2, 1)]
    y = y.transpose([0, y.rank - 1, *order])
    return y.reshape((*y.shape[:2], *(product(y.shape[at : at + 3]) for at in range(2, y.rank, 3))))


OPS = (Conv, ConvTranspose)
