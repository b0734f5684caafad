"""Turns a kernel's nests into the code of one thread.

A block takes a few points of the grid at a time, and strides on through the rest. If a row is
short enough, its nests are unrolled whole, so that what one nest stores or loads is still in a
register when the next one asks for it. A local that is then never loaded disappears.
"""

from collections.abc import Sequence
from itertools import count

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index, ceildiv, minimum, names, product, substitute, variable
from fusec.dialects.scalar import Scalar
from fusec.lowering.cuda.barriers import place_barriers
from fusec.lowering.cuda.block_shape import (
    MOST_COPIES,
    WIDEST_ACCESS,
    choose_block_shape,
    copies_in_flight,
    splits_evenly,
)
from fusec.lowering.cuda.groups import Group, pairwise
from fusec.lowering.cuda.nests import combining_ops, inner_loops, is_columnar, item_bytes
from fusec.lowering.cuda.sizes import KernelSizes
from fusec.lowering.cuda.sweeps import Site, Sweep
from fusec.lowering.cuda.thread_body import Target, ThreadBody
from fusec.lowering.cuda.thread_code import Element, ThreadCode, open_conditions
from fusec.lowering.register import Register
from fusec.lowering.totals import PairedTotal

BLOCK = variable("block")
SLOT = variable("slot")
"""A point's number among those that its block has at a time."""
MOST_BLOCKS = 1 << 16
MOST_BLOCKS_WITH_SCRATCH = 512
ROUNDS_FROM_A_TABLE = 4
"""A block that has to look its arguments up should then have more to do."""
SHARED_BYTES = 36 << 10
"""For locals. The rest of a block's 48 KiB is for reductions."""


