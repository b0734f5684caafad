"""Tiles the kernels that have contractions: a block of rows by a few panels of columns."""

import math
from collections.abc import Sequence

from xdsl.rewriter import InsertPoint, Rewriter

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
    variable,
)
from fusec.dialects.target import target_of
from fusec.dialects.tensors import dense_strides
from fusec.lowering.calls import substitute_all
from fusec.lowering.totals import Total
from fusec.targets.cpu.schedule.micro_kernel import Contraction, contractions_in
from fusec.targets.cpu.schedule.tile_shape import TileShape

MOST_ROWS = 144
MOST_COLUMNS, PANELS_ELEMENTS = 64, 1 << 14
"""A tile with long sums has fewer columns, so that no thread waits long for another's last one."""
FEWEST_BANDS = 4
"""An operand that is not packed streams best in few wide bands of columns."""
STAGE_BYTES = 24 << 10
FEW_ROWS, SHORT_STAGE, LONG_STAGE = 12, 24, 96
"""With few rows the time goes on streaming a wide band, and with more on visits to the totals."""
FEWEST_TASKS, SHARED_PRODUCTS = 8, 1 << 19
LONGEST_PLAIN_SUM = 5000
FEWEST_WHOLE_ROWS = 24
WHOLE_ROW_ELEMENTS = 8192
"""Of a tile in which rows are whole, as attention's scores are."""


def _merged(loops: dict[str, Index], rows: Sequence[str]) -> dict[str, Index]:
    """With one loop for all the rows, where the last of them stood."""
    last, count = [name for name in loops if name in rows][-1], product(loops[n] for n in rows)
    return {
        rows[-1] if name == last else name: count if name == last else extent
        for name, extent in loops.items()
        if name == last or name not in rows
    }


def _row_axes(kernel: loop.Kernel, contractions: Sequence[Contraction]) -> list[str]:
    grid = loop.by_name(kernel.grid)
    return [name for name in grid if all(each.reuses_panel_along(name) for each in contractions)]


def _merge_rows(kernel: loop.Kernel, rows: Sequence[str]) -> None:
    """One long loop of rows keeps the tiles of registers full.

    A convolution's pixels are such rows, although its padded input does not walk them as one.
    """
    grid = loop.by_name(kernel.grid)
    totals = [names(op.at) for op in kernel.walk() if isinstance(op, loop.Reduce)]
    rows = [name for name in rows if all((name in at) == (rows[-1] in at) for at in totals)]
    if len(rows) < 2:
        return
    digits: dict[str, Index] = {}
    above: Index = 0
    for name, stride in zip(rows, dense_strides(tuple(grid[n] for n in rows)), strict=True):
        position = variable(rows[-1]) // stride
        digits[name], above = position - above * grid[name], position
    kernel.grid = loop.pairs(_merged(grid, rows))
    for nest in kernel.nests():
        for op in nest.body.ops:
            substitute_all(op, digits)
        nest.loops = loop.pairs(_merged(nest.extents, rows))


def _balanced(extent: Index, most: Index, multiple: int) -> Index:
    """The side of the fewest tiles, all about equal, that are not much longer than `most`."""
    side = round_up(ceildiv(extent, ceildiv(extent, most)), multiple)
    return extent if isinstance(spare := side - extent, int) and spare >= 0 else side


def _add_local(kernel: loop.Kernel, contraction: Contraction, size: Index) -> None:
    reduce = contraction.reduce
    local = loop.Local.make((), [loop.buffer_type(Total.of(reduce).dtype)], size=size)
    Rewriter.insert_op(local, InsertPoint.at_start(kernel.body))
    reduce.operands = [*reduce.operands[:-1], local.result, reduce.buffer]


def make_room(kernel: loop.Kernel, shape: TileShape, sizes: Sizes) -> None:
    """Gives a tiled kernel locals for staged terms, and for the rounding errors of long sums."""
    for each in contractions_in(kernel):
        extents, kept, dtype = each.nest.extents, names(each.reduce.at), Total.of(each.reduce).dtype
        terms = product(n for name, n in extents.items() if name not in kept)
        bounds = {name: shape.tile.get(name, n) for name, n in extents.items() if name in kept}
        columns = round_up(bounds.pop(each.columns), each.lanes)
        if each.nest.staged:
            _add_local(kernel, each, each.nest.staged * columns)
        if dtype.is_float and not sizes.at_most(terms, LONGEST_PLAIN_SUM):
            rows = [n for name, n in bounds.items() if each.reuses_panel_along(name)][-1:]
            width = each.lanes if each.is_packed else columns
            _add_local(kernel, each, (product(rows) + each.nest.height) * width)


def _share_long_sums(
    shape: TileShape, contractions: Sequence[Contraction], rows: Sequence[str], sizes: Sizes
) -> None:
    """A small result with many terms, as of a tall matrix by itself, still needs several tasks."""
    tasks = product(map(shape.tasks, shape.extents))
    if not rows or not isinstance(tasks, int) or tasks >= FEWEST_TASKS:
        return
    if sizes.at_least(sum(product(c.nest.extents.values()) for c in contractions), SHARED_PRODUCTS):
        (row,), height = rows, math.lcm(*(each.nest.height for each in contractions))
        most = ceildiv(shape.tile[row], ceildiv(FEWEST_TASKS, tasks))
        shape.tile[row] = _balanced(shape.extents[row], most, height)


def contraction_tile_shape(kernel: loop.Kernel, sizes: Sizes) -> TileShape:
    contractions = contractions_in(kernel)
    for each in contractions:
        each.nest.height = each.tallest_tile(target_of(kernel))
    _merge_rows(kernel, _row_axes(kernel, contractions))
    grid = loop.by_name(kernel.grid)
    tile: dict[str, Index] = dict.fromkeys(grid, 1)
    for row in _row_axes(kernel, contractions)[-1:]:
        most: Index = MOST_ROWS
        for each in (each for each in contractions if each.columns not in grid):
            fitting = WHOLE_ROW_ELEMENTS // each.nest.extents[each.columns]
            most = minimum(most, maximum(fitting, FEWEST_WHOLE_ROWS))
        tile[row] = _balanced(grid[row], most, math.lcm(*(c.nest.height for c in contractions)))
    for each in (each for each in contractions if each.needs_staging(grid)):
        rows = product(grid[name] for name in _row_axes(kernel, [each]))
        each.nest.staged = SHORT_STAGE if sizes.at_most(rows, FEW_ROWS) else LONG_STAGE
    for axis in {each.columns for each in contractions} & grid.keys():
        lanes = math.lcm(*(each.lanes for each in contractions))
        terms = sum(
            estimate(product(n for name, n in each.nest.extents.items() if name not in grid))
            for each in contractions
        )
        most = min(max(PANELS_ELEMENTS // terms // lanes, 1) * lanes, MOST_COLUMNS)
        for each in (each for each in contractions if each.nest.staged):
            widest = STAGE_BYTES // (each.nest.staged * Total.of(each.reduce).dtype.numpy.itemsize)
            most = maximum(minimum(grid[axis] // FEWEST_BANDS, widest), lanes)
        tile[axis] = _balanced(grid[axis], most, lanes)
    shape = TileShape(grid, tile, turns=False)
    _share_long_sums(shape, contractions, _row_axes(kernel, contractions)[-1:], sizes)
    return shape
