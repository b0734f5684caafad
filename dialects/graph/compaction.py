"""Tensors whose length is the number of true elements in a mask."""

from collections.abc import Sequence

import numpy as np

from fusec.dialects.dtypes import BOOL, I32, I64, U64, Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import GraphOp, concrete, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather, Pad
from fusec.dialects.graph.moves import narrowed, repeated, replaced, stacked, taken
from fusec.dialects.graph.reductions import AnyTrue, CumSum
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, minimum, product
from fusec.dialects.op import INDEX, INTEGER, param
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import Spec, normalize_axes

BLOCK = 16
"""The elements of a mask that are skipped together if none of them is true."""
RUN = 1024
"""The elements of a mask that one task of `graph.left_pack` takes."""
WIDEST_PACKED = 2
"""The longest row that is packed as its elements, and not gathered."""


def count_true(mask: Tensor) -> Tensor:
    return mask.reshape([mask.spec.size]).cast(I64).sum([0])


def _compacted(flags: Tensor, count: Index, first: int = 0) -> Tensor:
    """Returns the true elements' positions, counted from `first`, and zeros up to `count`."""
    # A false element adds 0 to the place of the next true one, or to a spare place at the end.
    places = flags.cast(I64).apply(CumSum) - flags.cast(I64)
    positions = select(flags, flags.positions(0, I64) + first, 0)
    return narrowed(positions.apply(ScatterAdd, places, length=count + 1), 0, 0, count)


def positions_by_scatter(flags: Tensor, count: Index) -> Tensor:
    """Returns the positions of a vector's true elements, without `graph.left_pack`.

    A scatter takes one element at a time, so a vectorised test first drops the empty blocks.
    """
    (size,) = flags.shape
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


class LeftPack(GraphOp):
    """`(mask, ends, x?)`: the `count` elements of the vector x at which the mask is true.

    Without x it gives their `i64` positions. `ends` has the running count of true elements at the
    end of each run of 1,024, so that runs are independent. Wrong ones give some elements.
    """

    name = "graph.left_pack"
    arity = range(2, 4)
    count = param(INDEX)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        mask, ends, *given = operands
        require_same(Spec((mask.size,), BOOL), mask)
        require_same(Spec((mask.size // RUN + 1,), I64), ends)
        dtype = given[0].dtype if given else I64
        require_same(Spec(mask.shape, dtype), *given)
        return [Spec((self.count,), dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(self.count, "the count cannot be negative")]

    def evaluate(self, *operands: Array) -> Array:
        mask, _, *given = operands
        found = given[0][mask] if given else np.flatnonzero(mask)
        return np.resize(found, concrete(self.spec.shape))


def _left_packed(flags: Tensor, count: Index, *given: Tensor) -> Tensor:
    (size,) = flags.shape
    runs = flags.pad_last((size // RUN + 1) * RUN - size, 0).reshape([size // RUN + 1, RUN])
    ends = runs.cast(I32).sum([1]).cast(I64).apply(CumSum)
    return flags.apply(LeftPack, ends, *given, count=count)


def true_positions(mask: Tensor, count: Index) -> Tensor:
    """Returns the row-major positions of the true elements, of which there are `count`."""
    return (
        mask.builder.iota(0) if count == 0 else _left_packed(mask.reshape([mask.spec.size]), count)
    )


def taken_in_range(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Gathers at positions that are in range. An axis that may be empty cannot be clamped to."""
    return taken(x, axis, positions, clamp=is_nonnegative(x.shape[axis] - 1, {}))


class Compress(Composite):
    """`(x, mask)`: the `count` slices of x along `axis` at which the vector `mask` is true.

    The mask must have as many true elements.
    """

    name = "graph.compress"
    arity = 2
    count = param(INDEX)
    axis = param(INTEGER, 0)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, mask = operands
        (axis,) = normalize_axes([self.axis], x.rank)
        require_same(Spec((x.shape[axis],), BOOL), mask)
        return [Spec(replaced(x.shape, axis, self.count), x.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x, mask), axis = operands, self.axis % operands[0].rank
        width = product(x.shape[1:])
        if axis or not isinstance(width, int) or not 0 < width <= WIDEST_PACKED or self.count == 0:
            return [taken_in_range(x, axis, true_positions(mask, self.count))]
        packed = _left_packed(
            repeated(mask, 0, width), self.count * width, x.reshape([x.spec.size])
        )
        return [packed.reshape((self.count, *x.shape[1:]))]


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


OPS = (LeftPack, Compress)
