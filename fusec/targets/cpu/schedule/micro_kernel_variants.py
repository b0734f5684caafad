"""The micro-kernels for channelwise contractions and for dot products, and the choice of one."""

from collections.abc import Sequence
from functools import reduce

from fusec.costs import (
    power_of_two_within,
)
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    substitute,
    variable,
)
from fusec.dialects.ranges import Conditions, Extents
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import L1
from fusec.lowering.loop_nests import add_loop
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.channelwise import (
    Slide,
    is_multiple,
    unrolled_terms,
)
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.dots import (
    emit_dots,
)
from fusec.targets.cpu.schedule.micro_kernel import MicroKernel, ProductBody
from fusec.targets.cpu.schedule.pieces import Piece
from fusec.targets.cpu.schedule.prefetching import prefetch_run


class _SlidingEmitter(MicroKernel):
    """Emits a channelwise contraction, as `channelwise.py` describes."""

    def _rows(self, scalars: ScalarBuilder) -> None:
        """Emits only full tiles. The last moves back, as rows that repeat could share no loads."""
        extent, height = self.row_count, self.height
        tile = variable(self.row) if self.row else 0
        self.first_new_row = first = tile * height
        is_exact = is_multiple(extent, height)
        first = first if is_exact else maximum(minimum(first, extent - height), 0)
        inside = add_loop(scalars, self.row, ceildiv(extent, height)) if self.row else scalars
        end = None if is_exact or (isinstance(extent, int) and extent >= height) else extent
        self._tile(inside, [first + row for row in range(height)], tile, end)

    def _in_use(self, piece: Piece) -> Conditions:
        """Even in a padded local, the lanes beyond a piece may be the next panel's."""
        return piece.in_use

    def _store_result(
        self, accumulator: Scalar, row: Index, piece: Piece, is_real: Conditions
    ) -> None:
        is_new = () if isinstance(gap := row - self.first_new_row, int) else (gap,)
        super()._store_result(accumulator, row, piece, (*is_real, *is_new))

    def _body(self, scalars: ScalarBuilder, piece: Piece) -> ProductBody:
        body = super()._body(scalars, piece)
        body.used = min(piece.lanes, self.width - piece.offset)
        return body

    def _pieces(self) -> list[Piece]:
        """Makes a piece of each register of an irregular operand, as it has its own shuffle."""
        if not self.contraction.is_irregular:
            return super()._pieces()
        lanes, pieces = self.register_lanes, list[Piece]()
        columns = self.width if self.remaining is None else self.remaining
        for offset in range(0, self.width, lanes):
            is_whole = isinstance(rest := columns - offset, int) and rest >= lanes
            pieces.append(Piece(offset, lanes, None if is_whole else rest))
        return pieces

    def _terms(self, scalars: ScalarBuilder, rows: Sequence[Index], tile: Index) -> ScalarBuilder:
        """Emits the terms a few at a time, where no edge is in the way, and a loop for the rest."""
        blocks, load = self.blocks, self.contraction.load_of(0)
        assert load is not None
        self.prefetcher.for_epilogue(scalars, rows)
        scalars, name, start, stop = blocks.add_outer_terms(scalars)
        longest = estimate(blocks.inner.get(name, blocks.length))
        step, first = unrolled_terms(longest), variable(f"{name}.first")
        steps = scalars.insert(loop.For.make(var=first, start=start, stop=stop, step=step))
        scalars, whole = ScalarBuilder(steps.body), [rows[0] + n for n in range(len(rows))]
        slide = Slide(load, self.row, whole, name, [first + n for n in range(step)])
        when = slide.interior(self.contraction.is_packed, {self.columns, *self.nest.gathered})
        when += () if is_multiple(stop - start, step) else (stop - first - step,)
        when += () if rows[-1] == whole[-1] else (rows[-1] - whole[-1],)
        inside = ScalarBuilder(scalars.insert(loop.If.make(when=when)).body)
        for piece, registers in zip(self._pieces(), self.accumulators, strict=True):
            (body := self._body(inside, piece)).known = when
            for number, position in slide.positions():
                body.accumulator = registers[number]
                body.copy(self.nest, {self.columns: self.first + piece.lane, **position})
        otherwise = scalars.insert(loop.If.make(when=(-1 - reduce(minimum, (0, *when)),)))
        return add_loop(ScalarBuilder(otherwise.body), name, minimum(first + step, stop), first)


class _DotEmitter(MicroKernel):
    """Emits tiles of dot products, as `dots.py` describes."""

    def _short_height(self) -> int:
        """Returns a height below the full one. Every row has accumulators enough for its units."""
        return max(min(self.costs.busy_rows, self.height - 1), 1)

    def _choose_blocks(self, terms: Extents) -> Blocks:
        """Chooses blocks whose columns stay in the first-level cache, with the next block's."""
        each = self.contraction.panel_type.numpy.itemsize * self.contraction.step
        fitting = self.costs.capacity(L1) // (2 * self.lanes * each)
        return Blocks(terms, power_of_two_within(fitting), self.register_lanes)

    def _tile(
        self, scalars: ScalarBuilder, rows: Sequence[Index], number: Index, end: Index | None = None
    ) -> None:
        contraction, b, (piece,) = self.contraction, self.contraction.panel_load, self._pieces()
        assert b is not None
        count = self.lanes if self.remaining is None else self.remaining
        offsets = range(count if isinstance(count, int) else self.lanes)
        columns = [{self.columns: self.first + minimum(n, count - 1)} for n in offsets]
        real = [{self.row: x if end is None else minimum(x, end - 1)} for x in rows]
        blocks, tiles = self.blocks, ceildiv(self.row_count, self.height)

        def prefetch(inside: ScalarBuilder) -> None:
            """Prefetches this tile's share of the next block, or of the next panel."""
            pace = ceildiv(self.register_lanes, tiles)
            share = (number * blocks.terms + blocks.term) // self.register_lanes * pace
            next_panel = self.lanes * self.contraction.column_step
            # Where a panel has few blocks, the next would be too near to hide memory's latency.
            is_long = minimum(maximum(blocks.count - 2, 0), 1)
            ahead = next_panel + is_long * (blocks.to_next(b.at, next_panel) - next_panel)
            ahead = self.nest.lead or ahead
            for position in columns:
                at = substitute(b.at, position) + (share - blocks.term) * contraction.step + ahead
                prefetch_run(inside, b, at, 1, level=1)

        runs = (contraction.factor(0), real), (contraction.factor(1), columns)
        sums = emit_dots(scalars, blocks, self.reduce, *runs, prefetch)
        for row, total in zip(rows, sums, strict=True):
            if self.errors:
                total += self._carried_error(scalars, row, piece)
            self._store_result(total, row, piece, () if end is None else (end - 1 - row,))


def emit_contraction(contraction: Contraction, scalars: ScalarBuilder) -> None:
    other = _DotEmitter if contraction.takes_dots else MicroKernel
    (_SlidingEmitter if contraction.is_channelwise else other)(contraction).emit(scalars)
