"""Emits a contraction's micro-kernel, which keeps a tile of accumulators in registers.

    for each panel of columns:
        for each block of terms:        this part of the panel stays in cache
            for each few rows:
                for each term:          acc[row, :] += a[row, term] * b[term, :]

Where the second operand is not packed beforehand, the blocks go around the panels. Terms that lie
far apart would evict each other, and a transposed operand has no vectors of columns, so each block
of a panel is then first packed into a local. While one block is multiplied, the next is prefetched.
In a long sum, the rounding error of adding one block is carried into the next.

A few rows would take longer to pack the operand than to multiply it. They read it in place, in
*passes* over all the panels for a few terms each, and keep their accumulators in the local.

An element's terms are added in the same order wherever it lies in a tile.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.costs import (
    NEGLIGIBLE,
    CostModel,
    costs_of,
    power_of_two_within,
)
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    calls,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import Conditions, Extents
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.dialects.target import L1, Target
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import add_loop
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.channelwise import (
    SharingBody,
    Slide,
    is_multiple,
    sliding_height,
    unrolled_terms,
)
from fusec.targets.cpu.schedule.dots import (
    DOT_COLUMNS,
    can_take_dots,
    dot_rows,
    emit_dots,
    multiply_add,
)
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height
from fusec.targets.cpu.schedule.transposing import SQUARE, emit_packing

LONGEST_BLOCK = 384
"""The most terms that are added one after the other. More would lose too much to rounding."""


def _shortest_block(target: Target) -> int:
    """Returns the terms beside which it is negligible to load, add to and store an accumulator."""
    units = target.arithmetic_units
    return round(NEGLIGIBLE * (units / target.load_units + 1 + units / target.store_units))


def _backward_slice(value: SSAValue) -> list[Operation]:
    op = value.owner
    if not isinstance(op, Operation) or isinstance(op, loop.Local):
        return []
    return [*(each for operand in op.operands for each in _backward_slice(operand)), op]


@dataclass
class Contraction:
    """A nest that ends with a `loop.reduce` that has `lanes`. Its last loop is the columns."""

    nest: loop.Nest
    reduce: loop.Reduce

    @staticmethod
    def of(nest: loop.Nest) -> "Contraction | None":
        last = nest.body.last_op
        return Contraction(nest, last) if isinstance(last, loop.Reduce) and last.lanes else None

    @property
    def lanes(self) -> int:
        assert self.reduce.lanes is not None
        return self.reduce.lanes

    @property
    def columns(self) -> str:
        return list(self.nest.extents)[-1]

    @property
    def product(self) -> Operation:
        op = self.reduce.operands[0].owner
        assert isinstance(op, Operation)
        return op

    def load_of(self, operand: int) -> loop.Load | None:
        ops = _backward_slice(self.product.operands[operand])
        return next((op for op in ops if isinstance(op, loop.Load)), None)

    @property
    def panel_load(self) -> loop.Load | None:
        return self.load_of(1)

    @property
    def is_channelwise(self) -> bool:
        """If true, the first operand varies by column too."""
        load = self.load_of(0)
        return load is not None and self.columns in names(load.at)

    @property
    def is_irregular(self) -> bool:
        """If true, the first operand has no one stride along the columns, as with small groups."""
        load = self.load_of(0)
        return load is not None and coefficient(load.at, self.columns) is None

    def row_extents(self, grid: Collection[str]) -> list[Index]:
        """Returns the extent of each loop along which the second operand is reused."""
        kept, extents = names(self.reduce.at).union(grid) - {self.columns}, self.nest.extents
        return [n for name, n in extents.items() if name in kept and self.reuses_panel_along(name)]

    @property
    def streamed_load(self) -> loop.Load | None:
        """The load of the first operand in a tiled kernel, if no task rereads the last one's."""
        load, kernel = self.product.operands[0].owner, self.nest.parent_op()
        if isinstance(load, loop.Load) and isinstance(kernel, loop.Kernel):
            is_new = any(task.text in names(load.at) for task, _ in kernel.grid[-1:])
            return load if is_new and self.columns not in names(load.at) else None
        return None

    @property
    def reduction_step(self) -> Index:
        """The stride of a panel along the reduction axis. In a packed operand it equals `lanes`."""
        load, last_axis = self.panel_load, list(self.nest.extents)[-2]
        return (load and coefficient(load.at, last_axis)) or self.lanes

    @property
    def is_packed(self) -> bool:
        return self.reduction_step == self.lanes

    @property
    def goes_by_panels(self) -> bool:
        """If true, each panel is finished before the next. Otherwise each block is."""
        return self.is_packed or self.takes_dots

    @property
    def column_step(self) -> Index:
        """The stride of a panel from column to column."""
        load = self.panel_load
        return (load and coefficient(load.at, self.columns)) or 1

    @property
    def is_transposed(self) -> bool:
        """If true, the second operand is contiguous along its terms, and not its columns."""
        return self.reduction_step == 1 and self.column_step != 1

    @property
    def takes_dots(self) -> bool:
        """If true, the lanes run along the terms, as `dots.py` describes."""
        if self.lanes != DOT_COLUMNS or not self.is_transposed or self.is_channelwise:
            return False
        a, b = (each.owner for each in self.product.operands)
        if not isinstance(a, loop.Load) or not isinstance(b, loop.Load):
            return False
        suits = can_take_dots(costs_of(self.nest), loop.element_of(a.buffer))
        return suits and coefficient(a.at, list(self.nest.extents)[-2]) == 1

    @property
    def needs_block_packing(self) -> bool:
        step, load = self.reduction_step, self.product.operands[1].owner
        is_near = isinstance(step, int) and abs(step) <= WIDEST_VECTOR
        is_plain = isinstance(load, loop.Load) and not self.is_channelwise
        return is_plain and not self.takes_dots and (self.is_transposed or not is_near)

    def tallest_tile(self, costs: CostModel, grid: Collection[str]) -> int:
        lanes = costs.target.lanes(max(Accumulator.of(self.reduce).dtype.bits, 32))
        vectors = -(-self.lanes // lanes)
        if not self.is_channelwise:
            return dot_rows(costs) if self.takes_dots else tile_height(costs, vectors)
        terms = list(self.nest.extents.values())[-2]
        return sliding_height(costs, vectors, self.row_extents(grid), terms, self.is_irregular)

    def reuses_panel_along(self, name: str) -> bool:
        ops = (op for op in _backward_slice(self.product.operands[1]) if isinstance(op, Op))
        return not any(name in each.names for op in ops for each in op.expressions())


def contractions_in(kernel: loop.Kernel) -> list[Contraction]:
    return [*filter(None, map(Contraction.of, kernel.nests()))]


class _Body(SharingBody):
    """A vector body that fuses the multiplication into the addition."""

    accumulator: Register
    has_fma: bool
    packed_load: tuple[Operation, Scalar] | None = None
    """The load of the second operand, and the value from the packed block that replaces it."""

    def _copy_op(self, op: Operation) -> None:
        if self.packed_load and op is self.packed_load[0]:
            self.values[op.results[0]] = self.packed_load[1].value
        else:
            super()._copy_op(op)

    def _reduce(self, op: loop.Reduce) -> None:
        term, so_far = op.operands[0], self.accumulator.get(self.scalars)
        if so_far.dtype.is_float:
            assert isinstance(term.owner, Operation)
            a, b = (self._get(operand, self.lanes) for operand in term.owner.operands)
            self.accumulator.set(multiply_add(a, b, so_far, self.has_fma))
        else:
            self.accumulator.set(so_far + self._get(term, self.lanes))


class _Piece(NamedTuple):
    """Some of a panel's columns, which make one vector."""

    lane: Index
    """The place of each lane in the panel."""
    lanes: int
    remaining: Index | None


class _Emitter:
    first: Index
    """The first column of the panel."""
    width: int
    """The columns of the panel, with the padding of its last vector."""
    remaining: Index | None
    """The columns in use, if the panel is a partial one."""
    first_term: Index
    """The first term of the pass."""
    accumulators: list[list[Register]]
    """The tile's accumulator for each piece and row."""

    def __init__(self, contraction: Contraction) -> None:
        self.contraction = contraction
        self.costs = costs_of(contraction.nest)
        self.nest, self.reduce, self.lanes = contraction.nest, contraction.reduce, contraction.lanes
        self.extents = self.nest.extents
        self.dtype = Accumulator.of(self.reduce).dtype
        self.columns = contraction.columns
        self.outer = [n for n in self.extents if n in names(self.reduce.at) - {self.columns}]
        self.row = next(filter(contraction.reuses_panel_along, reversed(self.outer)), "")
        self.row_count, self.height = self.extents.get(self.row, 1), self.nest.height
        self.register_lanes = self.costs.target.lanes(max(self.dtype.bits, 32))
        self.errors = list(self.reduce.operands[1:-1])
        self.packed_block = self.errors.pop(0) if self.nest.packed_terms else None
        self.sums = self.errors.pop(0) if self.nest.pass_terms else None
        kept = (*self.outer, self.columns)
        self.blocks = self._choose_blocks({a: n for a, n in self.extents.items() if a not in kept})
        self.blocks_before = self.blocks.before + self.reduce.resume

    def _choose_blocks(self, terms: Extents) -> Blocks:
        """Chooses blocks of which a panel's part fits in the first-level cache."""
        if self.sums:
            return Blocks(terms, LONGEST_BLOCK, self.nest.pass_terms)
        if self.packed_block:
            multiple = SQUARE if self.contraction.is_transposed else 1
            return Blocks(terms, self.nest.packed_terms, multiple)
        target, step = self.costs.target, self.contraction.reduction_step
        most = _shortest_block(target)
        if isinstance(step, int):
            room = power_of_two_within(target.cache_bytes[L1])
            most = max(room // (abs(step) * self.dtype.numpy.itemsize), most)
        return Blocks(terms, min(most, LONGEST_BLOCK))

    def emit(self, scalars: ScalarBuilder) -> None:
        for name in self.outer:
            scalars = scalars if name == self.row else add_loop(scalars, name, self.extents[name])
        if self.sums:
            self._block_in_passes(self.blocks.add_loops(scalars), self.sums)
        elif self.contraction.goes_by_panels:
            for panel in self._panels(scalars):
                self._rows(self.blocks.add_loops(panel))
        else:
            for panel in self._panels(self.blocks.add_loops(scalars)):
                self._pack_block(panel)
                self._rows(panel)

    def _block_in_passes(self, scalars: ScalarBuilder, sums: SSAValue) -> None:
        for inside, row, piece in self._each_vector(scalars):
            start = self._carried_error(inside, row, piece)
            inside.insert(loop.Store.make([start.value, sums], at=self._kept_at(row, piece)))
        each_pass, self.first_term = self.blocks.add_parts(scalars, self.nest.pass_terms)
        for panel in self._panels(each_pass):
            self._rows(panel)
        for inside, row, piece in self._each_vector(scalars):
            in_use = self._body(inside, piece).stored_in(self.reduce.buffer)
            self._store_result(self._sum_so_far(inside, row, piece), row, piece, (), in_use)

    def _each_vector(self, scalars: ScalarBuilder) -> Iterator[tuple[ScalarBuilder, Index, _Piece]]:
        """Yields a body that runs for each row, with that row, for each piece of the columns."""
        row = variable(self.row) if self.row else 0
        for panel in self._panels(scalars):
            inside = add_loop(panel, self.row, self.row_count) if self.row else panel
            yield from ((inside, row, piece) for piece in self._pieces())

    def _sum_so_far(self, scalars: ScalarBuilder, row: Index, piece: _Piece) -> Scalar:
        assert self.sums is not None
        type_, at = value_type(self.dtype, piece.lanes), self._kept_at(row, piece)
        load = scalars.insert(loop.Load.make([self.sums], [type_], at=at))
        return scalars.wrap(load.result, self.dtype)

    def _pack_block(self, scalars: ScalarBuilder) -> None:
        load = self.contraction.panel_load
        if load is None or self.packed_block is None:
            return
        if self.contraction.is_transposed:
            self._transpose_block(scalars, load, self.packed_block)
            return
        scalars = self.blocks.add_terms(scalars)
        for piece in self._pieces():
            position = {self.columns: self.first + piece.lane}
            at = substitute(load.at, position)
            when = tuple(substitute(each, position) for each in load.when)
            if piece.remaining is not None:
                when += (piece.remaining - 1 - loop.LANE,)
            type_ = value_type(self.dtype, piece.lanes)
            value = scalars.insert(loop.Load.make([load.buffer], [type_], at=at, when=when))
            place = self.blocks.term * self.lanes + piece.lane
            scalars.insert(loop.Store.make([value.result, self.packed_block], at=place))

    def _transpose_block(self, scalars: ScalarBuilder, load: loop.Load, local: SSAValue) -> None:
        """Packs a block in squares, which may spill past the last term but not the last column."""
        blocks = self.blocks
        last, start, stop = blocks.axis, blocks.start, blocks.stop
        for name, extent in blocks.inner.items():
            scalars = add_loop(scalars, last, stop, start)
            last, start, stop = name, 0, extent
        column, term = variable(f"{self.columns}.packed"), variable(f"{last}.packed")
        position = {self.columns: self.first + column, last: start + term}
        when = tuple(substitute(each, position) for each in load.when)
        if self.remaining is not None:
            when += (self.remaining - 1 - column,)
        loops = (column, self.width), (term, stop - start)
        nest = loop.Nest.make(loops=loops, vector=term, transposed=column)
        at = substitute(load.at, position)
        copy = loop.Load.make([load.buffer], [load.result.type], at=at, when=when)
        place = substitute(self.blocks.term, position) * self.lanes + column
        nest.body.add_ops([copy, loop.Store.make([copy.result, local], at=place)])
        side = math.gcd(self.lanes, self.register_lanes)
        emit_packing(nest, scalars, side * max(self.dtype.bits, 8))
        nest.erase()

    def _last_columns(self) -> int | None:
        """Returns the columns of the partial panel, if only the last of some tiles has one."""
        extent = self.extents[self.columns]
        for name in names(extent):
            side = substitute(extent, {name: 0})
            for call in calls(extent) if isinstance(side, int) and side % self.lanes == 0 else ():
                for rest in (call.left, call.right):
                    total = rest + side * variable(name)
                    if isinstance(total, int) and extent == minimum(side, rest):
                        return total % self.lanes
        return None

    def _panels(self, scalars: ScalarBuilder) -> Iterator[ScalarBuilder]:
        """Yields the body of the loop over whole panels, then that of the last, partial panel."""
        extent, self.width = self.extents[self.columns], self.lanes
        if (whole := extent // self.lanes) != 0:
            self.first, self.remaining = variable(self.columns) * self.lanes, None
            yield add_loop(scalars, self.columns, whole)
        if (rest := extent - whole * self.lanes) == 0 or self._last_columns() == 0:
            return
        self.first, self.remaining = whole * self.lanes, self._last_columns() or rest
        if isinstance(self.remaining, int):
            self.width = min(self.remaining + -self.remaining % self.register_lanes, self.lanes)
        elif self.lanes % (4 * self.register_lanes) == 0:
            # Half a panel still keeps the processor busy, and wastes less.
            self.width, half = self.lanes // 2, variable(self.columns)
            self.first, self.remaining = self.first + half * self.width, rest - half * self.width
            yield add_loop(scalars, self.columns, ceildiv(rest, self.width))
            return
        yield ScalarBuilder(scalars.insert(loop.If.make(when=(rest - 1,))).body)

    def _short_height(self) -> int:
        return min(self.costs.busy_rows, self.height)

    def _rows(self, scalars: ScalarBuilder) -> None:
        """Emits full tiles of rows, and then short ones, so that few rows are left over."""
        if not self.row:
            self._tile(scalars, [0], 0)
            return
        extent, height = self.row_count, self.height
        short, count = self._short_height(), ceildiv(extent, height)
        is_rare = self.remaining is not None and not isinstance(extent, int)
        full: Index = 0
        if is_rare or short == height or (isinstance(extent, int) and extent < height):
            short = min(extent, height) if isinstance(extent, int) else height
        else:
            # Each short tile in the place of a full one takes away some of the rows to spare.
            spare = count * height - extent
            replaced = spare // (height - short)
            is_ragged = minimum(spare, 1) - minimum(replaced, 1)
            full = maximum(count - replaced - is_ragged * (math.lcm(height, short) // height), 0)
        tile, rest = variable(self.row), extent - full * height
        if full != 0:
            rows = [tile * height + row for row in range(height)]
            self._tile(add_loop(scalars, self.row, full), rows, tile)
        if rest != 0:
            rows = [full * height + tile * short + row for row in range(short)]
            inside = add_loop(scalars, self.row, ceildiv(rest, short))
            self._tile(inside, rows, full + tile, None if rest % short == 0 else extent)

    def _tile(
        self, scalars: ScalarBuilder, rows: Sequence[Index], number: Index, end: Index | None = None
    ) -> None:
        """Emits one micro-kernel. A row past the `end` repeats the last, and is not stored."""
        pieces = self._pieces()
        initial = self._sum_so_far if self.sums else self._carried_error
        accumulators = [[Register(initial(scalars, row, x)) for row in rows] for x in pieces]
        self.accumulators = accumulators
        real = [x if end is None or not n else minimum(x, end - 1) for n, x in enumerate(rows)]
        inside = self._terms_of_pass(scalars) if self.sums else self._terms(scalars, real, number)
        bodies = [self._body(inside, piece) for piece in pieces]
        for position, clamped in enumerate(real):
            for piece, body, registers in zip(pieces, bodies, accumulators, strict=True):
                body.accumulator = registers[position]
                body.copy(self.nest, {self.columns: self.first + piece.lane, self.row: clamped})
        for position, row in enumerate(rows):
            is_real = () if end is None or not position else (end - 1 - row,)
            for piece, body, registers in zip(pieces, bodies, accumulators, strict=True):
                accumulator = registers[position].get(scalars)
                if self.sums:
                    at = self._kept_at(row, piece)
                    scalars.insert(loop.Store.make([accumulator.value, self.sums], at=at))
                else:
                    in_use = body.stored_in(self.reduce.buffer)
                    self._store_result(accumulator, row, piece, is_real, in_use)

    def _pieces(self) -> list[_Piece]:
        """Splits a panel into powers of two, such as 48 columns into 32 and 16.

        LLVM would take a vector of any other length apart, lane by lane, at every term.
        """
        pieces, offset = [], 0
        while offset < self.width:
            lanes = 1 << (self.width - offset).bit_length() - 1
            remaining = None if self.remaining is None else self.remaining - offset
            is_whole = isinstance(remaining, int) and remaining >= lanes
            pieces.append(_Piece(offset + loop.LANE, lanes, None if is_whole else remaining))
            offset += lanes
        return pieces

    def _body(self, scalars: ScalarBuilder, piece: _Piece) -> _Body:
        body = _Body(scalars, piece.lanes, piece.remaining)
        body.has_fma = self.costs.target.has("fma")
        if self.packed_block and (replaced := self.contraction.panel_load):
            type_ = value_type(self.dtype, piece.lanes)
            at = self.blocks.term * self.lanes + piece.lane
            load = scalars.insert(loop.Load.make([self.packed_block], [type_], at=at))
            body.packed_load = replaced, scalars.wrap(load.result, self.dtype)
        return body

    def _kept_at(self, row: Index, piece: _Piece) -> Index:
        """Returns an address in a local. Only panels under way at once need a place."""
        if self.contraction.goes_by_panels:
            return row * self.lanes + piece.lane
        return row * round_up(self.extents[self.columns], self.lanes) + self.first + piece.lane

    def _carried_error(self, scalars: ScalarBuilder, row: Index, piece: _Piece) -> Scalar:
        """Returns a block's initial value: the rounding error of adding the block before it."""
        zero = scalars.constant(0, self.dtype, piece.lanes)
        if not self.errors:
            return zero
        at, when = self._kept_at(row, piece), (self.blocks_before - 2,)
        load = loop.Load.make(self.errors, [zero.value.type], at=at, when=when)
        return scalars.wrap(scalars.insert(load).result)

    def _store_result(
        self,
        accumulator: Scalar,
        row: Index,
        piece: _Piece,
        is_real: Conditions,
        in_use: Conditions,
    ) -> None:
        scalars, buffer = accumulator.builder, self.reduce.buffer
        at = substitute(self.reduce.at, {self.columns: self.first + piece.lane, self.row: row})
        if is_real:
            scalars = ScalarBuilder(scalars.insert(loop.If.make(when=is_real)).body)
        accumulator = block = scalars.wrap(accumulator.value)
        if self.blocks_before != 0:
            when = (self.blocks_before - 1, *in_use)
            load = scalars.insert(
                loop.Load.make([buffer], [accumulator.value.type], at=at, when=when)
            )
            accumulator += scalars.wrap(load.result)
            if self.errors:
                later = ScalarBuilder(scalars.insert(loop.If.make(when=when[:1])).body)
                lost = later.wrap(block.value) - (
                    later.wrap(accumulator.value) - later.wrap(load.result)
                )
                kept = where(lost.is_finite(), lost, 0)
                place = self._kept_at(row, piece)
                later.insert(loop.Store.make([kept.value, *self.errors], at=place, when=in_use))
        scalars.insert(loop.Store.make([accumulator.value, buffer], at=at, when=in_use))

    def _prefetch_for_epilogue(self, scalars: ScalarBuilder, rows: Sequence[Index]) -> None:
        wanted = [op for op in self.nest.body.ops if isinstance(op, loop.Prefetch)]
        if not wanted:
            return
        if self.blocks_before != 0:
            scalars = ScalarBuilder(scalars.insert(loop.If.make(when=(-self.blocks_before,))).body)
        for op, row in itertools.product(wanted, rows):
            for column in range(0, self.lanes, elements_per_line(op.buffer)):
                position = {self.row: row, self.columns: self.first + column}
                scalars.insert(op.clone()).at = substitute(op.at, position)

    def _terms_of_pass(self, scalars: ScalarBuilder) -> ScalarBuilder:
        """Inserts the loop over a pass, which prefetches the same columns of a later one."""
        scalars = self.blocks.add_terms(scalars, self.first_term, self.nest.pass_terms)
        load = self.contraction.panel_load
        assert load is not None
        run = self.extents[self.columns] * loop.element_of(load.buffer).numpy.itemsize
        lead = round_up(ceildiv(self.costs.prefetch_bytes, run), self.nest.pass_terms)
        at = substitute(load.at, {self.columns: self.first})
        _prefetch_run(scalars, load, at + lead * self.contraction.reduction_step, self.width, 1)
        return scalars

    def _terms(self, scalars: ScalarBuilder, rows: Sequence[Index], tile: Index) -> ScalarBuilder:
        """Inserts a tile's loops over a block, with its share of the prefetches for the next.

        All at once they would stall the tile, so they are spread among its terms.
        """
        self._prefetch_for_epilogue(scalars, rows)
        load, step = self.contraction.panel_load, self.contraction.reduction_step
        tiles, blocks = ceildiv(self.row_count, self.height), self.blocks
        if load is not None and self.packed_block:
            return self._terms_with_runs_ahead(scalars, load, tile, tiles)
        scalars = self._terms_with_rows_ahead(scalars, rows)
        if load is not None:
            pace = minimum(ceildiv(step, tiles), elements_per_line(load.buffer))
            ahead = (blocks.terms - blocks.term) * step + (tile * blocks.terms + blocks.term) * pace
            at = substitute(load.at, {self.columns: self.first}) + ahead
            _prefetch_run(scalars, load, at, 1, level=2)
        return scalars

    def _terms_with_runs_ahead(
        self, scalars: ScalarBuilder, load: loop.Load, tile: Index, tiles: Index
    ) -> ScalarBuilder:
        """Prefetches the runs that the next block will be packed from, one every few terms.

        After the last block comes the first of the next task, whose columns follow this one's.
        """
        blocks, contraction = self.blocks, self.contraction
        across = (blocks.first_terms, contraction.reduction_step)
        count, step = (self.lanes, contraction.column_step) if contraction.is_transposed else across
        share = ceildiv(count, tiles)
        steps = ceildiv(blocks.stop - blocks.start, share)
        scalars = add_loop(scalars, "run", share)
        origin = {self.columns: self.first, blocks.axis: blocks.start}
        at = substitute(load.at, origin | dict.fromkeys(blocks.inner, 0))
        at += blocks.to_next(load.at, self.extents[self.columns] * contraction.column_step)
        at += minimum(tile * share + variable("run"), count - 1) * step
        # A run need not start at a line, so it may end in one more.
        length = (blocks.first_terms if contraction.is_transposed else self.width) + 1
        _prefetch_run(scalars, load, at, length, level=2)
        return blocks.add_terms(scalars, blocks.start + variable("run") * steps, steps)

    def _terms_with_rows_ahead(
        self, scalars: ScalarBuilder, rows: Sequence[Index]
    ) -> ScalarBuilder:
        """Prefetches the next tile's rows of the first operand, if each task has new ones."""
        blocks, load = self.blocks, self.contraction.streamed_load
        step = None if load is None else coefficient(load.at, self.row)
        if load is None or not step or blocks.inner or coefficient(load.at, blocks.axis) != 1:
            return blocks.add_terms(scalars)
        per_line = elements_per_line(load.buffer)
        scalars, first = blocks.add_parts(scalars, per_line)
        # After a block's last tile comes the next block's first, and then the next task's.
        below = rows[0] + len(rows)
        is_last = minimum(maximum(below + 1 - self.row_count, 0), 1)
        onwards = blocks.to_next(load.at, self.row_count * step) - below * step
        for row in rows:
            at = substitute(load.at, {blocks.axis: first, self.row: row})
            _prefetch_run(scalars, load, at + len(rows) * step + is_last * onwards, 1, level=2)
        return blocks.add_terms(scalars, first, per_line)


class _SlidingEmitter(_Emitter):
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

    def _store_result(
        self,
        accumulator: Scalar,
        row: Index,
        piece: _Piece,
        is_real: Conditions,
        in_use: Conditions,
    ) -> None:
        is_new = () if isinstance(gap := row - self.first_new_row, int) else (gap,)
        # Even in a padded local, the lanes beyond a piece may be the next panel's.
        in_use = () if piece.remaining is None else (piece.remaining - 1 - loop.LANE,)
        super()._store_result(accumulator, row, piece, (*is_real, *is_new), in_use)

    def _body(self, scalars: ScalarBuilder, piece: _Piece) -> _Body:
        body = super()._body(scalars, piece)
        body.used = min(piece.lanes, self.width - estimate(piece.lane - loop.LANE))
        return body

    def _pieces(self) -> list[_Piece]:
        """Makes a piece of each register of an irregular operand, as it has its own shuffle."""
        if not self.contraction.is_irregular:
            return super()._pieces()
        lanes, pieces = self.register_lanes, list[_Piece]()
        columns = self.width if self.remaining is None else self.remaining
        for offset in range(0, self.width, lanes):
            is_whole = isinstance(rest := columns - offset, int) and rest >= lanes
            pieces.append(_Piece(offset + loop.LANE, lanes, None if is_whole else rest))
        return pieces

    def _terms(self, scalars: ScalarBuilder, rows: Sequence[Index], tile: Index) -> ScalarBuilder:
        """Emits the terms a few at a time, where no edge is in the way, and a loop for the rest."""
        blocks, load = self.blocks, self.contraction.load_of(0)
        assert load is not None
        self._prefetch_for_epilogue(scalars, rows)
        name, start, stop, longest = blocks.axis, blocks.start, blocks.stop, blocks.length
        for inner, extent in blocks.inner.items():
            scalars = add_loop(scalars, name, stop, start)
            name, start, stop, longest = inner, 0, extent, estimate(extent)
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


class _DotEmitter(_Emitter):
    """Emits tiles of dot products, as `dots.py` describes."""

    def _short_height(self) -> int:
        """Returns a height below the full one. Every row has accumulators enough for its units."""
        return max(min(self.costs.busy_rows, self.height - 1), 1)

    def _choose_blocks(self, terms: Extents) -> Blocks:
        """Chooses blocks whose columns stay in the first-level cache, with the next block's."""
        fitting = self.costs.capacity(L1) // (2 * self.lanes * self.dtype.numpy.itemsize)
        return Blocks(terms, power_of_two_within(fitting), self.register_lanes)

    def _tile(
        self, scalars: ScalarBuilder, rows: Sequence[Index], number: Index, end: Index | None = None
    ) -> None:
        a, b, (piece,) = self.contraction.load_of(0), self.contraction.panel_load, self._pieces()
        assert a is not None and b is not None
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
            for position in columns:
                at = substitute(b.at, position) - blocks.term + share + ahead
                _prefetch_run(inside, b, at, 1, level=1)

        sums = emit_dots(scalars, blocks, (a, real), (b, columns), prefetch)
        in_use = self._body(scalars, piece).stored_in(self.reduce.buffer)
        for row, total in zip(rows, sums, strict=True):
            if self.errors:
                total += self._carried_error(scalars, row, piece)
            self._store_result(total, row, piece, () if end is None else (end - 1 - row,), in_use)


def _prefetch_run(
    scalars: ScalarBuilder, load: loop.Load, at: Index, length: Index, level: int
) -> None:
    per_line = elements_per_line(load.buffer)
    if not isinstance(length, int):
        scalars = add_loop(scalars, "line", ceildiv(length, per_line))
        at, length = at + variable("line") * per_line, 1
    for offset in range(0, length, per_line):
        scalars.insert(loop.Prefetch.make([load.buffer], at=at + offset, level=level))


def emit_contraction(contraction: Contraction, scalars: ScalarBuilder) -> None:
    other = _DotEmitter if contraction.takes_dots else _Emitter
    (_SlidingEmitter if contraction.is_channelwise else other)(contraction).emit(scalars)
