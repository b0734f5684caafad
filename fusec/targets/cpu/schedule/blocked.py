"""Tiles the kernels in which a contraction sums along an axis of the grid, or that have a sweep.

Such a sum gets a tile of terms at a time. A task takes a *chunk* of tiles in turn and adds each to
the same result, and where there are several chunks a second kernel adds those up.
"""

import math
from collections.abc import Sequence

from fusec.costs import costs_of
from fusec.dialects import loop
from fusec.dialects.index import ceildiv, maximum, names, product, round_up
from fusec.dialects.target import MEMORY
from fusec.targets.cpu.schedule.contraction import contractions_in
from fusec.targets.cpu.schedule.rows import LONGEST_UNCOMPENSATED_SUM, balanced
from fusec.targets.cpu.schedule.sweep import Sweep
from fusec.targets.cpu.schedule.tile_shape import TileShape


def summed_axes(op: loop.Reduce, shape: TileShape) -> list[str]:
    """Returns the axes of the grid that a reduction of an untiled kernel runs along."""
    return [] if op.is_local else [axis for axis in shape.extents if axis not in names(op.at)]


def adjust_tile_shape(kernel: loop.Kernel, shape: TileShape, sweeps: Sequence[Sweep]) -> None:
    contractions, costs, grid = contractions_in(kernel), costs_of(kernel), shape.extents
    summed = [a for a in grid if any(a in summed_axes(x.reduce, shape) for x in contractions)]
    height = math.lcm(*(each.nest.height for each in contractions))
    most = sweeps[0].height if sweeps else costs.rows_to_amortize(MEMORY) - height
    rows = [axis for axis in grid if sweeps and shape.tile[axis] != 1][-1:]
    for axis in {*rows, *(axis for axis in summed if shape.tile[axis] == 1)}:
        shape.tile[axis] = balanced(grid[axis], max(most, height), height)
    for sweep in sweeps:
        sweep.choose_parts(product(map(shape.tasks, grid)))
    for axis in [axis for axis in summed if not shape.is_whole(axis)][-1:]:
        others = product(shape.tasks(each) for each in grid if each != axis)
        chunks = maximum(
            ceildiv(costs.target.cores, others), ceildiv(grid[axis], LONGEST_UNCOMPENSATED_SUM)
        )
        shape.chunked = axis
        shape.chunk = round_up(ceildiv(grid[axis], chunks), shape.tile[axis])
