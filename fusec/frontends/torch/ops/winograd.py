"""Winograd's method for weights that change: they are transformed on each call.

weights' gradient = G' [ sum over tiles of (B inputs B') * (A' outputs' gradient A) ] G

A result that is not finite raises a doubt. A plain convolution does not stand by, as it does for
constant weights, since it would have to be compiled, and its weights packed on every call.
"""

from collections.abc import Sequence

from fusec.dialects.dtypes import F32, Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import AnyOf
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.moves import stacked
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, ceildiv
from fusec.dialects.nn.windowed import Axis
from fusec.frontends.torch.ops.registry import Site
from fusec.frontends.torch.values import tensors_of
from fusec.lowering.cpu import winograd
from fusec.lowering.cpu.winograd import combination, matrices_for, unstacked

WEIGHT_COST = 40
"""Of transforming and packing a weight, in products."""
MOST_WORK = 0.75
"""The share of the plain convolution's work above which the longer compile is not worth it."""
NOMINAL_BATCH, NOMINAL_LENGTH = 8, 28


def side_for(
    site: Site, x: Tensor, outputs: Index, axes: Sequence[Axis], groups: int
) -> int | None:
    """The side of the tiles that save the most, if any save enough."""
    shape = [(axis.size, axis.stride, axis.dilation) for axis in axes]
    channels = x.shape[1]
    if (
        site.doubts is None
        or (shape, groups, site.spec.dtype) != ([(winograd.TAPS, 1, 1)] * 2, 1, F32)
        or not (isinstance(channels, int) and isinstance(outputs, int))
        or not tensors_of(site.node)[0].is_cpu
    ):
        return None
    batch = x.shape[0] if isinstance(x.shape[0], int) else NOMINAL_BATCH
    height, width = (n if isinstance(n := axis.windows, int) else NOMINAL_LENGTH for axis in axes)
    weights = channels * outputs

    def work(side: int) -> int:
        tiles = batch * -(-height // side) * -(-width // side)
        transforming = (side + 2) ** 2 * WEIGHT_COST * weights
        return transforming + tiles * winograd.work_of_a_tile(side, channels, outputs)

    best = min(winograd.POINTS, key=work)
    return best if work(best) <= MOST_WORK * batch * height * width * 9 * weights else None


def _on_both_sides(matrix: Array, x: Tensor) -> Tensor:
    """Multiplies each of the first two axes by the matrix, and swaps them."""
    swap = [1, 0, *range(2, x.rank)]
    for is_second in (False, True):
        parts = unstacked(x.transpose(swap) if is_second else x)
        x = stacked([combination(zip(parts, row, strict=True)) for row in matrix.tolist()], 0)
    return x


def _doubt(site: Site, flag: Tensor) -> None:
    assert site.doubts is not None
    site.doubts.append(flag)


def convolution(site: Site, x: Tensor, weight: Tensor, axes: Sequence[Axis], side: int) -> Tensor:
    taps = weight.transpose([2, 3, 1, 0]).apply(Copy, order=(0, 1, 2, 3))
    weights = _on_both_sides(matrices_for(side).weights, taps)
    weights = weights.reshape((*weights.shape[:2], 1, 1, *weights.shape[2:]))
    y, flag = winograd.outputs_of(winograd.input_tiles(x, axes, side).apply(MatMul, weights), axes)
    _doubt(site, flag)
    return y


def weight_gradient(site: Site, dy: Tensor, x: Tensor, axes: Sequence[Axis], side: int) -> Tensor:
    matrices, (batch, outputs, height, width) = matrices_for(side), dy.shape
    down, across = ceildiv(height, side), ceildiv(width, side)
    if any(spare := (0, 0, down * side - height, across * side - width)):
        dy = dy.apply(Pad, 0, before=(0,) * 4, after=spare)
    tiles = dy.reshape((batch, outputs, down, side, across, side)).transpose([3, 5, 0, 2, 4, 1])
    slopes, inputs = (
        each.reshape((side + 2, side + 2, batch * down * across, each.shape[-1]))
        for each in (_on_both_sides(matrices.outputs.T, tiles), winograd.input_tiles(x, axes, side))
    )
    sums = inputs.transpose([0, 1, 3, 2]).apply(MatMul, slopes)
    totals = _on_both_sides(matrices.weights.T, sums)
    _doubt(site, site.builder.op(AnyOf, ~totals.apply(ew.IsFinite)))
    return totals.transpose([3, 2, 0, 1])
