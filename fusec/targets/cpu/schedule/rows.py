"""Tiles the kernels that have contractions: a block of rows by a few panels of columns."""

import math
from collections.abc import Sequence

from fusec.costs import (
    ELEMENT_BYTES,
    NEGLIGIBLE,
    CostModel,
    costs_of,
    power_of_two,
    power_of_two_within,
)
from fusec.dialects import loop
from fusec.dialects.dtypes import DType
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    exact_quotient,
    maximum,
    minimum,
    names,
    product,
    round_up,
    variable,
)
from fusec.dialects.ranges import Extents
from fusec.dialects.target import L1, MEMORY
from fusec.dialects.tensors import dense_strides
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import substitute_all
from fusec.targets.cpu.schedule.contraction import Contraction, contractions_in
from fusec.targets.cpu.schedule.dots import MOST_RUNS
from fusec.targets.cpu.schedule.limits import (
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.micro_kernel import LONGEST_BLOCK
from fusec.targets.cpu.schedule.tile_shape import TileShape
from fusec.targets.cpu.schedule.transposing import SQUARE

LONGEST_UNCOMPENSATED_SUM = 5000
"""The most terms of a plain sum. A longer one carries each block's rounding error into the next."""
ROW_ADDRESS_CYCLES = 8
"""The time to find a row's address by two divisions."""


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


def _may_merge_rows(each: Contraction, grid: Extents) -> bool:
    """Returns whether a tile's rows would still slide together, if they need to."""
    last = each.row_extents(grid)[-1:] if each.is_channelwise else []
    return all(exact_quotient(each.nest.height, extent) for extent in last)


def _keeps_lines(each: Contraction, grid: Extents, rows: Sequence[str], sizes: Sizes) -> bool:
    """Returns whether the last loop of rows, such as a line of pixels, should not be merged.

    A merged row's address takes divisions, and a line ends in a tile that is not full. With few
    terms, the divisions cost more.
    """
    load, extents, costs = each.load_of(0), each.nest.extents, costs_of(each.nest)
    if load is None or len(rows) < 2 or each.is_channelwise or not each.is_packed:
        return False
    steps, line = [coefficient(load.at, name) for name in rows[-2:]], extents[rows[-1]]
    kept = names(each.reduce.at).union(grid)
    terms = product(n for name, n in extents.items() if name not in kept)
    if steps[1] is None or steps[0] == steps[1] * line or not isinstance(terms, int):
        return False
    time = costs.compute(terms * each.lanes, Accumulator.of(each.reduce).dtype.bits)
    share = costs.cycles(ROW_ADDRESS_CYCLES) / time
    spare = -line % costs.busy_rows if isinstance(line, int) else costs.busy_rows // 2
    shortest = max(math.ceil(spare / share), 2 * each.nest.height)
    return share * NEGLIGIBLE**2 > 1 and terms <= LONGEST_BLOCK and sizes.at_least(line, shortest)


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


def balanced(extent: Index, most: Index, multiple: int) -> Index:
    """Returns the side of the fewest tiles, all about equal, that are not much over `most`."""
    side = round_up(ceildiv(extent, ceildiv(extent, most)), multiple)
    return extent if isinstance(spare := side - extent, int) and spare >= 0 else side


def _add_local(kernel: loop.Kernel, reduce: loop.Reduce, size: Index, dtype: DType) -> None:
    reduce.operands = [*reduce.operands[:-1], loop.add_local(kernel, size, dtype), reduce.buffer]


def add_contraction_locals(kernel: loop.Kernel, shape: TileShape, sizes: Sizes) -> None:
    """Gives a tiled kernel locals for packed blocks, and for the rounding errors of long sums."""
    for each in contractions_in(kernel):
        kept, dtype = names(each.reduce.at), Accumulator.of(each.reduce).dtype
        bounds = {name: shape.tile.get(name, n) for name, n in each.nest.extents.items()}
        terms = product(n for name, n in bounds.items() if name not in kept)
        columns = each.lanes if each.goes_by_panels else round_up(bounds[each.columns], each.lanes)
        rows = [n for name, n in bounds.items() if name in kept and each.reuses_panel_along(name)]
        accumulators = (product(rows[-1:]) + each.nest.height) * columns
        if each.nest.pass_terms:
            _add_local(kernel, each.reduce, accumulators, dtype)
        elif each.nest.packed_terms:
            size = (each.nest.packed_terms + SQUARE) * each.lanes * each.group
            _add_local(kernel, each.reduce, size, each.block_type)
        if dtype.is_float and not sizes.at_most(terms, LONGEST_UNCOMPENSATED_SUM):
            _add_local(kernel, each.reduce, accumulators, dtype)


def _choose_reading(each: Contraction, grid: Extents, sizes: Sizes) -> None:
    """Has the second operand packed in blocks that fill the first-level cache, or read in passes.

    Passes are for two tiles of rows, or so few that they take less time than reading memory does.
    """
    costs, itemsize = costs_of(each.nest), each.block_type.numpy.itemsize
    extents, rows = each.nest.extents, product(each.row_extents(grid))
    axes = extents.keys() - names(each.reduce.at) - grid.keys()
    most_rows = max(costs.balance(MEMORY) - 1, 2 * each.nest.height)
    if (
        not each.is_transposed
        and not each.is_packed
        and len(axes) == 1
        and sizes.at_most(rows, most_rows)
    ):
        # From a cache, longer passes are better: they visit the accumulators less often.
        size = product(n for name, n in extents.items() if not each.reuses_panel_along(name))
        is_cached = sizes.at_most(size * itemsize, costs.capacity(costs.shared_level))
        each.nest.pass_terms = (2 * MOST_RUNS if is_cached else MOST_RUNS) // each.group
    else:
        # A narrow panel's block is no longer, as the lines that it is packed from may conflict.
        each_step = max(each.lanes * each.group * itemsize, WIDEST_VECTOR * ELEMENT_BYTES)
        steps = min(costs.capacity(L1) // each_step, LONGEST_BLOCK // each.group)
        each.nest.packed_terms = max(steps // SQUARE, 1) * SQUARE


def _panel_elements(costs: CostModel) -> int:
    """Returns the least of the second operand that makes sharing a task out negligible beside it.

    A longer task would only keep the other threads waiting for the last one.
    """
    return power_of_two(costs.task_operations / costs.rows_to_amortize(MEMORY))


def _task_columns(contractions: Sequence[Contraction], grid: Extents, axis: str) -> Index:
    """Returns the columns of a task. Passes take runs that are long enough to stream well."""
    costs, lanes = costs_of(contractions[0].nest), math.lcm(*(each.lanes for each in contractions))
    terms = sum(
        estimate(product(n for name, n in each.nest.extents.items() if name not in grid))
        / each.group
        for each in contractions
    )
    widest = min(int(_panel_elements(costs) / terms), WIDEST_VECTOR)
    is_in_place = any(each.needs_block_packing or each.takes_dots for each in contractions)
    if is_in_place:
        in_passes = all(each.nest.pass_terms for each in contractions)
        widest = costs.full_run // 2 if in_passes else WIDEST_VECTOR
    panels: Index = widest // lanes
    if is_in_place:
        others = product(
            grid[name] for name in grid.keys() - {axis} if _is_batch(contractions, name)
        )
        panels = minimum(grid[axis] * others // (costs.fewest_tasks * lanes), panels)
    return balanced(grid[axis], maximum(panels, 1) * lanes, lanes)


def _is_batch(contractions: Sequence[Contraction], name: str) -> bool:
    return not all(each.reuses_panel_along(name) for each in contractions)


def _task_rows(contractions: Sequence[Contraction], shape: TileShape, row: str) -> Index:
    """Returns the rows of a task: few enough for the threads to finish together.

    Each task reads its own panels, and may pack them, which must be negligible beside its rows.
    """
    costs, extent = costs_of(contractions[0].nest), shape.extents[row]
    if any(each.nest.pass_terms for each in contractions):
        return extent
    packed = any(each.nest.packed_terms for each in contractions)
    most: Index = costs.rows_to_amortize(MEMORY) * (4 if packed else 1)
    fewest = costs.rows_to_amortize(costs.shared_level)
    nearest_cache = power_of_two_within(costs.target.cache_bytes[L1])
    for each in (each for each in contractions if each.columns not in shape.extents):
        fitting = nearest_cache // ELEMENT_BYTES // each.nest.extents[each.columns]
        most = minimum(most, maximum(fitting, fewest))
    others = product(shape.tasks(axis) for axis in shape.extents if axis != row)
    # The last task to finish keeps the other threads waiting for half its time, on average.
    amortizing = costs.rows_to_amortize(MEMORY)
    count = minimum(
        ceildiv(2 * costs.target.cores, others), extent // (amortizing if packed else fewest)
    )
    # Threads that share out rows, and not columns, find the last kernel's in their own caches.
    count = maximum(count, minimum(2 * extent // amortizing, 2))
    count = maximum(count, ceildiv(extent, most))
    # An idle core is worse than any overhead, so a small result with many terms is cut finer.
    heights = [each.nest.height for each in contractions]
    work = sum(product(each.nest.extents.values()) // each.group for each in contractions)
    busy = minimum(work // costs.operations_in(costs.launch), costs.target.cores)
    count = maximum(count, minimum(ceildiv(busy, others), extent // max(heights)))
    count += count % 2 * minimum(count - 1, 1)  # An even number is shared out better.
    multiple = math.lcm(*(math.gcd(height, costs.busy_rows) for height in heights))
    multiple = math.lcm(
        multiple, *(each.nest.height for each in contractions if each.is_channelwise)
    )
    return balanced(extent, ceildiv(extent, count), multiple)


def _widen_tasks(contractions: Sequence[Contraction], shape: TileShape, sizes: Sizes) -> None:
    """Gives a channelwise task more columns. It reads data of its own, best in long runs."""
    costs, lanes = costs_of(contractions[0].nest), math.lcm(*(each.lanes for each in contractions))
    for axis in {each.columns for each in contractions} & shape.extents.keys():
        others = [name for name in shape.extents if name != axis]
        rows = min(estimate(product(shape.tile[x] for x in others)), costs.rows_to_amortize(MEMORY))
        most: Index = max(2 * costs.tile_elements // rows, lanes)
        tasks, cores = product(map(shape.tasks, others)), costs.target.cores
        if not sizes.at_least(tasks, cores):
            most = minimum(
                most,
                ceildiv(
                    shape.extents[axis], ceildiv(cores, tasks) if isinstance(tasks, int) else cores
                ),
            )
        shape.tile[axis] = balanced(shape.extents[axis], most, lanes)


def contraction_tile_shape(kernel: loop.Kernel, sizes: Sizes) -> TileShape:
    contractions, costs = contractions_in(kernel), costs_of(kernel)
    grid = loop.by_name(kernel.grid)
    for each in contractions:
        each.nest.height = each.tallest_tile(costs, grid)
    rows = _row_axes(kernel, contractions)
    keeps_lines = all(_keeps_lines(each, grid, rows, sizes) for each in contractions)
    if all(_may_merge_rows(each, grid) for each in contractions):
        _merge_rows(kernel, rows[:-1] if keeps_lines else rows)
    grid = loop.by_name(kernel.grid)
    shape = TileShape(grid, dict.fromkeys(grid, 1), can_transpose=False)
    for each in contractions:
        if each.needs_block_packing or each.widens_panels:
            _choose_reading(each, grid, sizes)
    for axis in {each.columns for each in contractions} & grid.keys():
        shape.tile[axis] = _task_columns(contractions, grid, axis)
    for row in rows[-1:]:
        shape.tile[row] = _task_rows(contractions, shape, row)
    if keeps_lines and isinstance(line := grid[rows[-1]], int):
        count = ceildiv(costs.rows_to_amortize(MEMORY), line)
        shape.tile[rows[-1]] = balanced(line, 2 * costs.rows_to_amortize(MEMORY), 2 * costs.chains)
        shape.tile[rows[-2]] = balanced(grid[rows[-2]], count, 1)
    if all(each.is_channelwise for each in contractions):
        _widen_tasks(contractions, shape, sizes)
    return shape
