"""Chooses the box of the outer domain that a kernel works on at a time.

The choice depends on shapes and the target's description, and never on the number of threads that
run, so results repeat bit for bit.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusec.costs import (
    ELEMENT_BYTES,
    NEGLIGIBLE,
    costs_of,
    power_of_two_within,
)
from fusec.dialects import loop
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    product,
    round_up,
)
from fusec.dialects.ranges import simplify
from fusec.lowering.accumulator import BLOCK
from fusec.lowering.transposed_access import SHORTEST_TRANSPOSED, transposed_moves
from fusec.targets.cpu.schedule.grouped_runs import groups_in_a_run, has_groups
from fusec.targets.cpu.schedule.limits import (
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.loop_order import rows_sharing_a_load
from fusec.targets.cpu.schedule.subnests import moves_in
from fusec.targets.cpu.schedule.work import body_cost

MIN_TILE_ROWS = 2 * BLOCK
"""The rows that a lane adds in registers, before it updates an accumulator in memory."""
SIDE_BY_SIDE = 16
"""The rows that a tile reads at once, where it takes a short piece of each in turn."""
MAX_CHUNKS = 64
"""The most partial results of a reduction. It is fixed, so that no sum depends on the threads."""
_PARTIAL_BYTES = 4 * 8
"""The traffic of a wide partial result, which is cleared, read, written, and read again."""


@dataclass
class TileShape:
    extents: dict[str, Index]
    """The extents of the grid."""
    tile: dict[str, Index]
    can_transpose: bool
    """If true, the tile is small enough in every direction for an operand to be transposed in it.
    """
    chunked: str | None = None
    """The reduction axis along which a task covers `chunk` elements, and so several tiles."""
    chunk: Index = 0
    is_spread: bool = False
    """If true, each task leaves its partial results in the slots of a multi-tensor reduction."""

    def is_whole(self, axis: str) -> bool:
        return self.tile[axis] == self.extents[axis]

    def task_extent(self, axis: str) -> Index:
        return self.chunk if axis == self.chunked else self.tile[axis]

    def tasks(self, axis: str) -> Index:
        return ceildiv(self.extents[axis], self.task_extent(axis))


def _continuing_axes(nest: loop.Nest) -> set[str]:
    """Returns the outer loops along which a load goes on from where a short inner loop left off."""
    extents, found = nest.extents, set[str]()
    outer, inner = list(extents)[:-2], list(extents)[-2:]
    for op in nest.body.ops:
        if isinstance(op, loop.Load) and extents.keys() <= names(op.at):
            for run in (extents[name] for name in inner if coefficient(op.at, name) == 1):
                if isinstance(run, int) and run <= WIDEST_VECTOR:
                    found.update(name for name in outer if coefficient(op.at, name) == run)
    return found


def _short_runs(nest: loop.Nest) -> set[str]:
    """Returns the short outer loops along which a strided access is contiguous, as a filter's taps.

    A tile that has all of such a loop can join it with the next, and transpose the two.
    """
    *outer, last = (extents := nest.extents) or [""]
    short = [x for x in outer if estimate(extents[x]) < SHORTEST_TRANSPOSED]
    strided = [op.at for op in moves_in(nest) if estimate(coefficient(op.at, last) or 0) > 1]
    return {name for name in short for at in strided if coefficient(at, name) == 1}


def _terms_within(op: loop.Reduce, grid: Collection[str]) -> int:
    """Returns the product of the known extents of the loops that the op reduces within a point."""
    nest = op.parent_op()
    assert isinstance(nest, loop.Nest)
    loops = (n for name, n in nest.extents.items() if name not in grid and name not in names(op.at))
    return max(math.prod(n for n in loops if isinstance(n, int)), 1)


class _Chooser:
    def __init__(self, kernel: loop.Kernel, sizes: Sizes, splits_reductions: bool) -> None:
        self.sizes = sizes
        self.grid = grid = loop.by_name(kernel.grid)
        nests = kernel.nests()
        if not nests:
            raise FusecError("a kernel needs at least one nest", kernel.location)
        self.has_one_nest = len(nests) == 1
        main = max(nests, key=lambda nest: estimate(product(nest.extents.values())))
        self.main_nest = main
        self.costs = costs = costs_of(kernel)
        self.main, self.together = main.extents, rows_sharing_a_load(main, costs)
        affordable = power_of_two_within(costs.serial_operations // max(body_cost(main), 1))
        self.stream_elements = min(costs.serial_elements, max(affordable, costs.full_run))
        """The tile of a kernel with one nest, which is only the least work worth a task."""
        self.transpose_side = power_of_two_within(math.isqrt(costs.tile_elements))
        """The side of a square tile, in which an operand can be transposed."""
        self.column_band = max(costs.tile_elements // MIN_TILE_ROWS, 1)
        """The columns that a task reduces."""
        self.order = list(self.main)
        reductions = [op for op in kernel.walk() if isinstance(op, loop.Reduce) and not op.is_local]
        self.reduced = {axis for op in reductions for axis in grid if axis not in names(op.at)}
        inner_terms = (_terms_within(op, grid) for op in reductions if names(op.at))
        self.inner_terms = min(inner_terms, default=1)
        """The terms that one point of the grid gives each result, at the least."""
        self.has_many_results = any(names(op.at) for op in reductions)
        self.slots = min((op.spread for op in reductions), default=1)
        self.reduces_columns = bool(self.reduced) and self.order[-1] not in self.reduced
        strided = [x for nest in nests for x in transposed_moves(nest, grid).items()]
        self.transposed = {axis for _, axis in strided} if splits_reductions else set()
        self.beyond_transposed = {
            name: run
            for op, axis in strided
            if isinstance(run := grid[axis], int) and run < self.transpose_side
            for name in grid
            if coefficient(op.at, name) == run
        }
        """The axes along which a transposed operand goes on from a short run, and the run's length.
        """
        least = estimate(product(self.main.values())) // NEGLIGIBLE
        large = (n.extents for n in nests if estimate(product(n.extents.values())) >= least)
        self.column_axes = {list(loops)[-1] for loops in large if loops.keys() - grid}
        self.continued = (
            _continuing_axes(nests[0]) if self.has_one_nest and not reductions else set()
        )
        self.short_runs = _short_runs(main) & grid.keys() - self.reduced
        self.whole = self.reduced
        if splits_reductions:
            self.whole = set() if self.transposed else self._whole_axes()

    def _whole_axes(self) -> set[str]:
        """Returns the reduction axes that one task covers, so that they need no partial results."""
        short = {axis for axis in sorted(self.reduced) if self._is_short(axis)}
        if short == self.reduced or not self.has_one_nest:
            return short
        kept = product(extent for axis, extent in self.grid.items() if axis not in self.reduced)
        per_task = self.column_band if self.reduces_columns else 1
        return (
            self.reduced if self.sizes.at_least(kept, self.costs.target.cores * per_task) else short
        )

    def _is_short(self, axis: str) -> bool:
        """Returns whether one task can cover the axis. Only a row's length gets a guard."""
        extent, is_last = self.grid[axis], axis == self.order[-1]
        if is_last and len(self.grid) > 1:
            return self.sizes.at_most(extent, self.costs.cached_elements)
        inner = self.order[self.order.index(axis) :]
        terms = product(self.grid[name] for name in inner if name in self.reduced)
        limit = self.costs.tallest_column if self.reduces_columns else self.costs.cached_elements
        return self.has_one_nest and isinstance(terms, int) and terms <= limit

    def shape(self) -> TileShape:
        """Grows the box from the fastest axis outwards, until it holds enough elements."""
        covered = product(extent for name, extent in self.main.items() if name not in self.grid)
        tile: dict[str, Index] = {}
        for axis, extent in reversed(self.grid.items()):
            wanted = simplify(self._wanted(axis, covered, self._terms_in(tile)), {})
            if isinstance(wanted, int) and wanted > WIDEST_VECTOR:
                wanted = round_up(wanted, WIDEST_VECTOR)
            longest = (
                2 * wanted
                if isinstance(wanted, int)
                else self.costs.shortest_run * (axis == self.order[-1])
            )
            is_near = isinstance(extent, int) and extent < longest
            is_whole = axis in self.whole or axis in self.short_runs
            tile[axis] = extent if is_whole or is_near else wanted
            covered = covered * simplify(minimum(tile[axis], extent), {})
        shape = TileShape(self.grid, tile, can_transpose=bool(self.transposed))
        self._chunk(shape)
        return shape

    def _terms_in(self, tile: Mapping[str, Index]) -> Index:
        """Returns the terms that some of a tile's axes give each result, at the least."""
        sides = (minimum(tile[axis], self.grid[axis]) for axis in tile if axis in self.reduced)
        return self.inner_terms * product(side for side in sides if isinstance(side, int))

    def _band(self, axis: str) -> int | None:
        """Returns the groups in a tile, if this axis is theirs and many rows repeat their run."""
        if not has_groups(self.main_nest, self.grid) or axis != self.order[-2]:
            return None
        width, costs = estimate(self.main[self.order[-1]]), self.costs
        if axis in self.reduced or width >= costs.full_run:
            return None
        band = groups_in_a_run(self.main_nest, width)
        has_tasks = estimate(self.grid[axis]) >= band * costs.target.cores
        rows = product(self.main[name] for name in self.order[:-2] if name not in self.grid)
        return band if has_tasks and self.sizes.at_least(rows, NEGLIGIBLE) else None

    def _wanted(self, axis: str, covered: Index, terms: Index) -> Index:
        costs, position = self.costs, self.order.index(axis)
        before, after = self.order[:position], self.order[position + 1 :]
        if self.transposed and not after:
            return self.transpose_side
        if axis in self.transposed or (self.transposed and axis in self.beyond_transposed):
            across = self.main[self.order[-1]]
            side = self.transpose_side * max(self.transpose_side // estimate(across), 1)
            return ceildiv(side, self.beyond_transposed.get(axis, 1))
        if not self.transposed.isdisjoint(before):
            return 1
        if axis in self.continued:
            return ceildiv(costs.full_run, self.main[self.order[-1]])
        if after and not self.continued.isdisjoint(before):
            return SIDE_BY_SIDE if len(after) == 1 else 1
        if band := self._band(axis):
            return band
        only_streams = self.has_one_nest and not self.reduces_columns
        wanted = ceildiv(self.stream_elements if only_streams else costs.tile_elements, covered)
        if axis == list(self.grid)[-1]:
            if self.reduces_columns and axis not in self.reduced:
                wanted = minimum(wanted, self.column_band)
            if not set(before) <= self.grid.keys():
                run = product(self.main[name] for name in after)
                affordable = minimum(ceildiv(costs.full_run, run), costs.cached_elements // covered)
                affordable = minimum(affordable, ceildiv(self.grid[axis], costs.target.cores))
                wanted = maximum(wanted, maximum(ceildiv(costs.shortest_run, run), affordable))
                is_vector = run == 1 or axis in self.column_axes
                if not is_vector:  # So few bands should be equal. Those of whole vectors cannot be.
                    wanted = ceildiv(self.grid[axis], ceildiv(self.grid[axis], wanted))
            if axis in self.column_axes:
                wanted = round_up(wanted, WIDEST_VECTOR // 2)
        if axis in self.reduced and after and self.has_many_results and not only_streams:
            wanted = maximum(wanted, ceildiv(MIN_TILE_ROWS, terms))
        if axis == self.together and axis not in self.reduced:
            wanted = round_up(wanted, 2 * costs.busy_rows)
        return wanted

    def _chunk(self, shape: TileShape) -> None:
        """Bounds the number of partial results, by lengthening tasks along one reduction axis."""
        split = [axis for axis in self.grid if axis in self.reduced and not shape.is_whole(axis)]
        if not split:
            return
        axis = max(split, key=lambda each: estimate(shape.tasks(each)))
        others = product(shape.tasks(each) for each in self.grid if each != axis)
        shape.is_spread = self.slots > 1 and self.has_one_nest and len(self.grid) == 1
        most = min(self.slots, MAX_CHUNKS) if shape.is_spread else MAX_CHUNKS
        length = ceildiv(self.grid[axis], maximum(most // others, 1))
        if self.has_many_results and (self.reduces_columns or not self.has_one_nest):
            terms = self._terms_in({name: n for name, n in shape.tile.items() if name != axis})
            length = maximum(length, ceildiv(NEGLIGIBLE * _PARTIAL_BYTES // ELEMENT_BYTES, terms))
        shape.chunked, shape.chunk = axis, round_up(length, shape.tile[axis])
        if self.has_one_nest and not self.transposed:
            shape.tile[axis] = shape.chunk


def choose_tile_shape(kernel: loop.Kernel, sizes: Sizes, splits_reductions: bool) -> TileShape:
    return _Chooser(kernel, sizes, splits_reductions).shape()
