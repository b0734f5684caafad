"""The gradients of a convolution, which are convolutions and contractions themselves."""

from collections.abc import Sequence

from fusec.dialects.function import estimate
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.moves import moved
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Indices, product
from fusec.dialects.nn.convolution import (
    Conv,
    Convolving,
    ConvTranspose,
    channelwise_patches,
    has_few_outputs,
    is_channelwise,
)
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

FEWEST_USES = 16
"""The pixels for each tap, beside which it is negligible to store an image's own sums."""
FEWEST_PIXELS = 512
"""The terms beside which it is negligible to store a sum and read it again."""


class ConvGrad(WindowedGrad, Convolving):
    arity = 3


def _reversed(axis: Axis) -> Axis:
    """Returns how the flipped window moves over dy, for a stride of 1."""
    before, after = axis.span - 1 - axis.before, axis.span - 1 - axis.after
    return axis._replace(length=axis.windows, before=before, after=after)


def _is_reversible(axis: Axis) -> bool:
    """Returns whether the gradient along the axis is a convolution with the flipped window."""
    margins = _reversed(axis).before, _reversed(axis).after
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
        # For one window, all but one tap of the flipped window would read padding.
        is_single = any(a.windows == 1 and a.length != 1 and a.size != 1 for a in axes)
        if all(map(_is_reversible, axes)) and not is_single:
            dx = self._with_flipped_window(dy, weight)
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
        return dy.apply(Conv, flipped, groups=groups, **params_of([*map(_reversed, self.axes)]))


def _over_pixels(patches: Tensor, slopes: Tensor, count: int, is_apart: bool) -> Tensor:
    """Contracts the last axes: the batch, and `count` of space.

    If `is_apart`, each image has a sum of its own. A task then reads one image, which stays in its
    core's cache, and not all of them.
    """
    batch = patches.rank - count - 1
    if not is_apart:
        return patches.apply(Contract, slopes, axes=tuple(range(batch, patches.rank)))
    patches, slopes = (moved(each, batch, 0) for each in (patches, slopes))
    return patches.apply(Contract, slopes, axes=tuple(range(batch + 1, patches.rank))).sum([0])


def _channelwise_filters(dy: Tensor, x: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """Returns the gradient of small groups' filters, with the outputs of all as the columns."""
    count, (_, outputs, *space), order = len(axes), dy.shape, channels_last(x.rank)
    patches = channelwise_patches(x.apply(Copy, order=order), axes, groups, outputs)
    taps = estimate(product(patches.shape[2 + count :]))
    patches = patches.transpose([*range(2 + count, patches.rank), count + 1, *range(count + 1)])
    slopes = moved(dy.apply(Copy, order=order), 1, 0)
    slopes = slopes.reshape((*(1,) * (count + 1), *slopes.shape))
    totals = _over_pixels(patches, slopes, count, estimate(product(space)) >= FEWEST_USES * taps)
    return totals.transpose([count + 1, count - 1, *range(count - 1), count])


def _has_small_sums(dy: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Returns whether a wide sum for each image takes little time, and no more memory than it."""
    pixels, each = product(dy.shape[2:]), product(dy.shape[1:]) + product(x.shape[1:])
    is_long = isinstance(pixels, int) and pixels >= FEWEST_PIXELS
    return is_long and 2 * estimate(weight.spec.size) <= estimate(each)


class ConvWeightGrad(ConvGrad):
    """`(dy, x, weight)` gives the gradient of `nn.conv`'s weight, and needs only its shape."""

    name = "nn.conv_weight_grad"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_gradient()
        return operands[2:]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        """Sums over the batch and space, with the outputs as the columns."""
        dy, x, weight = operands
        dy, axes, groups = respelt(dy.widen(), self.forward_spec().shape), self.axes, self.groups
        if is_channelwise(weight.shape, groups):
            return [_channelwise_filters(dy, x.widen(), axes, groups).cast(weight.dtype)]
        if has_few_outputs(weight.shape, groups) and all(map(_is_reversible, axes)):
            # With the two images' roles exchanged, the channels of x are the columns.
            like, params = moved(weight.widen(), 1, 0), params_of([*map(_reversed, axes)])
            flipped = x.widen().apply(ConvWeightGrad, dy, like, **params)
            totals = moved(flipped, 1, 0).apply(Flip, axes=tuple(range(2, x.rank)))
            return [totals.cast(weight.dtype)]
        count, (batch, outputs, *space), each = len(axes), dy.shape, weight.shape[1]
        shape: Indices = (batch, groups, each, 1, *space, *self.window)
        patches = windows(padded(x.widen(), axes, 0), axes).reshape(shape)
        # Rows in the order of x are read fastest, and those in the weight's are stored fastest.
        is_small, taps = _has_small_sums(dy, x, weight), range(4 + count, patches.rank)
        rows = [*taps, 2] if is_small else [2, *taps]
        patches = patches.transpose([1, *rows, 3, 0, *range(4, 4 + count)])
        slopes = dy.reshape((batch, groups, outputs // groups, *space))
        slopes = slopes.transpose([1, 2, 0, *range(3, slopes.rank)])
        slopes = slopes.reshape((groups, *(1,) * (count + 1), *slopes.shape[1:]))
        totals = _over_pixels(patches, slopes, count, is_small and batch != 1)
        totals = totals.transpose([0, count + 2, *(1 + rows.index(at) for at in (2, *taps))])
        return [totals.reshape(weight.shape).cast(weight.dtype)]


OPS = (ConvInputGrad, ConvWeightGrad)
