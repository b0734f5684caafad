"""Tensors whose length is the number of true elements in a mask."""

from fusec.dialects.dtypes import I64, U64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather, Pad
from fusec.dialects.graph.moves import narrowed, stacked
from fusec.dialects.graph.reductions import AnyTrue, CumSum
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, minimum

BLOCK = 16
"""The elements of a mask that are skipped together if none of them is true."""


def count_true(mask: Tensor) -> Tensor:
    return mask.reshape([mask.spec.size]).cast(I64).sum([0])


def _compacted(flags: Tensor, count: Index, first: int = 0) -> Tensor:
    """Returns the true elements' positions, counted from `first`, and zeros up to `count`."""
    # A false element adds 0 to the place of the next true one, or to a spare place at the end.
    places = flags.cast(I64).apply(CumSum) - flags.cast(I64)
    positions = select(flags, flags.positions(0, I64) + first, 0)
    return narrowed(positions.apply(ScatterAdd, places, length=count + 1), 0, 0, count)


def true_positions(mask: Tensor, count: Index) -> Tensor:
    """Returns the row-major positions of the true elements, of which there are `count`.

    Compacting takes one element at a time, so a vectorised test first drops the empty blocks.
    """
    if count == 0:
        return mask.builder.iota(0)
    flags = mask.reshape([size := mask.spec.size])
    if isinstance(size, int) and size <= BLOCK * BLOCK:
        return _compacted(flags, count)
    blocks = size // BLOCK + 1
    most = minimum(count + 1, blocks)  # Neither is 0, since a gather needs something to clamp to.
    rows = flags.apply(Pad, 0, before=(0,), after=(blocks * BLOCK - size,)).reshape([blocks, BLOCK])
    # The true blocks may be fewer than that. The others are numbered -1, and are all false.
    numbers = _compacted(rows.apply(AnyTrue, axes=(1,)), most, first=1) - 1
    kept = rows.apply(Gather, numbers, clamp=True) & (numbers > -1).along(0, 2)
    among = _compacted(kept.apply(Copy).reshape([kept.spec.size]), count)
    block, inside = coordinates_at(among, kept.shape)
    return numbers.apply(Gather, block, clamp=True) * BLOCK + inside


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
