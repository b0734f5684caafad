"""Chooses the box of the outer domain that a kernel works on at a time.

The choice depends on shapes alone, never on the number of threads, so results repeat bit for bit.
"""

from dataclasses import dataclass

from fusec.dialects import loop
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    names,
    product,
    round_up,
)
from fusec.dialects.ranges import simplify
from fusec.fusion.policy import CACHED_ELEMENTS, MAX_COLUMN_HEIGHT
from fusec.lowering.cpu.transposing import crosswise_loads

TILE_ELEMENTS = 4096
"""Small enough that what one nest leaves for the next is still in the first-level cache."""
STREAM_ELEMENTS = 8192
"""The tile of a kernel with one nest, for which it is only the unit of work."""
MIN_RUN = 256
"""The contiguous elements that it takes to keep the prefetcher ahead."""
COLUMN_BAND = 512
"""The columns that a task reduces: enough to stream well, few enough to leave many tasks."""
WIDEST_VECTOR = 64
MIN_TILE_ROWS = 8
TURNED_SIDE = 64
"""The side of a tile in which an operand is transposed."""
MIN_TASKS = 8
MAX_CHUNKS = 64
MIN_CHUNK_ROWS = 64
"""A chunk's partial results cost as much as a few rows, so it needs many more than that."""


def is_local(op: loop.Access) -> bool:
    return isinstance(op.buffer.owner, loop.Local)


def reduced_axes(op: loop.Reduce, grid: dict[str, Index]) -> list[str]:
    """The axes of the grid that the reduction runs across."""
    return [] if is_local(op) else [name for name in grid if name not in names(op.at)]


@dataclass
class TileShape:
    extents: dict[str, Index]
    """The grid."""
    tile: dict[str, Index]
    turns: bool
    """Whether it is small enough in every direction for an operand to be transposed in it."""
    chunked: str | None = None
    """The reduced axis along which a task covers `chunk` elements, and so several tiles."""
    chunk: Index = 0

    def is_whole(self, axis: str) -> bool:
        return self.tile[axis] == self.extents[axis]

    def task_extent(self, axis: str) -> Index:
        return self.chunk if axis == self.chunked else self.tile[axis]

    def tasks(self, axis: str) -> Index:
        return ceildiv(self.extents[axis], self.task_extent(axis))


def choose_tile_shape(kernel: loop.Kernel, sizes: Sizes, splits_reductions: bool) -> TileShape:
    grid, nests = loop.by_name(kernel.grid), kernel.nests()
    main = max(nests, key=lambda nest: estimate(product(nest.extents.values()))).extents
    reductions = [op for op in kernel.walk() if isinstance(op, loop.Reduce)]
    reduced = {axis for op in reductions for axis in reduced_axes(op, grid)}
    order = list(main)
    whole = _whole_axes(kernel, reduced, order, sizes) if splits_reductions else reduced
    turned = {axis for nest in nests for axis in crosswise_loads(nest, grid).values()}
    turned = turned if splits_reductions else set()
    whole = set() if turned else whole
    is_vertical = bool(reduced) and order[-1] not in reduced

    target = STREAM_ELEMENTS if len(nests) == 1 and not is_vertical else TILE_ELEMENTS
    covered = product(extent for name, extent in main.items() if name not in grid)
    tile: dict[str, Index] = {}
    for axis, extent in reversed(grid.items()):
        wanted = ceildiv(target, covered)
        if not tile and is_vertical and axis not in reduced:
            wanted = minimum(wanted, COLUMN_BAND)
        if not tile and not set(order[: order.index(axis)]) <= grid.keys():
            run = product(main[name] for name in order[order.index(axis) + 1 :])
            wanted = maximum(wanted, ceildiv(MIN_RUN, run))
        if axis in reduced and axis != order[-1] and (is_vertical or len(nests) > 1):
            wanted = maximum(wanted, MIN_TILE_ROWS)
        if turned and axis in (*turned, order[-1]):
            wanted = TURNED_SIDE
        elif turned and axis in order[order.index(min(turned, key=order.index)) :]:
            wanted = 1
        wanted = simplify(wanted, {})
        if isinstance(wanted, int) and wanted > WIDEST_VECTOR:
            wanted = round_up(wanted, WIDEST_VECTOR)
        is_near = isinstance(extent, int) and isinstance(wanted, int) and extent < 2 * wanted
        tile[axis] = extent if axis in whole or is_near else wanted
        covered = covered * simplify(minimum(tile[axis], extent), {})

    shape = TileShape(grid, tile, turns=bool(turned))
    if split := [axis for axis in grid if axis in reduced and not shape.is_whole(axis)]:
        axis = shape.chunked = max(split, key=lambda each: estimate(shape.tasks(each)))
        others = product(shape.tasks(each) for each in grid if each != axis)
        chunks = maximum(MAX_CHUNKS // others, 1)
        rows = maximum(ceildiv(grid[axis], chunks), MIN_CHUNK_ROWS if is_vertical else 1)
        if len(nests) > 1:
            rows = maximum(rows, MIN_CHUNK_ROWS)
        shape.chunk = round_up(rows, tile[axis])
        if len(nests) == 1 and not turned:
            tile[axis] = shape.chunk
    return shape


def _whole_axes(kernel: loop.Kernel, reduced: set[str], order: list[str], sizes: Sizes) -> set[str]:
    """The reduced axes that one task covers, so that they need no partial results."""
    grid = loop.by_name(kernel.grid)
    whole: set[str] = set()
    for axis in sorted(reduced):
        extent = grid[axis]
        if axis == order[-1] and len(grid) > 1:
            is_short = sizes.at_most(extent, CACHED_ELEMENTS)
        else:
            limit = CACHED_ELEMENTS if axis == order[-1] else MAX_COLUMN_HEIGHT
            is_short = isinstance(extent, int) and extent <= limit and len(kernel.nests()) == 1
        if is_short:
            whole.add(axis)
    kept = product(extent for axis, extent in grid.items() if axis not in reduced)
    if whole != reduced and len(kernel.nests()) == 1:
        per_task = 1 if order[-1] in reduced else COLUMN_BAND
        if sizes.at_least(kept, MIN_TASKS * per_task):
            return reduced
    return whole
