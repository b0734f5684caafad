"""Tensors whose length is the number of true elements in a mask."""

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, stacked
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import Index, Indices
from fusec.dialects.tensors import dense_strides


def count_true(mask: Tensor) -> Tensor:
    return mask.reshape([mask.spec.size]).cast(I64).sum([0])


def true_positions(mask: Tensor, count: Index) -> Tensor:
    """Returns the row-major positions of the true elements, of which there are `count`."""
    if count == 0:
        return mask.builder.iota(0)
    flags = mask.reshape([mask.spec.size])
    # A false element adds 0 to the place of the next true one, or to a spare place at the end.
    places = flags.cast(I64).apply(CumSum) - flags.cast(I64)
    positions = select(flags, flags.positions(0, I64), 0)
    return narrowed(positions.apply(ScatterAdd, places, length=count + 1), 0, 0, count)


def unraveled(positions: Tensor, shape: Indices) -> Tensor:
    """Returns a row of coordinates for each axis, given row-major positions."""
    rows = [
        positions.apply(ew.FloorDiv, stride).apply(ew.Remainder, size)
        for size, stride in zip(shape, dense_strides(shape), strict=True)
    ]
    return stacked(rows, 0) if rows else positions.builder.fill(0, I64, (0, *positions.shape))
