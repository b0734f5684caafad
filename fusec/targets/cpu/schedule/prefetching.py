"""Emits a micro-kernel's loops over terms, with prefetches for what its next tiles will read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fusec.costs import (
    costs_of,
)
from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.target import MEMORY
from fusec.lowering.loop_nests import add_branch, add_loop
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.contraction import STEP_START, Contraction
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.transposing import MEMBER


@dataclass
class Prefetcher:
    """The prefetches of one panel, which has `width` columns from `first` on."""

    contraction: Contraction
    blocks: Blocks
    row: str
    height: int
    first: Index
    width: int

    def __post_init__(self) -> None:
        contraction = self.contraction
        self.nest, self.columns = contraction.nest, contraction.columns
        self.lanes = contraction.lanes
        self.row_count = self.nest.extents.get(self.row, 1)
        self.blocks_before = self.blocks.before + contraction.reduce.resume

    def for_epilogue(self, scalars: ScalarBuilder, rows: Sequence[Index]) -> None:
        wanted = [op for op in self.nest.body.ops if isinstance(op, loop.Prefetch)]
        if not wanted:
            return
        if self.blocks_before != 0:
            scalars = ScalarBuilder(scalars.insert(loop.If.make(when=(-self.blocks_before,))).body)
        for op, row in itertools.product(wanted, rows):
            for column in range(0, self.lanes, elements_per_line(op.buffer)):
                position = {self.row: row, self.columns: self.first + column}
                scalars.insert(op.clone()).at = substitute(op.at, position)

    def terms_of_pass(self, scalars: ScalarBuilder, first_term: Index) -> ScalarBuilder:
        """Inserts the loop over a pass, which prefetches the same columns of a later one."""
        scalars = self.blocks.add_terms(scalars, first_term, self.nest.pass_terms)
        load = self.contraction.panel_load
        assert load is not None
        run = self.nest.extents[self.columns] * loop.element_of(load.buffer).numpy.itemsize
        lead = round_up(ceildiv(costs_of(self.nest).prefetch_bytes, run), self.nest.pass_terms)
        return self._with_lead(scalars, load, lead * self.contraction.reduction_step)

    def _with_lead(self, scalars: ScalarBuilder, load: loop.Load, lead: Index) -> ScalarBuilder:
        """Prefetches what lies `lead` elements beyond all that a step reads of the panel."""
        at = substitute(load.at, {self.columns: self.first}) + lead
        for member in range(self.contraction.step):
            prefetch_run(scalars, load, substitute(at, {MEMBER: member}), self.width, 1)
        return scalars

    def terms(self, scalars: ScalarBuilder, rows: Sequence[Index], tile: Index) -> ScalarBuilder:
        """Inserts a tile's loops over a block, with its share of the prefetches for the next.

        All at once they would stall the tile, so they are spread among its terms.
        """
        self.for_epilogue(scalars, rows)
        load, step = self.contraction.panel_load, self.contraction.reduction_step
        tiles, blocks = ceildiv(self.row_count, self.height), self.blocks
        if load is not None and self.nest.lead != 0:
            return self._with_lead(blocks.add_terms(scalars), load, self.nest.lead)
        if load is not None and self.nest.packed_terms and not self.contraction.is_packed:
            return self._terms_with_runs_ahead(scalars, load, tile, tiles)
        if load is not None and self.height == 1 and self.contraction.is_packed:
            return self._terms_with_panel_ahead(scalars, load)
        scalars = self._terms_with_rows_ahead(scalars, rows)
        self._scattered_terms_ahead(scalars, rows[0] + tile % len(rows))
        if load is not None and not self._is_only_block(load):
            pace, line = ceildiv(step, tiles), elements_per_line(load.buffer)
            pace = pace if self.contraction.is_packed else minimum(pace, line)
            ahead = (blocks.terms - blocks.term) * step + (tile * blocks.terms + blocks.term) * pace
            at = substitute(load.at, {self.columns: self.first}) + ahead
            prefetch_run(scalars, load, at, 1, level=2)
            if self.contraction.is_packed and not (isinstance(pace, int) and pace <= line):
                # Each of a few tiles has several lines to ask for.
                prefetch_run(add_branch(scalars, pace - line - 1), load, at + line, pace - line, 2)
        return scalars

    def _terms_with_panel_ahead(self, scalars: ScalarBuilder, load: loop.Load) -> ScalarBuilder:
        """Prefetches all that a later step will read, as one row alone cannot hide the wait."""
        scalars, step = self.blocks.add_terms(scalars), self.contraction.reduction_step
        nbytes = costs_of(self.nest).bytes_in_flight(MEMORY)
        lead = nbytes // self.contraction.panel_type.numpy.itemsize
        at = substitute(load.at, {self.columns: self.first})
        prefetch_run(scalars, load, at + lead, step, level=1)
        return scalars

    def _scattered_terms_ahead(self, scalars: ScalarBuilder, row: Index) -> None:
        """Prefetches a row of the first operand's next block, if each term has a line of its own.

        Neighbouring rows share those lines, so one row of each tile covers most of the block.
        """
        blocks, load = self.blocks, self.contraction.scattered_load
        if load is None or not self.row or blocks.before == 0:
            return
        onwards = sum(coefficient(load.at, name) or 0 for name in list(blocks.around)[-1:])
        at = substitute(load.at, {self.row: row}) + blocks.to_next(load.at, onwards)
        prefetch_run(scalars, load, at, 1, level=2)

    def _is_only_block(self, load: loop.Load) -> bool:
        """Returns whether every tile of every task reads the same block of the second operand."""
        columns = self.nest.extents[self.columns]
        own = {self.columns, self.blocks.axis, *self.blocks.inner}
        is_narrow = isinstance(columns, int) and columns <= self.lanes
        return is_narrow and self.blocks.before == 0 and names(load.at) <= own | STEP_START.keys()

    def _terms_with_runs_ahead(
        self, scalars: ScalarBuilder, load: loop.Load, tile: Index, tiles: Index
    ) -> ScalarBuilder:
        """Prefetches the runs that the next block will be packed from, one every few terms.

        After the last block comes the first of the next task, whose columns follow this one's.
        """
        blocks, contraction = self.blocks, self.contraction
        terms = blocks.first_terms * contraction.step
        across = (terms, contraction.reduction_step // contraction.step)
        count, step = (self.lanes, contraction.column_step) if contraction.is_transposed else across
        share = ceildiv(count, tiles)
        steps = ceildiv(blocks.stop - blocks.start, share)
        scalars = add_loop(scalars, "run", share)
        origin = {self.columns: self.first, blocks.axis: blocks.start}
        at = substitute(load.at, origin | dict.fromkeys(blocks.inner, 0))
        at += blocks.to_next(load.at, self.nest.extents[self.columns] * contraction.column_step)
        at += minimum(tile * share + variable("run"), count - 1) * step
        # A run need not start at a line, so it may end in one more.
        length = (terms if contraction.is_transposed else self.width) + 1
        prefetch_run(scalars, load, at, length, level=2)
        return blocks.add_terms(scalars, blocks.start + variable("run") * steps, steps)

    def _terms_with_rows_ahead(
        self, scalars: ScalarBuilder, rows: Sequence[Index]
    ) -> ScalarBuilder:
        """Prefetches the next tile's rows of the first operand, if each task has new ones."""
        blocks, load = self.blocks, self.contraction.streamed_load
        step = None if load is None else coefficient(load.at, self.row)
        each = self.contraction.step
        if load is None or not step or blocks.inner or coefficient(load.at, blocks.axis) != each:
            return blocks.add_terms(scalars)
        per_line = max(elements_per_line(load.buffer) // each, 1)
        scalars, first = blocks.add_parts(scalars, per_line)
        # After a block's last tile comes the next block's first, and then the next task's.
        below = rows[0] + len(rows)
        is_last = minimum(maximum(below + 1 - self.row_count, 0), 1)
        onwards = blocks.to_next(load.at, self.row_count * step) - below * step
        for row in rows:
            at = substitute(load.at, {blocks.axis: first, self.row: row})
            prefetch_run(scalars, load, at + len(rows) * step + is_last * onwards, 1, level=2)
        return blocks.add_terms(scalars, first, per_line)


def prefetch_run(
    scalars: ScalarBuilder, load: loop.Load, at: Index, length: Index, level: int
) -> None:
    per_line, at = elements_per_line(load.buffer), substitute(at, STEP_START)
    if not isinstance(length, int):
        scalars = add_loop(scalars, "line", ceildiv(length, per_line))
        at, length = at + variable("line") * per_line, 1
    for offset in range(0, length, per_line):
        scalars.insert(loop.Prefetch.make([load.buffer], at=at + offset, level=level))
