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
from itertools import groupby

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of, power_of_two_within
from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import I64, DType
from fusec.dialects.function import Sizes
from fusec.dialects.graph.blockwise import shifted_exp
from fusec.dialects.index import Index, ceildiv, minimum, names, product, round_up, variable
from fusec.dialects.op import Op
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import substitute_all
from fusec.lowering.loop_nests import add_loop, add_loops, iteration_number
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.partials import finishing_nest, starting_nest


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
        contractions = filter(None, map(Contraction.of, nests))
        panels = (x.lanes for x in contractions if x.columns == str(x.nest.swept))
        self.unit = math.lcm(*panels)
        """Blocks start at a multiple of this, and so with a whole panel."""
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

    def is_needed(self, sizes: Sizes) -> bool:
        """Returns whether the rows are too long to keep whole, or have blocks to skip."""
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

    def prepare(self) -> None:
        for row in self.rows:
            assert isinstance(row.owner, loop.Local)
            # One more line keeps the elements of a column from evicting each other.
            row.owner.size, row.owner.padded = self.block + elements_per_line(row), True
        if self.bounds is not None:
            Rewriter.insert_op(self.bounds, InsertPoint.before(self.nests[0]))
        for nest in self.nests:
            if not Contraction.of(nest):
                nest.loops = tuple(sorted(nest.loops, key=lambda pair: pair[0] == nest.swept))
        totals = [
            (op, nest)
            for nest in self.nests
            for op in _accesses(nest)
            if isinstance(op, loop.Reduce) and str(nest.swept) not in names(op.at)
        ]
        for op, nest in totals:
            self._accumulate(op, nest)

    def _local(self, size: Index, dtype: DType) -> SSAValue:
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        Rewriter.insert_op(local, InsertPoint.at_start(self.kernel.body))
        return local.result

    def _accumulate(self, op: loop.Reduce, nest: loop.Nest) -> None:
        """Has the reduction leave each block's result in a local, and adds those up."""
        accumulator, grid = Accumulator.of(op), loop.by_name(self.kernel.grid)
        kept = {name: n for name, n in nest.extents.items() if name != str(nest.swept)}
        inner = {name: n for name, n in kept.items() if name not in grid}
        size, at = product(inner.values()), iteration_number(inner)
        totals = [self._local(size, part) for part in accumulator.parts]
        start = starting_nest(accumulator, totals, at, kept)
        Rewriter.insert_op(start, InsertPoint.before(self.nests[0]))
        end = finishing_nest(accumulator, totals, at, kept, op)
        is_running = op.online and op.reducer is reducers.MAX
        if not is_running:
            op.operands, op.at = [op.operands[0], self._local(size, accumulator.dtype)], at

        update = loop.Nest.make(location=nest.location, loops=loop.pairs(kept))
        scalars = ScalarBuilder(update.body)
        old = accumulator.load(scalars, totals, at)
        if op.online and not is_running:
            assert self.factor is not None
            factor = _load(scalars, self.factor, 0, accumulator.dtype)
            old = [part * factor.cast(part.dtype) for part in old]
        new = accumulator.absorb(old, _load(scalars, op.buffer, op.at, accumulator.dtype))
        for part, total in zip(new, totals, strict=True):
            scalars.insert(loop.Store.make([part.value, total], at=at))
        if is_running:
            self.factor = self._local(1, accumulator.dtype)
            factor = shifted_exp(old[0], new[0], only_finite=True)
            scalars.insert(loop.Store.make([factor.value, self.factor], at=0))
            scalars.insert(loop.Store.make([new[0].value, op.buffer], at=op.at))
        last = [each for each in self.kernel.nests() if each in self.inside][-1]
        Rewriter.insert_op(end, InsertPoint.after(last))
        Rewriter.insert_op(update, InsertPoint.after(nest))
        self.inside.append(update)

    def _range(self, scalars: ScalarBuilder) -> tuple[Index, Index]:
        """Returns the whole panels that some point of the tile needs, which it may have to find."""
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
        start, end = variable(f"{self.name}.first"), variable(f"{self.name}.stop")
        for name, register in ((start, first), (end, stop)):
            scalars.insert(loop.Let.make([register.get(scalars).value], var=name))
        return start // self.unit * self.unit, minimum(round_up(end, self.unit), self.length)

    def set_extent(self, extent: Index) -> None:
        for nest in self.nests:
            nest.loops = loop.pairs(nest.extents | {str(nest.swept): extent})

    def wrap(self, tiled: dict[loop.Nest, list[Operation]]) -> None:
        """Puts the ops that the tiler made of the sweep's nests in a loop over blocks."""
        scalars = ScalarBuilder(outside := Block())
        start, stop = self._range(scalars)
        blocks = add_loop(scalars, f"{self.name}.block", ceildiv(stop - start, self.block)).block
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
        self.set_extent(self.extent)
        _unmark(self.nests)


def _unmark(nests: Sequence[loop.Nest]) -> None:
    for nest in nests:
        nest.swept, nest.sweep = None, 0


def prepare_sweeps(kernel: loop.Kernel, sizes: Sizes) -> list[Sweep]:
    """Returns the kernel's sweeps that are to run in blocks, ready for tiling."""
    marked = (nest for nest in kernel.nests() if nest.swept is not None)
    sweeps = []
    for nests in [[*each] for _, each in groupby(marked, lambda nest: nest.sweep)]:
        if (sweep := Sweep(kernel, nests)).is_needed(sizes):
            sweep.prepare()
            sweeps.append(sweep)
        else:
            _unmark(nests)
    return sweeps
