"""Chooses the images that are stored channels-last, for every front end.

Most tensors need no choice. A contraction's result is channels-last, other results follow their
operands (`layout_analysis.py`), and the target transposes a contraction's operand where that pays.
That leaves the convolutions that spread each element over a strided window. Each of their phases
reads the image, so it is transposed once for all. A depthwise one is as fast in any layout.

A front end that must fix a layout outside any function, where no pass can see it, asks
`order_around_convolution`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.dtypes import DType
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Pad, View, beneath_views
from fusec.dialects.graph.storage import Copy
from fusec.dialects.nn.convolution import Convolving, ConvTranspose
from fusec.dialects.nn.convolution_gradients import ConvInputGrad
from fusec.dialects.nn.windowed import channels_last
from fusec.dialects.target import Target, target_of
from fusec.dialects.tensors import Spec
from fusec.transforms.layout_analysis import LayoutAnalysis, convolution_order, stored_beneath
from fusec.transforms.patterns import Identity, Pattern, PatternPass, users


def _fewest_channels(dtype: DType, target: Target) -> int:
    """Returns the fewest channels with which vectors should run across them, and not along rows."""
    return target.lanes(dtype.working.bits)


def order_around_convolution(weight: Spec, groups: int, target: Target) -> tuple[int, ...] | None:
    """Returns the order in which to store the images that a convolution or its gradient reads.

    That is the order of its own result, so a chain of them transposes nothing. A stencil keeps any
    order, and None means that it gains nothing from another.
    """
    if (order := convolution_order(weight, groups)) is not None:
        return order
    return channels_last(weight.rank) if groups >= _fewest_channels(weight.dtype, target) else None


def _gains_from_channels_last(op: Convolving) -> bool:
    target, row = target_of(op), op.axes[-1]
    fewest = _fewest_channels(op.spec.dtype, target)
    channels = op.operand_specs[0].shape[1], op.spec.shape[1]
    fills_vectors = all(Sizes(function_around(op)).at_least(each, fewest) for each in channels)
    overlaps = 1 < row.stride < estimate(row.span)
    return not target.is_gpu and fills_vectors and overlaps and op.groups != channels[0]


class StoreImagesChannelsLast(Pattern[Convolving]):
    """f(x) = f(copy(x, channels last)), where f spreads x over strided windows that overlap."""

    root = (ConvTranspose, ConvInputGrad)

    def __init__(self) -> None:
        self.layouts = LayoutAnalysis()
        """The analysis stays valid, since each op is rewritten before any reader of its result."""

    def rewrite(self, op: Convolving, rewriter: PatternRewriter) -> None:
        if not _gains_from_channels_last(op):
            return
        x = Tensor(GraphBuilder(rewriter.insert, op.location), op.operands[0])
        long_axes = [axis for axis in self.layouts.order(x.value) if x.shape[axis] != 1]
        if long_axes[-1:] != [1]:
            op.operands[0] = x.apply(Copy, order=channels_last(x.rank)).value


def _is_read_by_contractions(value: SSAValue) -> bool:
    """Returns whether only packed contractions read the value, through views and padding."""
    return all(
        _is_read_by_contractions(op.result)
        if isinstance(op, View | Pad)
        else isinstance(op, Contract) and op.lanes is not None
        for op in users(value)
    )


class ReadImageInPlace(Identity[Copy]):
    """copy(x, order) = x, if x lies in that order already, and only contractions read the copy.

    A convolution asks for the copy as it is decomposed, which may be before layouts are known.
    """

    root = Copy

    def __init__(self, layouts: LayoutAnalysis) -> None:
        self.layouts = layouts

    def equivalent(self, op: Copy, *operands: Tensor) -> Tensor | None:
        (x,) = operands
        if op.order != channels_last(x.rank) or not _is_read_by_contractions(op.result):
            return None
        stored = beneath_views(x.value)
        if stored is not stored_beneath(x.value) or isinstance(stored.owner, Pad):
            return None
        return x if self.layouts.step_along(x.value, 1) == 1 else None


@dataclass(frozen=True)
class ChooseLayouts(PatternPass):
    """Stores an image channels-last where the op that reads it then runs faster."""

    name = "choose-layouts"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [StoreImagesChannelsLast()]
