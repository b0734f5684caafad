"""Runs a kernel's swept nests a block at a time, so that the rows between them stay in cache.

    totals = identities
    for each block from the tile's least `first` to its greatest `stop`:
        the swept nests, each of whose reductions covers this block alone
        totals = totals * exp(old maximum - new maximum) + the block's
    the reductions' results = totals

The factor is only for `online` sums. Totals are wide, so their error does not grow with the length.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import ELEMENT_BYTES, costs_of, power_of_two, power_of_two_within
from fusec.dialects import loop
from fusec.dialects.dtypes import I64
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    minimum,
    names,
    product,
    round_up,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.target import MEMORY
from fusec.lowering.calls import substitute_all
from fusec.lowering.loop_nests import add_loop, add_loops
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.few_rows import FewRows
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.partials import finishing_nest, starting_nest
from fusec.targets.cpu.schedule.staged_operands import StagedOperand
from fusec.targets.cpu.schedule.sweep_parts import Parts, can_take_parts
from fusec.targets.cpu.schedule.sweep_totals import Total, load


def _accesses(nest: loop.Nest) -> Iterator[loop.Access]:
    return (op for op in nest.body.ops if isinstance(op, loop.Access))


def _extract_bounds(nests: Sequence[loop.Nest]) -> loop.Nest | None:
    """Moves the nests' bounds to a nest of their own, unless they are read through a gather."""
    extracted = None
    for nest in nests:
        for bounds in [op for op in nest.body.ops if isinstance(op, loop.Bounds)]:
            needed: list[Operation] = [bounds]
            for op in reversed(nest.body.ops):
                if any(x.owner is op for user in needed for x in user.operands):
                    needed.append(op)
            own = (op for op in needed if isinstance(op, Op))
            used = {name for op in own for each in op.expressions() for name in names(each)}
            if extracted is None and used.isdisjoint({str(nest.swept), *nest.gathered}):
                loops = tuple(pair for pair in nest.loops if pair[0] != nest.swept)
                extracted, copies = loop.Nest.make(loops=loops), dict[SSAValue, SSAValue]()
                extracted.body.add_ops(op.clone(copies) for op in reversed(needed))
            for op in needed:
                if not any(x.uses for x in op.results):
                    Rewriter.erase_op(op)
    return extracted


