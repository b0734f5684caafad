"""Emits the code with which a block computes one tile of a product.

    for each step of a few terms, and one more:
        start to load this step's piece of each operand
        multiply the last step's pieces, from shared memory, into the threads' accumulators
        store this step's pieces in the other half of shared memory
        barrier

An operand is computed as it is loaded, so a convolution's padding and windows cost no copy.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusec.dialects import loop, simt
from fusec.dialects.index import Index, ceildiv, substitute
from fusec.dialects.scalar import Scalar, where
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.register import Register
from fusec.targets.cuda.schedule.block_shape import BLOCK, BlockShape
from fusec.targets.cuda.schedule.groups import Group
from fusec.targets.cuda.schedule.locals import SLOT, Locals
from fusec.targets.cuda.schedule.products import VECTOR, Factor, Product, Side, Tile
from fusec.targets.cuda.schedule.sweeps import Site, Sweep
from fusec.targets.cuda.schedule.thread_body import ThreadBody
from fusec.targets.cuda.schedule.thread_code import ThreadCode, open_conditions

UNROLLED_PRODUCTS = 256
"""The most multiply-adds in the innermost loop's body. Each makes the kernel slower to compile."""
TERMS_IN_A_BLOCK = 256
"""The terms after which a long sum moves to its second accumulator."""


@dataclass(frozen=True)
class _Operand:
    """A factor's piece in shared memory: two halves of `depth` lines along the tile's side."""

    factor: Factor
    side: Side
    depth: int
    origin: Index
    """The place of the tile's first element along the factor's loops."""
    member: Index
    """This thread's place among the side's threads."""
    buffer: SSAValue

    def at(self, half: Index, term: Index, place: Index) -> Index:
        return (half * self.depth + term) * _line(self.side) + place

    def own_vectors(self) -> list[Index]:
        """Returns where this thread's vectors start. Neighbours have neighbouring vectors."""
        side = self.side
        count = side.each // side.vector
        return [(n * side.threads + self.member) * side.vector for n in range(count)]


def _line(side: Side) -> int:
    """Returns the elements in a line. Its padding spreads a column over the banks."""
    return side.length + VECTOR


def block_shape(tile: Tile) -> BlockShape:
    return BlockShape(tile.threads, 1, True, 1, tile.rows.each * tile.columns.each, False, 0)


