"""Tensors whose length is the number of true elements in a mask."""

from fusec.dialects.dtypes import I64, U64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, stacked
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import Index, Indices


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


def coordinates_at(positions: Tensor, shape: Indices) -> list[Tensor]:
    """Returns the coordinates along each axis, given row-major positions that are in range."""
    coordinates, rest = [], positions.cast(U64)
    for size in reversed(shape[1:]):
        outer = rest.apply(ew.FloorDiv, size)
        coordinates.append(rest - outer * size)
        rest = outer
    return [x.cast(I64) for x in (rest, *reversed(coordinates))] if shape else []


def unraveled(positions: Tensor, shape: Indices) -> Tensor:
    """Returns a row of coordinates for each axis, given row-major positions."""
    rows = coordinates_at(positions, shape)
    return stacked(rows, 0) if rows else positions.builder.fill(0, I64, (0, *positions.shape))
