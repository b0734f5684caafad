"""Runs a kernel's swept nests a block at a time, so that the rows between them stay in cache.

    totals = identities
    for each block from the tile's least `first` to its greatest `stop`:
        the swept nests, each of whose reductions covers this block alone
        totals = totals * exp(old maximum - new maximum) + the block's
    the reductions' results = totals

The factor is only for `online` sums. Totals are wide, so their error does not grow with the length.

Where the grid has too few tiles for the threads, the range is cut into *parts*, and the kernel is
called twice. In the first call a task takes one part and saves its totals. In the second it merges
those as it would blocks, and runs the nests after the sweep. With one part, the first does it all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import ELEMENT_BYTES, costs_of, power_of_two, power_of_two_within
from fusec.dialects import host, loop, reducers
from fusec.dialects.dtypes import I64, DType
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.graph.blockwise import shifted_exp
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    names,
    product,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import MEMORY
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import calls_to, launch_of, substitute_all, temporary
from fusec.lowering.loop_nests import add_loop, add_loops, iteration_number, name_value, value_of
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.few_rows import FewRows
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.partials import finishing_nest, starting_nest
from fusec.targets.cpu.schedule.staged_operands import StagedOperand
from fusec.targets.cpu.schedule.work import body_cost

PARTS, MERGED = variable("_parts"), variable("_merged")
"""The sizes that tell a call how many parts to take, and how many saved ones to merge."""
_PART, _SAVED = variable("_part"), variable("_saved")


def _accesses(nest: loop.Nest) -> Iterator[loop.Access]:
    return (op for op in nest.body.ops if isinstance(op, loop.Access))


def _load(scalars: ScalarBuilder, buffer: SSAValue, at: Index, dtype: DType) -> Scalar:
    load = loop.Load.make([buffer], [dtype.scalar_type], at=at)
    return scalars.wrap(scalars.insert(load).result, dtype)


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


@dataclass
class _Total:
    """The wide locals that add up a reduction, which has an element for each step of `kept`."""

    op: loop.Reduce
    accumulator: Accumulator
    locals: list[SSAValue]
    kept: dict[str, Index]
    size: Index
    at: Index

    @property
    def is_running(self) -> bool:
        return self.op.online and self.op.reducer is reducers.MAX

    def nest(self) -> tuple[loop.Nest, ScalarBuilder]:
        nest = loop.Nest.make(location=self.op.location, loops=loop.pairs(self.kept))
        return nest, ScalarBuilder(nest.body)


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
        computes = any(map(StagedOperand.of, self.contractions))
        self.is_in_place = computes or any(x.is_transposed for x in along)
        """If true, an operand has no packed copy. Its panels may then start anywhere."""
        costs = costs_of(kernel)
        self.height = 2 * costs.rows_to_amortize(costs.shared_level)
        """The rows of a tile, which reads two operands in full. More would skip fewer blocks."""
        row_bytes = sum(loop.element_of(x).numpy.itemsize for x in self.rows) or 1
        room = costs.capacity(costs.private_level) // (self.height * row_bytes)
        multiple = math.lcm(self.unit, WIDEST_VECTOR)
        self.block = math.ceil(power_of_two_within(room) / multiple) * multiple
        self.bounds = _extract_bounds(nests)
        self.factor: SSAValue | None = None
        """The local that holds what the latest block's maximum does to the online sums."""
        self.extent: Index = self.block
        """The length of the current block."""
        self.has_blocks = False
        self.staged: list[StagedOperand] = []
        self.few_rows: list[FewRows] = []
        self.saved: dict[SSAValue, Index] = {}
        """Each buffer that holds the parts' totals, with the elements of one part."""
        self.saving: list[loop.Nest] = []
        self.merging: list[loop.Nest] = []

    def is_needed(self, sizes: Sizes) -> bool:
        """Returns whether the rows are too long to keep whole, or have blocks to skip."""
        if self.is_in_place:  # Any part of a symbolic length is then as quick as the whole.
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
        may_split = may_split and self._can_split()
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
        totals = [self._accumulate(op, nest) for op, nest in reductions]
        if may_split:
            self._split(totals)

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

    def _can_split(self) -> bool:
        """Returns whether parts could run apart. Each repeats the nests before the sweep."""
        nests = self.kernel.nests()
        early = nests[: nests.index(self.nests[-1]) + 1]
        is_private = all(
            op.is_local or isinstance(op, loop.Load) for nest in early for op in _accesses(nest)
        )
        return self.is_in_place and is_private

    def _local(self, size: Index, dtype: DType) -> SSAValue:
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        Rewriter.insert_op(local, InsertPoint.at_start(self.kernel.body))
        return local.result

    def _accumulate(self, op: loop.Reduce, nest: loop.Nest) -> _Total:
        """Has the reduction leave each block's result in a local, and adds those up."""
        accumulator, grid = Accumulator.of(op), loop.by_name(self.kernel.grid)
        kept = {name: n for name, n in nest.extents.items() if name != str(nest.swept)}
        inner = {name: n for name, n in kept.items() if name not in grid}
        size, at = product(inner.values()), iteration_number(inner)
        wide = [self._local(size, part) for part in accumulator.parts]
        total = _Total(op, accumulator, wide, kept, size, at)
        start = starting_nest(accumulator, wide, at, kept)
        Rewriter.insert_op(start, InsertPoint.before(self.nests[0]))
        end = finishing_nest(accumulator, wide, at, kept, op)
        if total.is_running:
            self.factor = self._local(1, accumulator.dtype)
        else:
            op.operands, op.at = [op.operands[0], self._local(size, accumulator.dtype)], at
        update, scalars = total.nest()
        self._absorb(total, _load(scalars, op.buffer, op.at, accumulator.dtype))
        Rewriter.insert_op(end, InsertPoint.after(self._last_inside()))
        Rewriter.insert_op(update, InsertPoint.after(nest))
        self.inside.append(update)
        return total

    def _last_inside(self) -> loop.Nest:
        return [each for each in self.kernel.nests() if each in self.inside][-1]

    def _absorb(self, total: _Total, term: Scalar) -> Scalar:
        """Adds a block's or a part's result to a total, and returns the total's first local."""
        scalars, accumulator = term.builder, total.accumulator
        old = accumulator.load(scalars, total.locals, total.at)
        if total.op.online and not total.is_running:
            assert self.factor is not None
            factor = _load(scalars, self.factor, 0, accumulator.dtype)
            old = [part * factor.cast(part.dtype) for part in old]
        new = accumulator.absorb(old, term)
        for part, local in zip(new, total.locals, strict=True):
            scalars.insert(loop.Store.make([part.value, local], at=total.at))
        if total.is_running:
            assert self.factor is not None
            factor = shifted_exp(old[0], new[0], only_finite=True)
            scalars.insert(loop.Store.make([factor.value, self.factor], at=0))
            scalars.insert(loop.Store.make([new[0].value, total.op.buffer], at=total.op.at))
        return new[0]

    def _split(self, totals: Sequence[_Total]) -> None:
        """Adds the nests that save a part's totals, and those that merge a saved part's."""
        grid, share = loop.by_name(self.kernel.grid), None
        for total in totals:
            accumulator, size = total.accumulator, product(grid.values()) * total.size
            saved = loop.add_buffer(self.kernel.body, accumulator.dtype)
            self.saved[saved], at = size, iteration_number(grid) * total.size + total.at
            nest, scalars = total.nest()
            value = accumulator.finish(accumulator.load(scalars, total.locals, total.at))
            value = accumulator.rounded(value, saved)
            scalars.insert(loop.Store.make([value.value, saved], at=_PART * size + at))
            self.saving.append(nest)

            nest, scalars = total.nest()
            term = _load(scalars, saved, _SAVED * size + at, accumulator.dtype)
            if total.op.online and share is not None:  # The part shifted it by its own maximum.
                term *= _load(scalars, share, 0, accumulator.dtype)
            new = self._absorb(total, term)
            if total.is_running:
                share = self._local(1, accumulator.dtype)
                value = shifted_exp(term, new, only_finite=True)
                scalars.insert(loop.Store.make([value.value, share], at=0))
            self.merging.append(nest)
        Rewriter.insert_op([*self.saving, *self.merging], InsertPoint.after(self._last_inside()))

    @cached_property
    def shortest_part(self) -> int:
        """The length that takes as long to read from memory as sharing it out costs, twice over."""
        costs, width = costs_of(self.kernel), 0
        for each in self.contractions:
            own = each.nest.extents.keys() - {*loop.by_name(self.kernel.grid), str(each.nest.swept)}
            width += estimate(product(each.nest.extents[name] for name in own))
        return power_of_two(2 * costs.sharing_time / costs.transfer(width * ELEMENT_BYTES, MEMORY))

    def choose_parts(self, tasks: Index) -> None:
        """Decides on the parts, from sizes alone: enough for each core to get two tasks."""
        wanted = ceildiv(2 * costs_of(self.kernel).target.cores, tasks)
        self.parts = maximum(minimum(self.length // self.shortest_part, wanted), 1)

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
        if self.is_in_place:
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
        inside = _when(scalars, -MERGED) if self.saved else scalars
        start, stop = self._range(inside)
        if self.saved:
            start, stop = self._own_part(inside, start, stop)
        blocks = add_loop(inside, f"{self.name}.block", ceildiv(stop - start, self.block)).block
        if self.saved:
            self._wrap_parts(scalars, tiled)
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

    def _own_part(self, scalars: ScalarBuilder, start: Index, stop: Index) -> tuple[Index, Index]:
        """Returns the task's share of a range. Of a short range, the later tasks get nothing."""
        length = round_up(
            maximum(ceildiv(stop - start, maximum(PARTS, 1)), self.shortest_part), self.unit
        )
        length = name_value(value_of(scalars, length), f"{self.name}.length")
        first = name_value(value_of(scalars, start + _PART * length), f"_{self.name}.from")
        return first, name_value(
            value_of(scalars, minimum(first + length, stop)), f"_{self.name}.to"
        )

    def _wrap_parts(self, scalars: ScalarBuilder, tiled: dict[loop.Nest, list[Operation]]) -> None:
        """Moves the nests after the blocks to where they run only in the call that needs them."""
        saving, merging = _when(scalars, PARTS - 2), add_loop(scalars, _SAVED.text, MERGED)
        finishing, nests = _when(scalars, 1 - PARTS), list(tiled)
        for nest in nests[nests.index(self.saving[0]) :]:
            place = (
                saving if nest in self.saving else merging if nest in self.merging else finishing
            )
            place.block.add_ops(tiled[nest])
            tiled[nest] = []

    def finish(self) -> None:
        if self.has_blocks:
            self.set_extent(self.extent)
        for operand in self.staged:
            operand.finish()
        if self.saved:
            kernel, is_merging = self.kernel, minimum(MERGED, 1)
            assert kernel.work is not None
            kernel.grid = (*kernel.grid, (_PART, PARTS))
            merging = MERGED * sum(self.saved.values()) * sum(map(body_cost, self.merging[-1:]))
            kernel.work = (1 - is_merging) * kernel.work + merging
        _unmark(self.nests)

    def merging_call(
        self, call: host.Call, operands: list[SSAValue], given: dict[str, Index]
    ) -> host.Call:
        """Adds what the first call needs to its operands and sizes, and returns the second."""
        parts = substitute(self.parts, given)
        is_split = minimum(parts - 1, 1)
        for buffer, size in self.saved.items():
            elements = is_split * parts * substitute(size, given)
            saved = temporary(maximum(elements, 1), loop.element_of(buffer))
            saved.location = call.location
            Rewriter.insert_op(saved, InsertPoint.before(launch_of(call)))
            operands.append(saved.result)
        sizes = given | {PARTS.text: is_split, MERGED.text: parts}
        given.update({PARTS.text: parts, MERGED.text: 0})
        (second,) = calls_to(self.kernel, [(operands, sizes)])
        second.location = call.location
        return second


def _when(scalars: ScalarBuilder, condition: Index) -> ScalarBuilder:
    return ScalarBuilder(scalars.insert(loop.If.make(when=(condition,))).body)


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