class TiledProduct:
    def __init__(self, work: Product, tile: Tile, group: Group, locals_: Locals) -> None:
        self.work = work
        self.tile = tile
        self.group = group
        self.locals = locals_
        self.kind = Accumulator.of(work.reduce)
        self.blocks = work.tiles(tile.rows.length, tile.columns.length)

    def emit(self, code: ThreadCode) -> list[Site]:
        """Stores the tile's sums, leaves them in registers, and returns this thread's points."""
        work, tile, operands = self.work, self.tile, []
        block: Index = BLOCK
        thread: Index = loop.THREAD
        for factor, side in (work.columns, tile.columns), (work.rows, tile.rows):
            count = ceildiv(factor.extent, side.length)
            rest = code.define(block // count)
            origin = code.define(block - rest * count) * side.length
            buffer = self.locals.new_shared(2 * tile.depth * _line(side), self.kind.dtype, VECTOR)
            member = code.define(thread % side.threads)
            operands.append(_Operand(factor, side, tile.depth, origin, member, buffer))
            block, thread = rest, thread // side.threads
        batch = Sweep(work.batch).site(code, block, True)
        return self._store(code, operands, batch, self._sums(code, operands, batch))

    def _sums(self, code: ThreadCode, operands: Sequence[_Operand], batch: Site) -> list[Scalar]:
        nest, tile, zero = self.work.nest, self.tile, self.kind.identity(code.scalars)
        sums = [Register(zero) for _ in range(tile.rows.each * tile.columns.each)]
        wide = [Register(zero) for _ in sums if tile.is_compensated]
        shares = [self._share(code, operand, batch) for operand in operands]
        inside, step = code.repeat(0, ceildiv(self.work.depth, tile.depth * nest.parts) + 1, 1)
        first = (step * nest.parts + substitute(nest.part, batch.lanes[0])) * tile.depth
        half, terms, bodies = inside.define(step % 2), Sweep(self.work.terms), []
        for operand, share in zip(operands, shares, strict=True):
            sites = [terms.site(inside, first + n, False).within(site) for n, _, site in share]
            (body := ThreadBody(inside, operand.factor.nest, self.group, {})).start_loads(sites)
            bodies.append((body, sites))
        self._multiply(inside.enter(loop.If.make(when=(step - 1,))), operands, 1 - half, sums)
        if wide:
            self._carry(
                inside.enter(loop.If.make(when=(-(step % (TERMS_IN_A_BLOCK // tile.depth)),))),
                sums,
                wide,
            )
        for operand, share, (body, sites) in zip(operands, shares, bodies, strict=True):
            body.emit(sites)
            (values,) = body.terms.values()
            for value, (term, place, _) in zip(values, share, strict=True):
                at = operand.at(half, term, place)
                inside.store([value.value], [(operand.buffer, at, ())])
        inside.scalars.insert(simt.Barrier.make())
        totals = [each.get(code.scalars) for each in sums]
        return [x + y.get(code.scalars) for x, y in zip(totals, wide, strict=False)] or totals

    def _share(
        self, code: ThreadCode, operand: _Operand, batch: Site
    ) -> list[tuple[Index, Index, Site]]:
        """Returns the term, place and site of each element that this thread loads in a step.

        A warp takes neighbours in memory. A thread's elements lie on few terms and few places,
        since it costs divisions to find either. Spare threads repeat the others' work.
        """
        order = -1 if operand.factor.lies_along_terms else 1
        lines, length = (operand.depth, operand.side.length)[::order]
        run = min(length, simt.WARP)
        at_once = min(self.tile.threads // run, lines)
        slow, fast = code.define(loop.THREAD // run % at_once), code.define(loop.THREAD % run)
        found = []
        for line, start in itertools.product(range(0, lines, at_once), range(0, length, run)):
            term, place = (slow + line, fast + start)[::order]
            site = Sweep(operand.factor.loops).site(code, operand.origin + place, False)
            found.append((term, place, Site(site.lanes).within(batch)))
        return found

    def _multiply(
        self, code: ThreadCode, operands: Sequence[_Operand], half: Index, sums: list[Register]
    ) -> None:
        depth = self.tile.depth
        copies = min(UNROLLED_PRODUCTS // len(sums), depth)
        code, first = code.repeat(0, depth, copies) if copies < depth else (code, 0)
        totals = [each.get(code.scalars) for each in sums]
        for term in (first + copy for copy in range(copies)):
            columns, rows = (self._own_elements(code, x, half, term) for x in operands)
            pairs = zip(((a, b) for a in rows for b in columns), totals, strict=True)
            is_float = self.kind.dtype.is_float
            totals = [a.fma(b, x) if is_float else a * b + x for (a, b), x in pairs]
        for register, total in zip(sums, totals, strict=True):
            register.set(total)

    def _own_elements(
        self, code: ThreadCode, operand: _Operand, half: Index, term: Index
    ) -> list[Scalar]:
        lanes, found = range(operand.side.vector), []
        for start in (operand.at(half, term, place) for place in operand.own_vectors()):
            found += code.load([(operand.buffer, start + lane, ()) for lane in lanes])
        return [code.scalars.wrap(value, self.kind.dtype) for value in found]

    def _carry(self, code: ThreadCode, sums: list[Register], wide: list[Register]) -> None:
        """Moves each sum to its second accumulator. What that loses starts the next block."""
        for low, high in zip(sums, wide, strict=True):
            block, before = low.get(code.scalars), high.get(code.scalars)
            high.set(total := before + block)
            lost = (before - total) + block
            low.set(where(lost.is_finite(), lost, 0))

    def _store(
        self, code: ThreadCode, operands: Sequence[_Operand], batch: Site, sums: Sequence[Scalar]
    ) -> list[Site]:
        op, (columns, rows) = self.work.reduce, operands
        is_whole = code.sizes.divides(columns.side.vector, list(columns.factor.loops.values())[-1])
        across = self._points(code, columns, columns.side.vector if is_whole else 1)
        points = [x.within(y).within(batch) for y in self._points(code, rows, 1) for x in across]
        numbered = iter(enumerate(sums))
        for point in points:
            values = []
            for lane, (number, total) in zip(point.lanes, numbered, strict=False):
                lane[SLOT.text] = number * self.tile.threads + loop.THREAD
                values.append(self.kind.rounded(total, op.buffer).value)
            places = [substitute(op.at, lane) for lane in point.lanes]
            code.store(values, [(op.buffer, at, open_conditions(*point.mask)) for at in places])
            code.memory.update(
                ((op.buffer, at, ()), x) for at, x in zip(places, values, strict=True)
            )
        return points

    def _points(self, code: ThreadCode, operand: _Operand, width: int) -> list[Site]:
        sweep = Sweep(operand.factor.loops, width)
        is_inside = operand.factor.extent % operand.side.length == 0
        return [
            sweep.site(code, (operand.origin + start + lane) // width, is_inside)
            for start in operand.own_vectors()
            for lane in range(0, operand.side.vector, width)
        ]
