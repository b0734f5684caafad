"""Emits a contraction's micro-kernel, which keeps a tile of accumulators in registers.

    for each panel of columns:
        for each block of terms:        this part of the panel stays in cache
            for each few rows:
                for each term:          acc[row, :] += a[row, term] * b[term, :]

Where the second operand is not packed beforehand, the blocks are shorter and go around the panels.
Terms that lie far apart would evict each other, so each block of those is first packed into a
local. In a long sum, the rounding error of adding one block is carried into the next.

An element's terms are added in the same order wherever it lies in a tile.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.costs import (
    ELEMENT_BYTES,
    NEGLIGIBLE,
    CostModel,
    costs_of,
    power_of_two_within,
)
from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    dot,
    minimum,
    names,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.dialects.target import L1, Target
from fusec.dialects.tensors import dense_strides
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import add_loop
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.limits import (
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height
from fusec.targets.cpu.schedule.vector_body import VectorBody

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

    @property
    def panel_load(self) -> loop.Load | None:
        return next(
            (op for op in _backward_slice(self.product.operands[1]) if isinstance(op, loop.Load)),
            None,
        )

    @property
    def reduction_step(self) -> Index:
        """The stride of a panel along the reduction axis. In a packed operand it equals `lanes`."""
        load, last_axis = self.panel_load, list(self.nest.extents)[-2]
        return (load and coefficient(load.at, last_axis)) or self.lanes

    @property
    def is_packed(self) -> bool:
        return self.reduction_step == self.lanes

    def needs_block_packing(self, grid: Collection[str]) -> bool:
        step, load = self.reduction_step, self.product.operands[1].owner
        reduction_axes = self.nest.extents.keys() - names(self.reduce.at) - {*grid}
        is_near = isinstance(step, int) and abs(step) <= WIDEST_VECTOR
        return len(reduction_axes) == 1 and isinstance(load, loop.Load) and not is_near

    def tallest_tile(self, costs: CostModel) -> int:
        lanes = costs.target.lanes(max(Accumulator.of(self.reduce).dtype.bits, 32))
        return tile_height(costs, -(-self.lanes // lanes))

    def reuses_panel_along(self, name: str) -> bool:
        ops = (op for op in _backward_slice(self.product.operands[1]) if isinstance(op, Op))
        return not any(name in each.names for op in ops for each in op.expressions())


def contractions_in(kernel: loop.Kernel) -> list[Contraction]:
    return [*filter(None, map(Contraction.of, kernel.nests()))]


class _Body(VectorBody):
    """A vector body that fuses the multiplication into the addition."""

    accumulator: Register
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
            self.accumulator.set(a.fma(b, so_far))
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
    remaining: Index | None

    def __init__(self, contraction: Contraction) -> None:
        self.contraction = contraction
        self.costs = costs_of(contraction.nest)
        self.nest, self.reduce, self.lanes = contraction.nest, contraction.reduce, contraction.lanes
        self.extents = self.nest.extents
        self.dtype = Accumulator.of(self.reduce).dtype
        self.columns = contraction.columns
        self.outer = [n for n in self.extents if n in names(self.reduce.at) - {self.columns}]
        self.reduction_axes = [n for n in self.extents if n not in (*self.outer, self.columns)]
        self.row = next(filter(contraction.reuses_panel_along, reversed(self.outer)), "")
        self.height = self.nest.height
        self.errors = list(self.reduce.operands[1:-1])
        self.packed_block = self.errors.pop(0) if self.nest.packed_terms else None
        self._choose_block()

    def _choose_block(self) -> None:
        """Chooses a block: the innermost reduction axes that fit in cache, and part of the next."""
        target, step = self.costs.target, self.contraction.reduction_step
        most = min(_shortest_block(target), LONGEST_BLOCK)
        if isinstance(step, int):
            room = power_of_two_within(target.cache_bytes[L1])
            fitting = room // (abs(step) * self.dtype.numpy.itemsize)
            most = min(max(fitting, most), LONGEST_BLOCK)
        self.split, inside = len(self.reduction_axes) - 1, 1
        while self.split > 0:
            extent = self.extents[self.reduction_axes[self.split]]
            if not isinstance(extent, int) or inside * extent > most:
                break
            self.split, inside = self.split - 1, inside * extent
        extent = self.extents[self.reduction_axes[self.split]]
        self.length: Index = most // inside
        if isinstance(extent, int):
            self.length = ceildiv(extent, max(round(extent * inside / most), 1))
        self.length = self.nest.packed_terms or self.length
        self.block_terms = self.length * inside

    def emit(self, scalars: ScalarBuilder) -> None:
        for name in self.outer:
            scalars = scalars if name == self.row else add_loop(scalars, name, self.extents[name])
        if self.contraction.is_packed:
            for panel in self._panels(scalars):
                self._rows(self._blocks(panel))
        else:
            block = self._blocks(scalars)
            for panel in self._panels(self._reduction_loops(block)) if self.packed_block else ():
                self._pack_block(panel)
            for panel in self._panels(block):
                self._rows(panel)

    def _packed_at(self, lane: Index) -> Index:
        term = variable(self.reduction_axes[0]) - self.block * self.length
        return self.first * self.length + term * self.lanes + lane

    def _pack_block(self, scalars: ScalarBuilder) -> None:
        load = self.contraction.panel_load
        assert load is not None and self.packed_block is not None
        position = {self.columns: self.first + loop.LANE}
        at = substitute(load.at, position)
        when = tuple(substitute(each, position) for each in load.when)
        if self.remaining is not None:
            when += (self.remaining - 1 - loop.LANE,)
        type_ = value_type(self.dtype, self.lanes)
        value = scalars.insert(loop.Load.make([load.buffer], [type_], at=at, when=when))
        scalars.insert(
            loop.Store.make([value.result, self.packed_block], at=self._packed_at(loop.LANE))
        )
        lead = max(self.costs.prefetch_bytes // (self.costs.shortest_run * ELEMENT_BYTES), 1)
        ahead = substitute(at, {loop.LANE.text: 0}) + lead * self.contraction.reduction_step
        for column in range(0, self.lanes, elements_per_line(load.buffer)):
            scalars.insert(loop.Prefetch.make([load.buffer], at=ahead + column))

    def _panels(self, scalars: ScalarBuilder) -> Iterator[ScalarBuilder]:
        """Yields the body of the loop over whole panels, then that of the last, partial panel."""
        extent = self.extents[self.columns]
        if (whole := extent // self.lanes) != 0:
            self.first, self.remaining = variable(self.columns) * self.lanes, None
            yield add_loop(scalars, self.columns, whole)
        if (rest := extent - whole * self.lanes) != 0:
            self.first, self.remaining = whole * self.lanes, rest
            yield ScalarBuilder(scalars.insert(loop.If.make(when=(rest - 1,))).body)

    def _blocks(self, scalars: ScalarBuilder) -> ScalarBuilder:
        *around, split = self.reduction_axes[: self.split + 1]
        for name in around:
            scalars = add_loop(scalars, name, self.extents[name])
        count = ceildiv(self.extents[split], self.length)
        self.block = 0 if count == 1 else variable(f"{split}.block")
        strides = dense_strides((*(self.extents[name] for name in around), count))
        self.blocks_before = dot((*map(variable, around), self.block), strides)
        return scalars if count == 1 else add_loop(scalars, f"{split}.block", count)

    def _reduction_loops(self, scalars: ScalarBuilder) -> ScalarBuilder:
        """Inserts the loops over one block of the reduction axes, and returns their body."""
        split, *innermost = self.reduction_axes[self.split :]
        start = self.block * self.length
        scalars = add_loop(scalars, split, minimum(start + self.length, self.extents[split]), start)
        for name in innermost:
            scalars = add_loop(scalars, name, self.extents[name])
        return scalars

    def _rows(self, scalars: ScalarBuilder) -> None:
        """Emits full tiles of rows, and then short ones, so that few rows are left over."""
        if not self.row:
            self._tile(scalars, [0], 0)
            return
        extent, height = self.extents[self.row], self.height
        count = ceildiv(extent, height)
        short = self.costs.busy_rows
        shortened: Index = 0
        if isinstance(extent, int) and extent < height:
            short, shortened = extent, 1
        elif short < height and (self.remaining is None or isinstance(extent, int)):
            shortened = minimum((count * height - extent) // (height - short), count)
        tile, full = variable(self.row), count - shortened
        for start, stop, side in ((0, full, height), (full, count, short)):
            if start != stop:
                first = start * height + (tile - start) * side
                rows = [first + row for row in range(side)]
                is_exact = full * height + shortened * short == extent or stop != count
                inside = add_loop(scalars, self.row, stop, start)
                self._tile(
                    inside, rows, tile, None if is_exact and isinstance(extent, int) else extent
                )

    def _tile(
        self, scalars: ScalarBuilder, rows: Sequence[Index], number: Index, end: Index | None = None
    ) -> None:
        """Emits one micro-kernel. A row past the `end` repeats the last, and is not stored."""
        pieces = self._pieces()
        accumulators = [
            [Register(self._carried_error(scalars, row, piece)) for row in rows] for piece in pieces
        ]
        self._prefetch_for_epilogue(scalars, rows)
        inside = self._reduction_loops(scalars)
        bodies = [self._body(inside, piece) for piece in pieces]
        self._prefetch(inside, number)
        for position, row in enumerate(rows):
            clamped = row if end is None or not position else minimum(row, end - 1)
            for piece, body, registers in zip(pieces, bodies, accumulators, strict=True):
                body.accumulator = registers[position]
                body.copy(self.nest, {self.columns: self.first + piece.lane, self.row: clamped})
        for position, row in enumerate(rows):
            is_real = () if end is None or not position else (end - 1 - row,)
            for piece, body, registers in zip(pieces, bodies, accumulators, strict=True):
                accumulator = registers[position].get(scalars)
                self._store_result(
                    accumulator, row, piece, is_real, body.stored_in(self.reduce.buffer)
                )

    def _pieces(self) -> list[_Piece]:
        """Splits a panel into powers of two, such as 48 columns into 32 and 16.

        LLVM would take a vector of any other length apart, lane by lane, at every term.
        """
        pieces, offset = [], 0
        while offset < self.lanes:
            lanes = 1 << (self.lanes - offset).bit_length() - 1
            remaining = None if self.remaining is None else self.remaining - offset
            if not isinstance(remaining, int) or remaining > 0:
                is_whole = isinstance(remaining, int) and remaining >= lanes
                pieces.append(_Piece(offset + loop.LANE, lanes, None if is_whole else remaining))
            offset += lanes
        return pieces

    def _body(self, scalars: ScalarBuilder, piece: _Piece) -> _Body:
        body = _Body(scalars, piece.lanes, piece.remaining, lambda *_: None, {})
        if self.packed_block and (replaced := self.contraction.panel_load):
            type_, at = value_type(self.dtype, piece.lanes), self._packed_at(piece.lane)
            load = scalars.insert(loop.Load.make([self.packed_block], [type_], at=at))
            body.packed_load = replaced, scalars.wrap(load.result, self.dtype)
        return body

    def _error_at(self, row: Index, piece: _Piece) -> Index:
        """Returns a rounding error's address. Only panels under way at once need a place."""
        if self.contraction.is_packed:
            return row * self.lanes + piece.lane
        return row * round_up(self.extents[self.columns], self.lanes) + self.first + piece.lane

    def _carried_error(self, scalars: ScalarBuilder, row: Index, piece: _Piece) -> Scalar:
        """Returns a block's initial value: the rounding error of adding the block before it."""
        zero = scalars.constant(0, self.dtype, piece.lanes)
        if not self.errors:
            return zero
        at, when = self._error_at(row, piece), (self.blocks_before - 2,)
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
                place = self._error_at(row, piece)
                later.insert(loop.Store.make([kept.value, *self.errors], at=place))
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

    def _prefetch(self, scalars: ScalarBuilder, tile: Index) -> None:
        """Prefetches this tile's share of the next block, since all of it would stall one tile."""
        if (load := self.contraction.panel_load) is None:
            return
        per_line, step = elements_per_line(load.buffer), self.contraction.reduction_step
        at = substitute(load.at, {self.columns: self.first}) + self.block_terms * step
        if self.contraction.is_packed:
            split, *innermost = self.reduction_axes[self.split :]
            position = variable(split) - self.block * self.length
            for name in innermost:
                position = position * self.extents[name] + variable(name)
            tiles = ceildiv(self.extents.get(self.row, 1), self.height)
            pace = minimum(ceildiv(step, tiles), per_line)
            at += (tile * self.block_terms + position) * pace - position * step
        else:
            at += minimum(tile, max(self.lanes // per_line, 1) - 1) * per_line
        scalars.insert(loop.Prefetch.make([load.buffer], at=at, level=2))


def emit_contraction(contraction: Contraction, scalars: ScalarBuilder) -> None:
    _Emitter(contraction).emit(scalars)