class ThreadMapper:
    def __init__(self, kernel: loop.Kernel, sizes: KernelSizes, alignment: int) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.alignment = min(alignment, WIDEST_ACCESS)
        self.grid = loop.by_name(kernel.grid)
        self.nests = kernel.nests()
        self.shape = shape = choose_block_shape(kernel, sizes, alignment)
        self.group = Group(shape, self._new_shared)
        self.phases: dict[Operation, int] = {}
        self.phase_numbers = count()
        self.carried: dict[Target, Register] = {}
        """The totals that run through all of a part's points."""
        self.scratch: list[loop.Local] = []
        """The locals that are too large for shared memory. Each block has a stretch of them."""

    def run(self) -> None:
        kernel, shape = self.kernel, self.shape
        kernel.index_bits = 32 if self.sizes.fits_32_bits(kernel) else 64
        self._widen_locals()
        blocks = self._block_count()
        code = ThreadCode(Block(), self.sizes, self._widest)
        self.group.define_names(code)
        if kernel.parts is not None:
            self._sweep_parts(code, kernel.parts)
        else:
            sweep = Sweep(self.grid, shape.width if shape.is_columnar else 1)
            self._sweep_points(code, sweep, shape.copies, blocks)
            if self._has_tail(sweep):
                self._sweep_points(code, sweep.tail(), 1, blocks)
        for nest in self.nests:
            Rewriter.erase_op(nest)
        block = code.scalars.block
        kernel.body.add_ops([block.detach_op(op) for op in list(block.ops)])
        self._drop_unread_locals()
        for op in kernel.body.ops:
            if isinstance(op, loop.For) and shape.group > 1:
                place_barriers(op.body, self.phases)
        for local in self.scratch:
            local.size *= blocks
        kernel.grid, kernel.parts, kernel.threads = ((BLOCK, blocks),), None, shape.threads

    def _block_count(self) -> Index:
        if self.kernel.parts is not None:
            return ceildiv(self.kernel.parts, self.shape.groups)
        is_light = self.kernel.tabled and self.shape.group == 1
        each = self.shape.points * (ROUNDS_FROM_A_TABLE if is_light else 1)
        may_spill = any(not self._is_resident(nest) for nest in self.nests) and self.scratch
        most = MOST_BLOCKS_WITH_SCRATCH if may_spill else MOST_BLOCKS
        return minimum(ceildiv(product(self.grid.values()), each), most)

    def _widen_locals(self) -> None:
        """Gives each of a block's points its own part, with neighbouring threads side by side."""
        points, room = self.shape.points, SHARED_BYTES
        for local in [op for op in self.kernel.body.ops if isinstance(op, loop.Local)]:
            each, item = local.size, item_bytes(local.result)
            most = each if isinstance(each, int) else self._round_up(each, room // (points * item))
            if most is not None and most * points * item <= room:
                room -= most * points * item
                local.size, origin = most * points, 0
            else:
                self.scratch.append(local)
                local.size, origin = each * points, BLOCK * each * points
            for op in (use.operation for use in local.result.uses):
                assert isinstance(op, loop.Access)
                inside = op.at * points + SLOT if self.shape.is_columnar else SLOT * each + op.at
                op.at = origin + inside

    def _round_up(self, size: Index, limit: int) -> int | None:
        """The least power of two that is sure to hold the size."""
        powers = (1 << power for power in range(limit.bit_length()))
        fits = self.sizes.at_most(size, 1 << limit.bit_length() >> 1)
        return next(p for p in powers if self.sizes.at_most(size, p)) if fits else None

    def _new_shared(self, size: Index, dtype: DType) -> SSAValue:
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        self.kernel.body.add_op(local)
        return local.result

    def _drop_unread_locals(self) -> None:
        for local in [op for op in self.kernel.body.ops if isinstance(op, loop.Local)]:
            users = [use.operation for use in local.result.uses]
            if not any(isinstance(op, loop.Load) for op in users):
                for op in (*users, local):
                    Rewriter.erase_op(op)
                self.scratch = [each for each in self.scratch if each is not local]

    def _widest(self, buffer: SSAValue) -> int:
        is_shared = isinstance(buffer.owner, loop.Local) and buffer.owner not in self.scratch
        return 1 if is_shared else self.alignment // item_bytes(buffer)

    def _has_tail(self, sweep: Sweep) -> bool:
        """A symbolic length is given one in any case, so that one kernel serves every length."""
        is_single = sweep.width > 1 and len(sweep.extents) == 1
        return self.shape.has_tails and is_single and sweep.tail().count != 0

    def _sweep_points(self, code: ThreadCode, sweep: Sweep, copies: int, blocks: Index) -> None:
        groups = self.shape.groups
        tile = groups * copies
        code, first = code.repeat(BLOCK * tile, sweep.count, blocks * tile)
        points = []
        for slot in (self.group.number + copy * groups for copy in range(copies)):
            site = sweep.site(code, first + slot, is_inside=sweep.count % tile == 0)
            for number, lane in enumerate(site.lanes):
                lane[SLOT.text] = slot * sweep.width + number
            points.append(site)
        self._emit_nests(code, points)

    def _sweep_parts(self, code: ThreadCode, parts: Index) -> None:
        """Each group is one part. It keeps its column totals to itself until it is done."""
        part = code.define(BLOCK * self.shape.groups + self.group.number)
        worker = Site([{loop.PART.text: part, SLOT.text: self.group.number}], (parts - 1 - part,))
        results = [
            (op, site)
            for nest in self.nests
            for op in combining_ops(nest)
            if loop.PART.text in names(op.at)
            for site in self._unrolled_sites(code, nest, [worker]) or ()
        ]
        for op, site in results:
            for lane in site.lanes:
                start = PairedTotal.of(op).identity(code.scalars)
                self.carried[op, substitute(op.at, lane)] = Register(start)
        sweep = Sweep(self.grid)
        inside, first = code.repeat(0, sweep.count, parts)
        self._emit_nests(inside, [sweep.site(inside, first + part, False).within(worker)])
        for op, site in results:
            places = [substitute(op.at, lane) for lane in site.lanes]
            totals = [self.carried[op, at].get(code.scalars).value for at in places]
            code.store(totals, [(op.buffer, at, site.mask) for at in places])

    def _emit_nests(self, code: ThreadCode, points: Sequence[Site]) -> None:
        for nest in self.nests:
            code.scalars.location = nest.location
            if inner_loops(nest, self.grid):
                stored = self._emit_row(code, nest, points)
                self._end_phase(code, by_op=False)
            else:
                # Every member computes the point's own values, and the first stores them.
                body = ThreadBody(code, nest, self.group, {})
                body.emit(points, writer=open_conditions(-self.group.member))
                stored = body.stored
                self._end_phase(code, by_op=True)
            writes = (op for op in nest.body.ops if isinstance(op, loop.Store | loop.Reduce))
            code.forget({op.buffer for op in writes}, but=stored)

    def _end_phase(self, code: ThreadCode, by_op: bool) -> None:
        phase = next(self.phase_numbers)
        for op in code.scalars.block.ops:
            if op not in self.phases:
                self.phases[op] = next(self.phase_numbers) if by_op else phase

    def _inner_sweep(self, nest: loop.Nest) -> Sweep:
        inner, width = inner_loops(nest, self.grid), self.shape.width
        is_along = not self.shape.is_columnar and not is_columnar(nest, self.grid)
        may_have_tail = len(inner) == 1 and self.shape.has_tails
        if not is_along or not (may_have_tail or splits_evenly(nest, width, self.sizes)):
            width = 1
        return Sweep(inner, width, stops=loop.by_name(nest.stops))

    def _steps(self, nest: loop.Nest) -> range | None:
        """Of a nest that is unrolled whole: from the steps that need no mask, to all of them."""
        sweep, group = self._inner_sweep(nest), self.shape.group
        carries = any(loop.PART.text in names(op.at) for op in combining_ops(nest))
        if self.shape.resident:
            most = self.shape.resident * (1 if self.shape.is_columnar else self.shape.width)
            fits = carries or self.sizes.at_most(sweep.count * sweep.width, most * group)
        else:
            is_whole = sweep.count * sweep.width == product(sweep.extents.values())
            fits = is_whole and isinstance(sweep.count, int) and sweep.count <= MOST_COPIES * group
        return self.sizes.units(sweep.count, group) if fits and nest.parts == 1 else None

    def _is_resident(self, nest: loop.Nest) -> bool:
        return not inner_loops(nest, self.grid) or self._steps(nest) is not None

    def _unrolled_sites(
        self, code: ThreadCode, nest: loop.Nest, points: Sequence[Site]
    ) -> list[Site] | None:
        if (steps := self._steps(nest)) is None:
            return None
        sweep, group, member = self._inner_sweep(nest), self.shape.group, self.group.member
        return [
            sweep.site(code, member + step * group, step < steps.start, at.lanes[0]).within(at)
            for step in range(steps.stop)
            for at in points
        ]

    def _emit_row(
        self, code: ThreadCode, nest: loop.Nest, points: Sequence[Site]
    ) -> dict[Element, SSAValue]:
        """A nest with inner loops. Gives what it stored that is still in registers."""
        carries: dict[Target, Register] = {}
        targets: dict[Target, Site] = {}
        for op in combining_ops(nest):
            for point, lane in ((each, lane) for each in points for lane in each.lanes):
                at = substitute(op.at, lane)
                if isinstance(op, loop.Scan):
                    (start,) = code.load([(op.buffer, at, ())])
                    carries[op, at] = Register(code.scalars.wrap(start, PairedTotal.of(op).dtype))
                elif loop.PART.text not in names(op.at):
                    targets[op, at] = point

        stored: dict[Element, SSAValue] = {}
        if (sites := self._unrolled_sites(code, nest, points)) is None:
            own = self._emit_loops(code, nest, points, carries, list(targets))
        else:
            body = ThreadBody(code, nest, self.group, carries)
            body.emit(sites)
            stored, own = body.stored, {}
            for target, terms in body.terms.items():
                op = target[0]
                assert isinstance(op, loop.Reduce)
                total = self.carried.get(target)
                start = (
                    total.get(code.scalars) if total else PairedTotal.of(op).identity(code.scalars)
                )
                own[target] = op.reducer.combine(start, pairwise(terms, op.reducer))
                if total:
                    total.set(own[target])

        terms = [(own[target], target[0].reducer) for target in targets]
        for ((op, at), point), total in zip(
            targets.items(), self.group.reduce(code, terms), strict=True
        ):
            value = PairedTotal.of(op).rounded(total, op.buffer).value
            when = open_conditions(*point.mask, -self.group.member)
            code.store([value], [(op.buffer, at, when)])
            stored[op.buffer, at, ()] = value
        return stored

    def _emit_loops(
        self,
        code: ThreadCode,
        nest: loop.Nest,
        points: Sequence[Site],
        carries: dict[Target, Register],
        targets: Sequence[Target],
    ) -> dict[Target, Scalar]:
        """A nest that is too long to unroll. Gives this thread's share of each reduction."""
        totals = {target: PairedTotal.of(target[0]) for target in targets}
        wide = {key: [*map(Register, t.start(code.scalars))] for key, t in totals.items()}
        sweep, group, position = self._inner_sweep(nest), self.shape.group, points[0].lanes[0]
        passes = [(sweep, copies_in_flight(nest, self.shape.width))]
        if self._has_tail(sweep):
            passes.append((sweep.tail(), 1))
        for sweep, copies in passes:
            tile = group * copies
            start = substitute(nest.part, position) * tile
            inside, first = code.repeat(start, sweep.count, nest.parts * tile)
            numbers = (first + self.group.member + copy * group for copy in range(copies))
            sites = [sweep.site(inside, n, sweep.count % tile == 0, position) for n in numbers]
            body = ThreadBody(inside, nest, self.group, carries)
            body.emit([site.within(point) for site in sites for point in points])
            for target, registers in wide.items():
                total, so_far = totals[target], [each.get(inside.scalars) for each in registers]
                parts = total.absorb(so_far, pairwise(body.terms[target], total.reducer))
                for register, part in zip(registers, parts, strict=True):
                    register.set(part)
        return {k: totals[k].finish([r.get(code.scalars) for r in rs]) for k, rs in wide.items()}
