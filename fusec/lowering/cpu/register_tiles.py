"""Contractions: a few rows of totals, each a few vectors wide, stay in registers.

    for each panel of columns:
        for each block of terms:        this part of the panel stays in the first-level cache
            for each few rows:
                for each term:          totals[row, :] += a[row, term] * b[term, :]

An element's terms are added in the same order wherever it lies in a tile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusec.dialects import loop
from fusec.dialects.index import Index, ceildiv, minimum, names, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.cpu.machine import CACHE_LINE, register_count
from fusec.lowering.cpu.vector_body import VectorBody
from fusec.lowering.register import Register
from fusec.lowering.totals import Total

BLOCK_BYTES = 32 << 10
PREFETCH_LEVEL = 2
PF = 1
MOST_ROWS = 8
ROW_MULTIPLE = 24
"""Of every height of tile."""
SHORT_HEIGHTS = (4, 2)
"""Those of the last rows, where it is not known how many there are."""


def _cone(value: SSAValue) -> list[Operation]:
    op = value.owner
    if not isinstance(op, Operation) or isinstance(op, loop.Local):
        return []
    return [*(each for operand in op.operands for each in _cone(operand)), op]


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

    def reuses_panel_along(self, name: str) -> bool:
        ops = (op for op in _cone(self.product.operands[1]) if isinstance(op, Op))
        return not any(name in each.names for op in ops for each in op.expressions())

    def row(self, tile: Mapping[str, Index]) -> str | None:
        """The loop along which totals share a vector of the second operand."""
        kept = names(self.reduce.at) | tile.keys()
        loops = (name for name in self.nest.extents if name in kept and tile.get(name) != 1)
        return next(filter(self.reuses_panel_along, reversed([*loops])), None)


def contractions_in(kernel: loop.Kernel) -> list[Contraction]:
    return [*filter(None, map(Contraction.of, kernel.nests()))]


class _Body(VectorBody):
    """Fuses the multiplication into the addition."""

    total: Register

    def _reduce(self, op: loop.Reduce) -> None:
        multiply = op.operands[0].owner
        assert isinstance(multiply, Operation)
        a, b = (self._get(operand, self.lanes) for operand in multiply.operands)
        so_far = self.total.get(self.scalars)
        self.total.set(a.fma(b, so_far) if a.dtype.is_float else a * b + so_far)


def _loop(scalars: ScalarBuilder, name: str, stop: Index, start: Index = 0) -> ScalarBuilder:
    return ScalarBuilder(
        scalars.insert(loop.For.make(var=variable(name), start=start, stop=stop)).body
    )


class _Emitter:
    def __init__(self, contraction: Contraction, vector_bits: int) -> None:
        self.contraction = contraction
        self.nest, self.reduce, self.lanes = contraction.nest, contraction.reduce, contraction.lanes
        self.extents = self.nest.extents
        self.dtype = Total.of(self.reduce).dtype
        self.columns = contraction.columns
        self.outer = [n for n in self.extents if n in names(self.reduce.at) - {self.columns}]
        self.terms = [n for n in self.extents if n not in (*self.outer, self.columns)]
        self.row = contraction.row({}) or ""
        vectors = ceildiv(self.lanes * max(self.dtype.bits, 32), vector_bits)
        assert isinstance(vectors, int)
        self.height = max(min((register_count(vector_bits) - 2) // vectors - 1, MOST_ROWS), 1)
        self._choose_block()

    def _choose_block(self) -> None:
        """The innermost loops of terms that fit, and a `length` of the one around them."""
        most = max(BLOCK_BYTES // (self.lanes * self.dtype.numpy.itemsize), 1)
        self.split, inside = len(self.terms) - 1, 1
        while self.split > 0:
            extent = self.extents[self.terms[self.split]]
            if not isinstance(extent, int) or inside * extent > most:
                break
            self.split, inside = self.split - 1, inside * extent
        extent = self.extents[self.terms[self.split]]
        self.length: Index = most // inside
        if isinstance(extent, int):
            self.length = ceildiv(extent, max(round(extent * inside / most), 1))
        self.block_size = self.length * inside * self.lanes

    def emit(self, scalars: ScalarBuilder) -> None:
        for name in self.outer:
            scalars = scalars if name == self.row else _loop(scalars, name, self.extents[name])
        extent = self.extents[self.columns]
        whole = extent // self.lanes
        if whole != 0:
            inside = _loop(scalars, self.columns, whole)
            self._panel(inside, variable(self.columns) * self.lanes, None)
        if (rest := extent - whole * self.lanes) != 0:
            last = scalars.insert(loop.If.make(when=(rest - 1,)))
            self._panel(ScalarBuilder(last.body), whole * self.lanes, rest)

    def _panel(self, scalars: ScalarBuilder, first: Index, remaining: Index | None) -> None:
        self.first, self.remaining = first, remaining
        *around, split = self.terms[: self.split + 1]
        for name in around:
            scalars = _loop(scalars, name, self.extents[name])
        count = ceildiv(self.extents[split], self.length)
        self.block = 0 if count == 1 else variable(f"{split}.block")
        scalars = scalars if count == 1 else _loop(scalars, f"{split}.block", count)
        self.blocks_before = sum(map(variable, around), self.block)
        if not self.row:
            self._tile(scalars, [0], 0, 0)
        elif self.nest.spare_rows is not None:
            self._known_rows(scalars, self.nest.spare_rows % self.height)
        else:
            self._unknown_rows(scalars)

    def _known_rows(self, scalars: ScalarBuilder, spare: int) -> None:
        extent, tile = self.extents[self.row], variable(self.row)
        if (count := extent // self.height) != 0:
            rows = [tile * self.height + row for row in range(self.height)]
            self._tile(_loop(scalars, self.row, count), rows, tile)
        if spare:
            last = scalars.insert(loop.If.make(when=(extent - count * self.height - 1,)))
            rows = [count * self.height + row for row in range(spare)]
            self._tile(ScalarBuilder(last.body), rows, count)

    def _unknown_rows(self, scalars: ScalarBuilder) -> None:
        """A row past the end repeats the last, and is not stored."""
        extent, tile = self.extents[self.row], variable(self.row)
        shorter = [h for h in SHORT_HEIGHTS if h < self.height and self.remaining is None]
        count = ceildiv(extent - max(shorter, default=0), self.height)
        rows = [tile * self.height + row for row in range(self.height)]
        self._tile(_loop(scalars, self.row, count), rows, tile, extent)
        rest = extent - count * self.height
        for height, next_height in zip(shorter, [*shorter[1:], 0], strict=False):
            last = scalars.insert(loop.If.make(when=(height - rest, rest - next_height - 1)))
            rows = [count * self.height + row for row in range(height)]
            self._tile(ScalarBuilder(last.body), rows, count, extent)

    def _tile(
        self, scalars: ScalarBuilder, rows: Sequence[Index], number: Index, end: Index | None = None
    ) -> None:
        totals = [Register(scalars.constant(0, self.dtype, self.lanes)) for _ in rows]
        split, *innermost = self.terms[self.split :]
        start = self.block * self.length
        stop = minimum(start + self.length, self.extents[split])
        inside = _loop(scalars, split, stop, start)
        for name in innermost:
            inside = _loop(inside, name, self.extents[name])
        columns = {self.columns: self.first + loop.LANE}
        body = _Body(inside, self.lanes, self.remaining, lambda *_: None, {})
        self._prefetch(inside, number)
        for position, (row, body.total) in enumerate(zip(rows, totals, strict=True)):
            clamped = row if end is None or not position else minimum(row, end - 1)
            body.copy(self.nest, columns | {self.row: clamped})
        for position, (row, total) in enumerate(zip(rows, totals, strict=True)):
            is_real = () if end is None or not position else (end - 1 - row,)
            at = substitute(self.reduce.at, columns | {self.row: row})
            self._deliver(total.get(scalars), at, is_real, body.stored_in(self.reduce.buffer))

    def _deliver(self, total: Scalar, at: Index, is_real: Conditions, in_use: Conditions) -> None:
        scalars, buffer = total.builder, self.reduce.buffer
        if is_real:
            scalars = ScalarBuilder(scalars.insert(loop.If.make(when=is_real)).body)
            total = scalars.wrap(total.value)
        if self.blocks_before != 0:
            when = (self.blocks_before - 1, *in_use)
            load = scalars.insert(loop.Load.make([buffer], [total.value.type], at=at, when=when))
            total += scalars.wrap(load.result)
        scalars.insert(loop.Store.make([total.value, buffer], at=at, when=in_use))

    def _prefetch(self, scalars: ScalarBuilder, tile: Index) -> None:
        """The first tiles of rows share the work of fetching the panel's next block."""
        panel = _cone(self.contraction.product.operands[1])
        load = next((op for op in panel if isinstance(op, loop.Load) and not op.is_local), None)
        if load is None or not PF:
            return
        per_line = CACHE_LINE // loop.element_of(load.buffer).numpy.itemsize
        lines = max(self.lanes // per_line, 1)
        each = min(PF, lines)
        at = substitute(load.at, {self.columns: self.first}) + self.block_size
        at += minimum(tile * each, lines - each) * per_line
        for line in range(each):
            scalars.insert(
                loop.Prefetch.make([load.buffer], at=at + line * per_line, level=PREFETCH_LEVEL)
            )


def emit_contraction(contraction: Contraction, scalars: ScalarBuilder, vector_bits: int) -> None:
    _Emitter(contraction, vector_bits).emit(scalars)
