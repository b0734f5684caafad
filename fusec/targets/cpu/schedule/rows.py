"""Tiles the kernels that have contractions: a block of rows by a few panels of columns."""

import math
from collections.abc import Sequence

from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import (
    ELEMENT_BYTES,
    CostModel,
    costs_of,
    power_of_two,
    power_of_two_within,
)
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
from fusec.dialects.target import L1, MEMORY
from fusec.dialects.tensors import dense_strides
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import substitute_all
from fusec.targets.cpu.schedule.limits import (
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.micro_kernel import LONGEST_BLOCK, Contraction, contractions_in
from fusec.targets.cpu.schedule.tile_shape import TileShape

LONGEST_UNCOMPENSATED_SUM = 5000
"""The most terms of a plain sum. A longer one carries each block's rounding error into the next."""


def _merged(loops: dict[str, Index], rows: Sequence[str]) -> dict[str, Index]:
    """Returns the loops with one loop for all the rows, where the last of them stood."""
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
    """Collapses the loops of rows into one, which keeps the micro-kernel's tiles full.

    A convolution's pixels are such rows, although its padded input does not walk them as one.
    """
    grid = loop.by_name(kernel.grid)
    result_axes = [names(op.at) for op in kernel.walk() if isinstance(op, loop.Reduce)]
    rows = [name for name in rows if all((name in at) == (rows[-1] in at) for at in result_axes)]
    if len(rows) < 2:
        return
    delinearised: dict[str, Index] = {}
    above: Index = 0
    for name, stride in zip(rows, dense_strides(tuple(grid[n] for n in rows)), strict=True):
        position = variable(rows[-1]) // stride
        delinearised[name], above = position - above * grid[name], position
    kernel.grid = loop.pairs(_merged(grid, rows))
    for nest in kernel.nests():
        for op in nest.body.ops:
            substitute_all(op, delinearised)
        nest.loops = loop.pairs(_merged(nest.extents, rows))


def _balanced(extent: Index, most: Index, multiple: int) -> Index:
    """Returns the side of the fewest tiles, all about equal, that are not much over `most`."""
    side = round_up(ceildiv(extent, ceildiv(extent, most)), multiple)
    return extent if isinstance(spare := side - extent, int) and spare >= 0 else side


def _add_local(kernel: loop.Kernel, contraction: Contraction, size: Index) -> None:
    reduce = contraction.reduce
    local = loop.Local.make((), [loop.buffer_type(Accumulator.of(reduce).dtype)], size=size)
    Rewriter.insert_op(local, InsertPoint.at_start(kernel.body))
    reduce.operands = [*reduce.operands[:-1], local.result, reduce.buffer]


def add_contraction_locals(kernel: loop.Kernel, shape: TileShape, sizes: Sizes) -> None:
    """Gives a tiled kernel locals for packed blocks, and for the rounding errors of long sums."""
    for each in contractions_in(kernel):
        extents, kept, dtype = (
            each.nest.extents,
            names(each.reduce.at),
            Accumulator.of(each.reduce).dtype,
        )
        terms = product(n for name, n in extents.items() if name not in kept)
        bounds = {name: shape.tile.get(name, n) for name, n in extents.items() if name in kept}
        columns = round_up(bounds.pop(each.columns), each.lanes)
        if each.nest.packed_terms:
            _add_local(kernel, each, each.nest.packed_terms * columns)
        if dtype.is_float and not sizes.at_most(terms, LONGEST_UNCOMPENSATED_SUM):
            rows = [n for name, n in bounds.items() if each.reuses_panel_along(name)][-1:]
            width = each.lanes if each.is_packed else columns
            _add_local(kernel, each, (product(rows) + each.nest.height) * width)


def _share_long_sums(
    shape: TileShape, contractions: Sequence[Contraction], rows: Sequence[str], sizes: Sizes
) -> None:
    """Splits the rows of a small result with many terms, as in `x.T @ x`, among more tasks."""
    tasks, costs = product(map(shape.tasks, shape.extents)), costs_of(contractions[0].nest)
    if not rows or not isinstance(tasks, int) or tasks >= costs.target.cores:
        return
    products = sum(product(each.nest.extents.values()) for each in contractions)
    if sizes.at_least(
        products, power_of_two(costs.operations_in(costs.fewest_tasks * costs.launch))
    ):
        (row,), height = rows, math.lcm(*(each.nest.height for each in contractions))
        most = ceildiv(shape.tile[row], ceildiv(costs.target.cores, tasks))
        shape.tile[row] = _balanced(shape.extents[row], most, height)


def _packed_block_terms(costs: CostModel, rows: Index, sizes: Sizes) -> int:
    """Returns the number of terms in a block that is packed into the first-level cache.

    With few rows the time goes on reading the operand, so a block is wide enough to stream well.
    With more it goes on visits to the accumulators, so a block is one panel wide, and longer.
    """
    # The copy overlaps with no arithmetic, and its data passes through every level in turn.
    reading = sum(map(costs.balance, range(len(costs.target.bandwidths))))
    columns = costs.shortest_run if sizes.at_most(rows, reading) else WIDEST_VECTOR
    return min(max(costs.capacity(L1) // (columns * ELEMENT_BYTES), 1), LONGEST_BLOCK)


def _panel_elements(costs: CostModel) -> int:
    """Returns the least of the second operand that makes sharing a task out negligible beside it.

    A longer task would only keep the other threads waiting for the last one.
    """
    return power_of_two(costs.task_operations / costs.rows_to_amortize(MEMORY))


def contraction_tile_shape(kernel: loop.Kernel, sizes: Sizes) -> TileShape:
    contractions, costs = contractions_in(kernel), costs_of(kernel)
    for each in contractions:
        each.nest.height = each.tallest_tile(costs)
    _merge_rows(kernel, _row_axes(kernel, contractions))
    grid = loop.by_name(kernel.grid)
    tile: dict[str, Index] = dict.fromkeys(grid, 1)
    nearest_cache = power_of_two_within(costs.target.cache_bytes[L1])
    for row in _row_axes(kernel, contractions)[-1:]:
        most: Index = costs.rows_to_amortize(MEMORY)  # Each task reads its own panels.
        for each in (each for each in contractions if each.columns not in grid):
            fitting = nearest_cache // ELEMENT_BYTES // each.nest.extents[each.columns]
            # Each task reads the whole second operand, which must be negligible beside its rows.
            fewest = costs.rows_to_amortize(costs.shared_level)
            most = minimum(most, maximum(fitting, fewest))
        tile[row] = _balanced(grid[row], most, math.lcm(*(c.nest.height for c in contractions)))
    for each in (each for each in contractions if each.needs_block_packing(grid)):
        rows = product(grid[name] for name in _row_axes(kernel, [each]))
        each.nest.packed_terms = _packed_block_terms(costs, rows, sizes)
    for axis in {each.columns for each in contractions} & grid.keys():
        lanes = math.lcm(*(each.lanes for each in contractions))
        terms = sum(
            estimate(product(n for name, n in each.nest.extents.items() if name not in grid))
            for each in contractions
        )
        most = min(max(_panel_elements(costs) // terms // lanes, 1) * lanes, WIDEST_VECTOR)
        for each in (each for each in contractions if each.nest.packed_terms):
            widest = costs.capacity(L1) // (
                each.nest.packed_terms * Accumulator.of(each.reduce).dtype.numpy.itemsize
            )
            most = maximum(minimum(grid[axis] // costs.fewest_tasks, widest), lanes)
        tile[axis] = _balanced(grid[axis], most, lanes)
    shape = TileShape(grid, tile, can_transpose=False)
    _share_long_sums(shape, contractions, _row_axes(kernel, contractions)[-1:], sizes)
    return shape
