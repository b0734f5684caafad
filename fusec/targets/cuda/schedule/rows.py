"""Emits the nests that have inner loops, which a group of threads shares.

If a row is short enough its nests are unrolled whole, so that what one nest stores or loads is
still in a register when the next one asks for it. Longer rows are loops.
"""

import itertools
from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.index import Index, names, product, substitute
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar
from fusec.dialects.simt import WARP
from fusec.lowering.accumulator import CompensatedAccumulator
from fusec.lowering.register import Register
from fusec.targets.cuda.schedule.block_shape import MOST_COPIES, copies_in_loop, splits_evenly
from fusec.targets.cuda.schedule.groups import Group, pairwise
from fusec.targets.cuda.schedule.nests import combining_ops, inner_loops, is_columnar
from fusec.targets.cuda.schedule.sizes import KernelSizes
from fusec.targets.cuda.schedule.sweeps import Site, Sweep
from fusec.targets.cuda.schedule.thread_body import Target, ThreadBody
from fusec.targets.cuda.schedule.thread_code import Element, ThreadCode, open_conditions


def _is_carried(op: loop.Combining) -> bool:
    return loop.PART.text in names(op.at)


def _start(code: ThreadCode, op: loop.Combining, kind: CompensatedAccumulator) -> list[Scalar]:
    start = kind.start(code.scalars)
    is_running = isinstance(op, loop.Reduce) and op.running
    return [code.neutral(op.reducer, part) for part in start] if is_running else start


