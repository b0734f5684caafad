"""The gradients of pools. Each element gathers from the few windows that cover it.

An axis of the padded image is cut into blocks of one stride. The windows that cover a block are
the same for all of its elements, so the gradient is a small pool over dy:

    element = block * stride + phase        window = block - (covering - 1) + tap
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import ClassVar

from fusec.dialects.dtypes import I64
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import coordinates, moved
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import ceildiv, product
from fusec.dialects.nn.pools import Averaging, MaxPoolIndices, Pool, position_type, reduce_taps
from fusec.dialects.nn.windowed import (
    MOST_UNROLLED_TAPS,
    Axis,
    WindowedGrad,
    padded,
    respelt,
    windows,
)
from fusec.dialects.tensors import Spec


class PoolGrad(WindowedGrad, Pool):
    kinds = ew.FLOATS
    arity: ClassVar[int | range] = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_gradient()
        return operands[1:2]

    def covering(self, per_window: Tensor) -> Tensor:
        """Returns `[batch, channels, blocks, 1, blocks, 1, ..., *taps]`, with 0 beyond the ends."""
        axes = [
            Axis(axis.windows, count, 1, 1, count - 1, count)
            for axis in self.useful_axes
            for count in [ceildiv(axis.span, axis.stride)]
        ]
        taps = windows(padded(respelt(per_window, self.forward_spec().shape), axes, 0), axes)
        blocks = (size for axis in axes for size in (axis.windows, 1))
        return taps.reshape((*taps.shape[:2], *blocks, *(axis.size for axis in axes)))

    def phases(self, taps: Tensor, number: int) -> Tensor:
        """Returns each element's position in its block, along one axis of space."""
        return taps.builder.iota(self.axes[number].stride).along(3 + 2 * number, taps.rank)

    def gathered(self, term: Callable[..., Tensor], *taps: Tensor) -> Tensor:
        """Adds up the terms, and returns the image that the blocks make, without its padding."""
        axes = self.axes
        # Nothing that is read orders the phases, so they would be stored inside the last axis.
        last = 1 + 2 * len(axes)
        total = reduce_taps(
            [moved(x, 1, last) for x in taps], len(axes), reductions.Sum, ew.Add, term
        )
        total = moved(total, last, 1)
        pairs = [(n, axis.stride) for n, axis in zip(total.shape[2::2], axes, strict=True)]
        total = total.broadcast_to((*total.shape[:2], *(n for pair in pairs for n in pair)))
        image = total.reshape((*total.shape[:2], *map(product, pairs)))
        start = (0, 0, *(axis.before for axis in axes))
        return image.slice(start, self.spec.shape).cast(self.spec.dtype)


class MaxPoolGrad(PoolGrad):
    """`(dy, x[, indices])`: dy goes to the elements that `nn.max_pool_indices` chooses.

    If those `indices` are given, it needs only the shape of x.
    """

    name = "nn.max_pool_grad"
    arity = range(2, 4)

    @property
    def holds_control_flow(self) -> bool:
        """Whether so many windows overlap that it scatters, which takes a fence."""
        overlap = product(ceildiv(axis.span, axis.stride) for axis in self.useful_axes)
        return estimate(overlap) > MOST_UNROLLED_TAPS

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(Spec(operands[0].shape, I64), *operands[2:])
        return super().infer(*operands)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, *given = operands
        indices = given[0] if given else x.apply(MaxPoolIndices, **self.stated)
        if self.holds_control_flow:
            return [self._scattered(respelt(dy.widen(), indices.shape), indices)]
        chosen = self.covering(indices.cast(position_type(product(x.shape[2:]))))
        position = chosen.like(0)
        for number, axis in enumerate(self.axes):
            block = chosen.positions(2 + 2 * number, I64)
            along = block * axis.stride + self.phases(chosen, number) - axis.before
            position = position * axis.length + along.cast(chosen.dtype)

        # Stored, it leaves the sum short enough to be worked out where it is read.
        position = position.apply(Copy, order=tuple(range(position.rank)))
        position = position.reshape((*(1,) * (chosen.rank - position.rank), *position.shape))

        def term(slope: Tensor, chosen: Tensor, position: Tensor) -> Tensor:
            return select(chosen.equals(position), slope, 0)

        return [self.gathered(term, self.covering(dy.widen()), chosen, position)]

    def _scattered(self, dy: Tensor, indices: Tensor) -> Tensor:
        """Adds each of dy where it belongs, which takes one step however many windows overlap."""
        planes, count = dy.shape[:2], product(self.spec.shape[2:])
        dy, indices = (x.reshape((*planes, product(x.shape[2:]))) for x in (dy, indices))
        slopes = select(indices < count, dy, 0)  # A window of nothing but padding has no element.
        places = coordinates(indices.apply(ew.Minimum, count - 1), 2)
        zeros = dy.builder.fill(0, dy.dtype, (*planes, count))
        total = zeros.apply(Scatter, slopes, *places, combine="add", unchecked=True)
        return total.reshape(self.spec.shape).cast(self.spec.dtype)


class AvgPoolGrad(PoolGrad, Averaging):
    """`(dy, x)` gives the gradient of `nn.avg_pool`'s x, of which it needs only the shape."""

    name = "nn.avg_pool_grad"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy = respelt(operands[0].widen(), self.forward_spec().shape)
        terms, axes = self.covering(dy / self.counts(dy)), self.useful_axes
        masks: list[Tensor] = []
        for number, axis in enumerate(axes):
            if axis.dilation > 1 or axis.span % axis.stride != 0:
                tap = terms.positions(number - len(axes), I64)
                last = terms.shape[number - len(axes)] - 1
                offset = (last - tap) * axis.stride + self.phases(terms, number)
                is_read = offset.apply(ew.Remainder, axis.dilation).equals(0)
                mask = is_read & (offset < axis.span)
                masks.append(mask.reshape((*(1,) * (terms.rank - mask.rank), *mask.shape)))

        def term(share: Tensor, *masks: Tensor) -> Tensor:
            return select(reduce(Tensor.__and__, masks), share, 0) if masks else share

        return [self.gathered(term, terms, *masks)]


OPS = (MaxPoolGrad, AvgPoolGrad)