class Sweep:
    """One sweep of a kernel. `prepare` comes before tiling, and `finish` after it."""

    def __init__(self, kernel: loop.Kernel, nests: list[loop.Nest]) -> None:
        self.kernel, self.nests = kernel, nests
        self.name = f"sweep{nests[0].sweep}"
        self.inside = list(nests)
        """The swept nests, and those that add each block to the totals."""
        self.length = nests[0].extents[str(nests[0].swept)]
        self.rows = {
            op.buffer
            for nest in nests
            for op in _accesses(nest)
            if op.is_local and not isinstance(op, loop.Load) and op.at == nest.swept
        }
        """The locals that pass a row from one swept nest to another."""
        self.contractions = [*filter(None, map(Contraction.of, nests))]
        along = [x for x in self.contractions if x.columns == str(x.nest.swept)]
        self.unit = math.lcm(*(x.lanes for x in along))
        """Blocks are a multiple of this, so that they have whole panels."""
        is_packed = any(x.is_packed for x in along)
        self.is_in_place = not is_packed or any(map(StagedOperand.of, self.contractions))
        """If true, the operands are streamed."""
        self.starts_anywhere = not is_packed and not any(
            x.is_interleaved for x in self.contractions
        )
        """If true, no operand lies in panels or groups that the range must keep whole."""
        costs = costs_of(kernel)
        self.height = 2 * costs.rows_to_amortize(costs.shared_level)
        """The rows of a tile, which reads two operands in full. More would skip fewer blocks."""
        row_bytes = sum(loop.element_of(x).numpy.itemsize for x in self.rows) or 1
        room = costs.capacity(costs.private_level) // (self.height * row_bytes)
        multiple = math.lcm(self.unit, WIDEST_VECTOR)
        self.block = math.ceil(power_of_two_within(room) / multiple) * multiple
        self.bounds = _extract_bounds(nests)
        self.extent: Index = self.block
        """The length of the current block."""
        self.has_blocks = False
        self.staged: list[StagedOperand] = []
        self.few_rows: list[FewRows] = []
        self.parts: Parts | None = None

    def is_needed(self, sizes: Sizes) -> bool:
        """Returns whether the rows are too long to keep whole, or have blocks to skip."""
        if self.is_in_place:  # A symbolic length is never assumed short, as a cache grows.
            is_short = isinstance(self.length, int) and self.length < 2 * self.shortest_part
            is_short = is_short and sizes.at_most(self.length, self.block) and self.bounds is None
            return self._passes_only_rows() and not is_short
        longest = self.block if self.bounds is None else WIDEST_VECTOR
        return self._passes_only_rows() and not sizes.at_most(self.length, longest)

    def _passes_only_rows(self) -> bool:
        """Returns whether the nests' locals are addressed as plainly as blocks of them need."""
        return all(
            op.at == nest.swept
            if op.buffer in self.rows
            else not op.is_local or str(nest.swept) not in names(op.at)
            for nest in self.nests
            for op in _accesses(nest)
        )

    def prepare(self, may_split: bool) -> None:
        self.has_blocks = True
        for row in self.rows:
            assert isinstance(row.owner, loop.Local)
            # One more line keeps the elements of a column from evicting each other.
            row.owner.size, row.owner.padded = self.block + elements_per_line(row), True
        if self.bounds is not None:
            Rewriter.insert_op(self.bounds, InsertPoint.before(self.nests[0]))
        for nest in self.nests:
            if not Contraction.of(nest):
                nest.loops = tuple(sorted(nest.loops, key=lambda pair: pair[0] == nest.swept))
        reductions = [
            (op, nest)
            for nest in self.nests
            for op in _accesses(nest)
            if isinstance(op, loop.Reduce) and str(nest.swept) not in names(op.at)
        ]
        totals: list[Total] = []
        for op, nest in reductions:
            totals.append(Total(op, nest, totals[-1].factor if totals else None))
            self._accumulate(totals[-1], nest)
        last = self._last_inside()
        if may_split and self.is_in_place and totals and can_take_parts(self.kernel, last):
            self.parts = Parts(self.kernel, totals, last)

    def prepare_operands(self, sizes: Sizes) -> None:
        """Chooses how each contraction reads an operand that has no packed copy."""
        for contraction in self.contractions if self.is_in_place else ():
            if few := FewRows.of(contraction, sizes):
                self.few_rows.append(few)
                if few.general is None:
                    continue
                self.nests.append(few.nest)
                self.inside.append(few.nest)
            if operand := StagedOperand.of(contraction):
                operand.prepare(self.block if self.has_blocks else self.length)
                self.staged.append(operand)

    def _accumulate(self, total: Total, nest: loop.Nest) -> None:
        """Has the reduction leave each block's result in a local, and adds those up."""
        op, accumulator = total.op, total.accumulator
        start = starting_nest(accumulator, total.locals, total.at, total.kept)
        Rewriter.insert_op(start, InsertPoint.before(self.nests[0]))
        end = finishing_nest(accumulator, total.locals, total.at, total.kept, op)
        if not total.is_running:
            result = loop.add_local(self.kernel, total.size, accumulator.dtype)
            op.operands, op.at = [op.operands[0], result], total.at
        update, scalars = total.nest()
        total.absorb(load(scalars, op.buffer, op.at, accumulator.dtype))
        Rewriter.insert_op(end, InsertPoint.after(self._last_inside()))
        Rewriter.insert_op(update, InsertPoint.after(nest))
        self.inside.append(update)

    def _last_inside(self) -> loop.Nest:
        return [each for each in self.kernel.nests() if each in self.inside][-1]

    @cached_property
    def shortest_part(self) -> int:
        """The length that takes as long to read from memory as sharing it out costs, twice over."""
        costs, width = costs_of(self.kernel), 0
        for each in self.contractions:
            own = each.nest.extents.keys() - {*loop.by_name(self.kernel.grid), str(each.nest.swept)}
            width += estimate(product(each.nest.extents[name] for name in own))
        return power_of_two(2 * costs.sharing_time / costs.transfer(width * ELEMENT_BYTES, MEMORY))

    def choose_parts(self, tiles: Index) -> None:
        if self.parts is not None:
            self.parts.choose(tiles, self.length, self.shortest_part)

    def _range(self, scalars: ScalarBuilder) -> tuple[Index, Index]:
        """Returns the range that some point of the tile needs, which it may have to find."""
        if self.bounds is None:
            return 0, self.length
        length = scalars.insert(loop.Position.make((), [I64.scalar_type], at=self.length))
        first, stop = Register(scalars.wrap(length.result)), Register(scalars.constant(0, I64))
        each = add_loops(scalars, self.bounds.extents)
        *ops, bounds = [self.bounds.body.detach_op(op) for op in list(self.bounds.body.ops)]
        each.block.add_ops(ops)
        low, high = map(each.wrap, bounds.operands)
        bounds.drop_all_references()
        first.set(first.get(each).minimum(low.maximum(0)))
        stop.set(stop.get(each).maximum(high.minimum(each.wrap(length.result))))
        start, end = variable(f"_{self.name}.first"), variable(f"_{self.name}.stop")
        for name, register in ((start, first), (end, stop)):
            scalars.insert(loop.Let.make([register.get(scalars).value], var=name))
        if self.starts_anywhere:
            return start, end
        return start // self.unit * self.unit, minimum(round_up(end, self.unit), self.length)

    def set_extent(self, extent: Index) -> None:
        for nest in self.nests:
            nest.loops = loop.pairs(nest.extents | {str(nest.swept): extent})

    def wrap(self, tiled: dict[loop.Nest, list[Operation]]) -> None:
        """Puts the ops that the tiler made of the sweep's nests in a loop over blocks."""
        for each in self.few_rows:
            each.choose(tiled)
        if not self.has_blocks:
            return
        scalars = ScalarBuilder(outside := Block())
        inside = self.parts.if_sweeping(scalars) if self.parts else scalars
        start, stop = self._range(inside)
        if self.parts is not None:
            start, stop = self.parts.range(inside, start, stop, self.unit)
            self.parts.add_ending(scalars, tiled)
        blocks = add_loop(inside, f"{self.name}.block", ceildiv(stop - start, self.block)).block
        for nest in tiled:
            blocks.add_ops(tiled[nest] if nest in self.inside else [])
            if nest in self.inside or nest is self.bounds:
                tiled[nest] = []
        tiled[self.nests[0]] = [outside.detach_op(op) for op in list(outside.ops)]
        origin = start + variable(f"{self.name}.block") * self.block
        for nest in self.nests:
            assert nest.swept is not None
            for op in nest.body.ops:
                substitute_all(op, {nest.swept.text: origin + nest.swept})
                if isinstance(op, loop.Access) and op.buffer in self.rows:
                    op.at -= origin
        self.extent = minimum(stop - origin, self.block)
        self.set_extent(self.block)

    def finish(self) -> None:
        if self.has_blocks:
            self.set_extent(self.extent)
        for operand in self.staged:
            operand.finish()
        if self.parts is not None:
            self.parts.finish()
        _unmark(self.nests)


def _unmark(nests: Sequence[loop.Nest]) -> None:
    for nest in nests:
        nest.swept, nest.sweep = None, 0


def prepare_sweeps(kernel: loop.Kernel, sizes: Sizes) -> list[Sweep]:
    """Returns the kernel's sweeps that are to run in blocks, ready for tiling."""
    marked = (nest for nest in kernel.nests() if nest.swept is not None)
    sweeps = []
    groups = [[*each] for _, each in groupby(marked, lambda nest: nest.sweep)]
    for nests in groups:
        if (sweep := Sweep(kernel, nests)).is_needed(sizes):
            sweep.prepare(may_split=len(groups) == 1)
        sweep.prepare_operands(sizes)
        if sweep.has_blocks or sweep.staged or sweep.few_rows:
            sweeps.append(sweep)
        else:
            _unmark(nests)
    return sweeps