class Rows:
    def __init__(self, grid: Mapping[str, Index], group: Group, sizes: KernelSizes) -> None:
        self.grid = grid
        self.group = group
        self.shape = group.shape
        self.sizes = sizes
        self._carried: dict[Target, Register] = {}
        self._carried_sites: list[tuple[loop.Combining, list[Index], Conditions]] = []

    @property
    def _is_lockstep(self) -> bool:
        """If true, threads that wait for each other share one point, and so one trip count."""
        return not self.shape.is_columnar and (self.shape.group == WARP or self.shape.groups == 1)

    def _inner_sweep(self, nest: loop.Nest) -> Sweep:
        inner, width = inner_loops(nest, self.grid), self.shape.width
        is_along = not self.shape.is_columnar and not is_columnar(nest, self.grid)
        may_have_tail = (
            len(inner) == 1 and self.shape.has_tails and (not nest.stops or self._is_lockstep)
        )
        if not is_along or not (may_have_tail or splits_evenly(nest, width, self.sizes)):
            width = 1
        return Sweep(inner, width, stops=loop.by_name(nest.stops))

    def _steps(self, nest: loop.Nest) -> range | None:
        """Returns the range from unmasked steps to all steps, if the nest is fully unrolled."""
        sweep, group = self._inner_sweep(nest), self.shape.group
        carries = any(map(_is_carried, combining_ops(nest)))
        if self.shape.resident:
            most = self.shape.resident * (1 if self.shape.is_columnar else self.shape.width)
            fits = carries or self.sizes.at_most(sweep.count * sweep.width, most * group)
        else:
            is_whole = sweep.count * sweep.width == product(sweep.extents.values())
            is_whole &= not nest.stops or splits_evenly(nest, sweep.width, self.sizes)
            fits = is_whole and isinstance(sweep.count, int) and sweep.count <= MOST_COPIES * group
        return (
            self.sizes.units(sweep.count, group)
            if fits and nest.parts == 1 and not nest.serial
            else None
        )

    def is_resident(self, nest: loop.Nest) -> bool:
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

    def start_carrying(self, code: ThreadCode, nests: Sequence[loop.Nest], worker: Site) -> None:
        """Initialises the column accumulators, which are carried through all of a part's points."""
        for nest in nests:
            for op in filter(_is_carried, combining_ops(nest)):
                start = CompensatedAccumulator.of(op).identity(code.scalars)
                for site in self._unrolled_sites(code, nest, [worker]) or ():
                    places = [substitute(op.at, lane) for lane in site.lanes]
                    self._carried.update({(op, at): Register(start) for at in places})
                    self._carried_sites.append((op, places, site.mask))

    def store_carried(self, code: ThreadCode) -> None:
        for op, places, mask in self._carried_sites:
            totals = [self._carried[op, at].get(code.scalars).value for at in places]
            code.store(totals, [(op.buffer, at, mask) for at in places])

    def emit(
        self, code: ThreadCode, nest: loop.Nest, points: Sequence[Site]
    ) -> dict[Element, SSAValue]:
        """Emits the nest, and returns the elements that it stored and still has in registers."""
        scans: dict[Target, Register] = {}
        reductions: dict[Target, Conditions] = {}
        for op, point in itertools.product(combining_ops(nest), points):
            for at in (substitute(op.at, lane) for lane in point.lanes):
                if isinstance(op, loop.Scan):
                    (start,) = code.load([(op.buffer, at, ())])
                    scans[op, at] = Register(
                        code.scalars.wrap(start, CompensatedAccumulator.of(op).dtype)
                    )
                elif not _is_carried(op):
                    reductions[op, at] = open_conditions(*point.mask, -self.group.member)

        stored: dict[Element, SSAValue] = {}
        if (sites := self._unrolled_sites(code, nest, points)) is None:
            own = self._emit_loops(code, nest, points, scans, list(reductions))
        else:
            body = ThreadBody(code, nest, self.group, scans)
            body.emit(sites)
            stored = body.stored
            own = {
                target: self._partial_result(code, target, terms)
                for target, terms in body.terms.items()
            }

        totals = self.group.reduce(code, [(own[op, at], op.reducer) for op, at in reductions])
        for ((op, at), when), total in zip(reductions.items(), totals, strict=True):
            stored[op.buffer, at, ()] = value = (
                CompensatedAccumulator.of(op).rounded(total, op.buffer).value
            )
            code.store([value], [(op.buffer, at, when)])
        return stored

    def _partial_result(self, code: ThreadCode, target: Target, terms: Sequence[Scalar]) -> Scalar:
        """Returns this thread's partial result of a reduction in an unrolled nest."""
        kind, carried = CompensatedAccumulator.of(target[0]), self._carried.get(target)
        start = _start(code, target[0], kind)[0] if carried is None else carried.get(code.scalars)
        total = kind.reducer.combine(start, pairwise(terms, kind.reducer))
        if carried is not None:
            carried.set(total)
        return total

    def _emit_loops(
        self,
        code: ThreadCode,
        nest: loop.Nest,
        points: Sequence[Site],
        scans: dict[Target, Register],
        targets: Sequence[Target],
    ) -> dict[Target, Scalar]:
        """Emits a nest that is too long to unroll, and returns this thread's partial results."""
        accumulators = {target: CompensatedAccumulator.of(target[0]) for target in targets}
        wide = {
            target: [*map(Register, _start(code, target[0], accumulator))]
            for target, accumulator in accumulators.items()
        }
        sweep, group, position = self._inner_sweep(nest), self.shape.group, points[0].lanes[0]
        if sweep.stops and len(sweep.extents) == 1 and self._is_lockstep:
            sweep = sweep.stopped(position)
        passes = [(sweep, 1 if nest.serial else copies_in_loop(nest, self.shape))]
        if self.shape.has_tails and sweep.has_tail:
            passes.append((sweep.tail(), 1))
        for sweep, copies in passes:
            tile = group * copies
            start = substitute(nest.part, position) * tile
            inside, first = code.repeat(start, sweep.count, nest.parts * tile)
            numbers = (first + self.group.member + copy * group for copy in range(copies))
            sites = [sweep.site(inside, n, sweep.count % tile == 0, position) for n in numbers]
            body = ThreadBody(inside, nest, self.group, scans)
            body.emit([site.within(point) for site in sites for point in points])
            for target, registers in wide.items():
                accumulator = accumulators[target]
                so_far = [each.get(inside.scalars) for each in registers]
                parts = accumulator.absorb(
                    so_far, pairwise(body.terms[target], accumulator.reducer)
                )
                for register, part in zip(registers, parts, strict=True):
                    register.set(part)
        return {
            k: accumulators[k].finish([r.get(code.scalars) for r in rs]) for k, rs in wide.items()
        }
