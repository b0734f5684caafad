"""Schedules a kernel for one thread and little data: as one tile, with lean code."""

from collections.abc import Callable

from fusec.costs import costs_of, power_of_two_within
from fusec.dialects import loop
from fusec.dialects.function import Sizes
from fusec.dialects.index import Index
from fusec.targets.cpu.schedule.tile import Tiler
from fusec.targets.cpu.schedule.tile_shape import TileShape
from fusec.targets.cpu.schedule.vectorize import data_bits

Length = Callable[[Index], int]
"""A function that gives the typical value of an extent."""


def _limit_lanes(nest: loop.Nest, length: Length) -> None:
    """Has a vector span several registers only if its loop typically fills that twice."""
    if nest.vector is not None and not isinstance(extent := nest.extents[nest.vector.text], int):
        register = costs_of(nest).target.lanes(data_bits(nest))
        nest.lanes = max(power_of_two_within(length(extent) // 4), register)


def schedule_serially(kernel: loop.Kernel, sizes: Sizes, length: Length) -> None:
    grid = loop.by_name(kernel.grid)
    Tiler(kernel, TileShape(grid, dict(grid), can_transpose=False), (), (), sizes).run()
    for nest in kernel.nests():
        _limit_lanes(nest, length)
