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

import copy
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Self

from xdsl.ir import Operation, SSAValue

from fusec.costs import (
    NEGLIGIBLE,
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
from fusec.dialects.ranges import Conditions, Extents
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.dialects.target import L1, VECTOR_BITS, Target
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import bound_names
from fusec.lowering.lanes import shuffle
from fusec.lowering.loop_nests import add_branch, add_loop, producers_of
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.channelwise import (
    SharingBody,
)
from fusec.targets.cpu.schedule.contraction import HALF, Contraction
from fusec.targets.cpu.schedule.dot_instructions import DotProducts, groups_of_columns
from fusec.targets.cpu.schedule.dots import (
    multiply_add,
)
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.packed_block import PackedBlock
from fusec.targets.cpu.schedule.pieces import Piece
from fusec.targets.cpu.schedule.prefetching import Prefetcher
from fusec.targets.cpu.schedule.subnests import kernel_of
from fusec.targets.cpu.schedule.transposing import SQUARE
from fusec.targets.cpu.schedule.vector_body import is_padded

LONGEST_BLOCK = 384
"""The most terms that are added one after the other. More would lose too much to rounding."""


def _shortest_block(target: Target) -> int:
    """Returns the terms beside which it is negligible to load, add to and store an accumulator."""
    units = target.arithmetic_units
    return round(NEGLIGIBLE * (units / target.load_units + 1 + units / target.store_units))


class ProductBody(SharingBody):
    """A vector body that fuses the multiplication into the addition."""

    accumulator: Register
    has_fma: bool
    copied: Container[Operation] = ()
    """The ops whose last copies still hold, as those of the second operand do from row to row."""

    def _copy_op(self, op: Operation) -> None:
        if op not in self.copied:
            super()._copy_op(op)

    def _reduce(self, op: loop.Reduce) -> None:
        term, so_far = op.operands[0], self.accumulator.get(self.scalars)
        if so_far.dtype.is_float:
            assert isinstance(term.owner, Operation)
            a, b = (self._get(operand, self.lanes) for operand in term.owner.operands)
            self.accumulator.set(multiply_add(a, b, so_far, self.has_fma))
        else:
            self.accumulator.set(so_far + self._get(term, self.lanes))


class _PairingBody(ProductBody):
    """A body for half a register of columns, in which two rows in turn share a multiply-add."""

    waiting: Scalar | None = None
    """The first operand of the pair's first row."""

    def _reduce(self, op: loop.Reduce) -> None:
        so_far, lanes = self.accumulator.get(self.scalars), self.lanes
        product = op.operands[0].owner
        assert isinstance(product, Operation)
        if so_far.lanes == lanes:
            super()._reduce(op)
        elif self.waiting is None:
            self.waiting = self._get(product.operands[0], 2 * lanes)
        else:
            a, b = self._get(product.operands[0], 2 * lanes), self._get(product.operands[1], lanes)
            a = shuffle(self.waiting, a, [*range(lanes), *range(3 * lanes, 4 * lanes)])
            b = shuffle(b, b, [*range(lanes)] * 2)
            self.accumulator.set(multiply_add(a, b, so_far, self.has_fma))
            self.waiting = None


class MicroKernel:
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
        contraction.group_terms()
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
        local = self.errors.pop(0) if self.nest.packed_terms else None
        self.sums = self.errors.pop(0) if self.nest.pass_terms else None
        kept = (*self.outer, self.columns)
        self.blocks = self._choose_blocks({a: n for a, n in self.extents.items() if a not in kept})
        self.blocks_before = self.blocks.before + self.reduce.resume
        self.packed_block = None if local is None else PackedBlock(contraction, self.blocks, local)

    def _choose_blocks(self, terms: Extents) -> Blocks:
        """Chooses blocks of which a panel's part fits in the first-level cache."""
        contraction = self.contraction
        longest = LONGEST_BLOCK // (1 if contraction.run else contraction.step)
        longest = longest if self.dtype.is_float else LONGEST_BLOCK
        if self.sums:
            return Blocks(terms, longest, self.nest.pass_terms)
        if self.nest.packed_terms:
            multiple = SQUARE if contraction.is_transposed else 1
            steps = self.nest.packed_terms * contraction.group // contraction.step
            return Blocks(terms, steps, multiple)
        target, step = self.costs.target, contraction.reduction_step
        most = max(_shortest_block(target) * contraction.group // contraction.step, 1)
        if isinstance(step, int):
            room, each = target.cache_bytes[L1], abs(step) * contraction.panel_type.numpy.itemsize
            if self._has_a_line_for_each_row():
                most = max(room // (each + self.height * target.line_bytes), most)
            else:
                most = max(power_of_two_within(room) // each, most)
        return Blocks(terms, min(most, longest))

    def _has_a_line_for_each_row(self) -> bool:
        """Returns whether the first operand takes a cache line for each row and term of a tile.

        Later tiles read the rest of those lines, so they too must stay in the cache.
        """
        if (load := self.contraction.scattered_load) is None or not self.row:
            return False
        origin = dict.fromkeys(bound_names(kernel_of(self.nest)), 0)
        first, second = (substitute(load.at, origin | {self.row: n}) for n in (0, 1))
        return abs(estimate(second - first)) >= elements_per_line(load.buffer)

    def emit(self, scalars: ScalarBuilder) -> None:
        for name in self.outer:
            scalars = scalars if name == self.row else add_loop(scalars, name, self.extents[name])
        # Widening a block into a local takes about as long as two rows do by themselves.
        count, few = self.row_count, 2 if self.contraction.widens_panels else 1
        is_few = isinstance(count, int) and count <= few
        if self._streams_weights() and (is_few or self._may_have_any_rows()):
            self._row_by_row().emit_panels(add_branch(scalars, few - count))
            if is_few:
                return
            scalars = add_branch(scalars, count - few - 1)
        self.emit_panels(scalars)

    def _streams_weights(self) -> bool:
        """Returns whether the second operand is read from end to end of its panels, in memory."""
        contraction, load = self.contraction, self.contraction.panel_load
        is_plain = (
            not contraction.is_channelwise and self.nest.swept is None and self.nest.lead == 0
        )
        return is_plain and contraction.is_packed and load is not None and not load.is_local

    def _may_have_any_rows(self) -> bool:
        """Returns whether a size gives the rows, and they are not the pixels of images."""
        load, sizes = self.contraction.load_of(0), map(str, kernel_of(self.nest).sizes)
        is_matrix = load is not None and coefficient(load.at, self.row) is not None
        return is_matrix and not names(self.row_count).isdisjoint(sizes)

    def _row_by_row(self) -> Self:
        """Returns this micro-kernel with tiles of one row, which read the panels themselves."""
        single = copy.copy(self)
        single.height, single.packed_block = 1, None
        return single

    def emit_panels(self, scalars: ScalarBuilder) -> None:
        if self.sums:
            self._block_in_passes(self.blocks.add_loops(scalars), self.sums)
        elif self.contraction.goes_by_panels:
            for panel in self._panels(scalars):
                self._pack_block(block := self.blocks.add_loops(panel))
                self._rows(block)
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
            self._store_result(self._sum_so_far(inside, row, piece), row, piece, ())

    def _each_vector(self, scalars: ScalarBuilder) -> Iterator[tuple[ScalarBuilder, Index, Piece]]:
        """Yields a body that runs for each row, with that row, for each piece of the columns."""
        row = variable(self.row) if self.row else 0
        for panel in self._panels(scalars):
            inside = add_loop(panel, self.row, self.row_count) if self.row else panel
            yield from ((inside, row, piece) for piece in self._pieces())

    def _sum_so_far(self, scalars: ScalarBuilder, row: Index, piece: Piece) -> Scalar:
        assert self.sums is not None
        type_, at = value_type(self.dtype, piece.lanes), self._kept_at(row, piece)
        load = scalars.insert(loop.Load.make([self.sums], [type_], at=at))
        return scalars.wrap(load.result, self.dtype)

    def _pack_block(self, scalars: ScalarBuilder) -> None:
        if (block := self.packed_block) and self.contraction.is_transposed:
            block.transpose(scalars, self.first, self.width, self.remaining, self.register_lanes)
        elif block:
            block.copy(scalars, self.first, self._pieces())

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
        yield add_branch(scalars, rest - 1)

    def _short_height(self) -> int:
        return min(self.costs.busy_rows, self.height)

    def _rows(self, scalars: ScalarBuilder) -> None:
        """Emits full tiles of rows, and then short ones, so that few rows are left over."""
        if not self.row:
            self._tile(scalars, [0], 0)
            return
        extent, height = self.row_count, self.height
        short, count = self._short_height(), ceildiv(extent, height)
        is_rare = self.remaining is not None and self.first != 0 and not isinstance(extent, int)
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
        accumulators = [x.accumulators([initial(scalars, row, x) for row in rows]) for x in pieces]
        self.accumulators = accumulators
        real = [x if end is None or not n else minimum(x, end - 1) for n, x in enumerate(rows)]
        self._multiply(self._terms(scalars, real, number), real, pieces)
        for position, row in enumerate(rows):
            is_real = () if end is None or not position else (end - 1 - row,)
            for piece, registers in zip(pieces, accumulators, strict=True):
                accumulator = piece.part_of_row(registers[position].get(scalars), position)
                if self.sums:
                    at = self._kept_at(row, piece)
                    scalars.insert(loop.Store.make([accumulator.value, self.sums], at=at))
                else:
                    self._store_result(accumulator, row, piece, is_real)

    def _multiply(
        self, scalars: ScalarBuilder, rows: Sequence[Index], pieces: Sequence[Piece]
    ) -> None:
        """Adds one step's terms to the tile's accumulators."""
        contraction = self.contraction
        if self.reduce.dot:
            dots = DotProducts(contraction, [{self.row: x} for x in rows], pieces, self._groups)
            if contraction.run:
                dots.add_run(scalars, self.accumulators, self.first, self.costs.target.has("fma"))
            else:
                dots.add(scalars, self.accumulators)
            return
        bodies = [self._body(scalars, piece) for piece in pieces]
        second = set(producers_of(contraction.factor(1)))
        for half, (number, row) in itertools.product(range(contraction.step), enumerate(rows)):
            for piece, body, registers in zip(pieces, bodies, self.accumulators, strict=True):
                body.accumulator, body.copied = registers[number], second if number else set()
                if not number:
                    self._read_block(body, piece, half)
                position = {self.columns: self.first + piece.lane, self.row: row, HALF: half}
                body.copy(self.nest, position)

    def _groups(self, scalars: ScalarBuilder, piece: Piece, half: int) -> Scalar:
        """Returns a piece of the second operand, with a group of terms for each column."""
        contraction = self.contraction
        if self.packed_block is None:
            return groups_of_columns(contraction, scalars, self.first, piece, half)
        body = ProductBody(scalars, piece.lanes * contraction.group, None)
        self._read_block(body, piece, half)
        return body.evaluate(contraction.factor(1), {})

    def _read_block(self, body: ProductBody, piece: Piece, half: int) -> None:
        """Has the body take the second operand from the packed block, if there is one."""
        if block := self.packed_block:
            body.values[block.value] = block.load(body.scalars, piece, half)
            body.copied = set(producers_of(block.value))

    @property
    def prefetcher(self) -> Prefetcher:
        return Prefetcher(
            self.contraction, self.blocks, self.row, self.height, self.first, self.width
        )

    def _terms(self, scalars: ScalarBuilder, rows: Sequence[Index], tile: Index) -> ScalarBuilder:
        """Inserts a tile's loops over a block or a pass, and returns their body."""
        if self.sums:
            return self.prefetcher.terms_of_pass(scalars, self.first_term)
        return self.prefetcher.terms(scalars, rows, tile)

    def _pieces(self) -> list[Piece]:
        """Splits a panel into powers of two, such as 48 columns into 32 and 16.

        LLVM would take a vector of any other length apart, lane by lane, at every term.
        """
        pieces, offset, half = [], 0, self.register_lanes // 2 * self._pairs_rows()
        width = self.width - half
        while offset < width:
            lanes = 1 << (width - offset).bit_length() - 1
            remaining = None if self.remaining is None else self.remaining - offset
            is_whole = isinstance(remaining, int) and remaining >= lanes
            remaining = None if is_whole else remaining
            pieces.append(Piece(offset, lanes, remaining, lanes == half))
            offset += lanes
        return pieces

    def _pairs_rows(self) -> bool:
        """Returns whether the panel ends in half a register, which two rows could share.

        That takes a blend of their broadcasts, which only a wider panel has in registers anyway.
        The narrowest registers have no halves that are vectors themselves.
        """
        if not isinstance(self.remaining, int) or self.remaining < self.register_lanes:
            return False
        has_halves = self.costs.target.vector_bits > min(VECTOR_BITS)
        is_plain = not self.contraction.is_channelwise and not self.reduce.dot
        suits = has_halves and self.dtype.is_float and is_plain
        return suits and 2 * (self.width - self.remaining) >= self.register_lanes

    def _body(self, scalars: ScalarBuilder, piece: Piece) -> ProductBody:
        kind = _PairingBody if piece.is_paired else ProductBody
        body = kind(scalars, piece.lanes, piece.remaining)
        body.has_fma = self.costs.target.has("fma")
        return body

    def _kept_at(self, row: Index, piece: Piece) -> Index:
        """Returns an address in a local. Only panels under way at once need a place."""
        if self.contraction.goes_by_panels:
            return row * self.lanes + piece.lane
        return row * round_up(self.extents[self.columns], self.lanes) + self.first + piece.lane

    def _carried_error(self, scalars: ScalarBuilder, row: Index, piece: Piece) -> Scalar:
        """Returns a block's initial value: the rounding error of adding the block before it."""
        zero = scalars.constant(0, self.dtype, piece.lanes)
        if not self.errors:
            return zero
        at, when = self._kept_at(row, piece), (self.blocks_before - 2,)
        load = loop.Load.make(self.errors, [zero.value.type], at=at, when=when)
        return scalars.wrap(scalars.insert(load).result)

    def _in_use(self, piece: Piece) -> Conditions:
        """Returns the mask that a store of the result needs."""
        return () if is_padded(self.reduce.buffer) else piece.in_use

    def _store_result(
        self, accumulator: Scalar, row: Index, piece: Piece, is_real: Conditions
    ) -> None:
        in_use = self._in_use(piece)
        scalars, buffer = accumulator.builder, self.reduce.buffer
        at = substitute(self.reduce.at, {self.columns: self.first + piece.lane, self.row: row})
        if is_real:
            scalars = add_branch(scalars, *is_real)
        accumulator = block = scalars.wrap(accumulator.value)
        if self.blocks_before != 0:
            when = (self.blocks_before - 1, *in_use)
            load = scalars.insert(
                loop.Load.make([buffer], [accumulator.value.type], at=at, when=when)
            )
            accumulator += scalars.wrap(load.result)
            if self.errors:
                later = add_branch(scalars, when[0])
                lost = later.wrap(block.value) - (
                    later.wrap(accumulator.value) - later.wrap(load.result)
                )
                kept = where(lost.is_finite(), lost, 0)
                place = self._kept_at(row, piece)
                later.insert(loop.Store.make([kept.value, *self.errors], at=place, when=in_use))
        scalars.insert(loop.Store.make([accumulator.value, buffer], at=at, when=in_use))
