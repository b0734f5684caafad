"""Cuts each kernel's outer domain into tiles, and the tiles into tasks for the threads.

Inside a tile the nests run one after the other. A reduction across tasks leaves a partial result
for each, and a second kernel combines them in a fixed order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.costs import (
    costs_of,
)
from fusec.dialects import host, loop
from fusec.dialects.dtypes import BOOL, DType
from fusec.dialects.function import Sizes
from fusec.dialects.index import (
    Index,
    Indices,
    ceildiv,
    dot,
    exact_quotient,
    minimum,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import without_short_runs
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import (
    calls_by_kernel,
    calls_to,
    function_of,
    launch_of,
    replace_calls,
    size_arguments,
    unshare,
)
from fusec.lowering.transposed_access import transposed_loads, transposed_moves
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.blocked import adjust_tile_shape, summed_axes
from fusec.targets.cpu.schedule.contraction import contractions_in
from fusec.targets.cpu.schedule.local_pairs import pair_local_terms
from fusec.targets.cpu.schedule.locals import widen_local
from fusec.targets.cpu.schedule.loop_order import LoopOrder, copies_short_runs
from fusec.targets.cpu.schedule.partials import (
    Partials,
    combining_kernel,
    finishing_nest,
    starting_nest,
)
from fusec.targets.cpu.schedule.rows import add_contraction_locals, contraction_tile_shape
from fusec.targets.cpu.schedule.sweep import Sweep, prepare_sweeps
from fusec.targets.cpu.schedule.symmetric import skip_unneeded_rows
from fusec.targets.cpu.schedule.tile_shape import TileShape, choose_tile_shape
from fusec.targets.cpu.schedule.transposing import deferring_nest, is_deferrable, packing_nest
from fusec.targets.cpu.schedule.work import estimate_work


class Tiler:
    def __init__(
        self,
        kernel: loop.Kernel,
        shape: TileShape,
        operands: Sequence[SSAValue],
        sweeps: Sequence[Sweep],
        sizes: Sizes,
    ) -> None:
        self.sizes = sizes
        self.kernel = kernel
        self.sweeps = sweeps
        self.shape = shape
        self.operands = operands
        """The tensors of one call. The other calls reduce into tensors of the same sizes."""
        self.partials: list[Partials] = []
        self.task = {
            axis: 0 if shape.tasks(axis) == 1 else variable(f"t{axis}") for axis in shape.extents
        }
        self.task_origin = {axis: t * shape.task_extent(axis) for axis, t in self.task.items()}
        self.origin = dict(self.task_origin)
        self.steps: loop.For | None = None
        if (axis := shape.chunked) is not None and shape.chunk != shape.tile[axis]:
            stop = self._extent(axis, self.task_origin[axis], shape.chunk)
            var = variable(f"s{axis}")
            self.steps = loop.For.make(var=var, stop=ceildiv(stop, shape.tile[axis]))
            self.origin[axis] += var * shape.tile[axis]
        self.prologue: list[Operation] = []
        self.tile_start: list[Operation] = []

    def _extent(self, axis: str, origin: Index, size: Index) -> Index:
        extent = self.shape.extents[axis]
        return size if exact_quotient(extent, size) is not None else minimum(size, extent - origin)

    def run(self) -> None:
        kernel, nests = self.kernel, self.kernel.nests()
        kernel.work = estimate_work(nests)
        columns = {each.nest: each.columns for each in contractions_in(kernel)}
        summed = {x.nest: summed_axes(x.reduce, self.shape) for x in contractions_in(kernel)}
        orders = {nest: self._order(nest) for nest in nests if nest not in columns}
        vectors = columns | {nest: order.vector for nest, order in orders.items()}
        locals_ = [op for op in kernel.body.ops if isinstance(op, loop.Local)]
        for nest in nests:
            self._restrict_to_tile(nest)
        for local in locals_:
            widen_local(local, self.shape, vectors)
            local.detach()
        tiled: dict[loop.Nest, list[Operation]] = {}
        for nest in nests:
            top = kernel.body.find_ancestor_op_in_block(nest)
            assert top is not None
            top.detach()
            if nest in columns:
                self._sum_across_tiles(nest, summed[nest])
                tiled[nest] = [top]
                continue
            tiled[nest] = self._packed_operands(nest, orders[nest])
            deferred = self._deferred_stores(nest, orders[nest])
            tiled[nest] += [*self._with_accumulators(nest, orders[nest]), *deferred]
            orders[nest].apply(nest, costs_of(kernel))
        for sweep in self.sweeps:
            sweep.wrap(tiled)
        body = [*self.tile_start, *(op for ops in tiled.values() for op in ops)]
        if self.steps is not None:
            self.steps.body.add_ops(body)
            body = [self.steps]
        kernel.body.add_ops([*locals_, *self.prologue, *_with_early_exit(body)])
        counts = {
            str(task): self.shape.tasks(axis) for axis, task in self.task.items() if task != 0
        }
        kernel.grid = loop.pairs(counts)

    def _order(self, nest: loop.Nest) -> LoopOrder:
        bounds = {name: self.shape.tile.get(name, extent) for name, extent in nest.extents.items()}
        reduced: set[str] = set()
        for op in nest.body.ops:
            if isinstance(op, loop.Reduce):
                private = self.shape.extents.keys() if op.is_local else set()
                reduced = bounds.keys() - names(op.at) - private
        uneven = {name for name in self.shape.tile if not self._is_even(name)}
        loops = {name: bound for name, bound in bounds.items() if bound != 1}
        stores = Counter(op.buffer for op in nest.body.ops if isinstance(op, loop.Store))
        return LoopOrder(
            loops,
            frozenset(reduced),
            uneven,
            str(nest.serial),
            not copies_short_runs(nest),
            stores=max(stores.values(), default=1),
        )

    def _is_even(self, axis: str) -> bool:
        return exact_quotient(self.shape.extents[axis], self.shape.tile[axis]) is not None

    def _restrict_to_tile(self, nest: loop.Nest) -> None:
        tile = self.shape.tile
        inside = {a: at + (0 if tile[a] == 1 else variable(a)) for a, at in self.origin.items()}
        sides = {axis: side for axis, side in tile.items() if isinstance(side, int)}
        for op in walk(nest):
            if isinstance(op, Op) and op is not nest:
                op.map_expressions(lambda x: without_short_runs(substitute(x, inside), sides))
        extents = nest.extents | {a: self._extent(a, at, tile[a]) for a, at in self.origin.items()}
        nest.loops = loop.pairs({name: n for name, n in extents.items() if tile.get(name) != 1})

    def _held(self, order: LoopOrder) -> dict[str, Index]:
        """Returns a local's extent along each loop. A symbolic tile may be far longer than its
        axis.
        """
        extents = self.shape.extents
        return {
            name: bound if isinstance(bound, int) else minimum(bound, extents.get(name, bound))
            for name, bound in order.bounds.items()
        }

    def _transposable(self, nest: loop.Nest, order: LoopOrder) -> dict[str, Index]:
        """Returns the loops along which an access may be transposed for the whole tile.

        A nest without reductions has any others transposed later, a strip at a time.
        """
        size = product(self._held(order).values())
        reduces = any(isinstance(op, loop.Reduce) for op in nest.body.ops)
        if reduces and not order.unrolled and nest.swept is None:
            is_wanted = bool(transposed_moves(nest, order.bounds))  # No other needs a guard.
            if is_wanted and self.sizes.at_most(size, costs_of(self.kernel).cached_elements):
                return dict(order.bounds)
        tiled = {name: size for name, size in order.bounds.items() if name in self.shape.tile}
        return tiled if self.shape.can_transpose else {}

    def _packed_operands(self, nest: loop.Nest, order: LoopOrder) -> list[Operation]:
        packing: list[Operation] = []
        for load, across in transposed_loads(nest, self._transposable(nest, order)).items():
            if not load.is_local:
                local, filling = packing_nest(load, across, nest, self._held(order))
                self.prologue.insert(0, local)
                packing.append(filling)
        return packing

    def _deferred_stores(self, nest: loop.Nest, order: LoopOrder) -> list[Operation]:
        """Moves a reducing nest's transposed stores into nests of their own, and returns those."""
        copying: list[Operation] = []
        if any(isinstance(op, loop.Reduce) for op in nest.body.ops):
            for op in transposed_moves(nest, self._transposable(nest, order)):
                if isinstance(op, loop.Store) and is_deferrable(op, nest):
                    local, emptying = deferring_nest(op, nest, self._held(order))
                    self.prologue.insert(0, local)
                    copying.append(emptying)
        return copying

    def _with_accumulators(self, nest: loop.Nest, order: LoopOrder) -> list[Operation]:
        """Returns the nest, between those that initialise and finish its accumulators in memory."""
        before: list[Operation] = []
        after: list[Operation] = []
        kept = {name: n for name, n in nest.extents.items() if name not in order.reduced}
        for op in [op for op in nest.body.ops if isinstance(op, loop.Reduce)]:
            accumulator = Accumulator.of(op)
            across = [
                a for a in self.shape.extents if a in order.reduced and not self.shape.is_whole(a)
            ]
            if across and op.spread > 1 and self.shape.is_spread:
                op.at += self.task[across[0]]
                continue
            if across:
                buffers, at = self._partials(op, across)
                start = starting_nest(accumulator, buffers, at, kept)
                if self.steps is not None and self.shape.chunked in across:
                    self.prologue.append(start)
                else:
                    before.append(start)
            elif order.is_tall:
                bounds = tuple(self._held(order)[name] for name in kept)
                buffers = [self._local(product(bounds), part) for part in accumulator.parts]
                at = dot(map(variable, kept), dense_strides(bounds))
                before.append(starting_nest(accumulator, buffers, at, kept))
                after.append(finishing_nest(accumulator, buffers, at, kept, op))
            else:
                continue
            op.operands = [op.operands[0], *buffers]
            op.at, op.resume = at, True
        for helper in (*before, *after, *self.prologue):
            if isinstance(helper, loop.Nest) and helper.vector is None:
                bounds_of = {name: order.bounds[name] for name in helper.extents}
                LoopOrder(bounds_of, frozenset(), order.uneven).apply(helper, costs_of(self.kernel))
        return [*before, nest, *after]

    def _sum_across_tiles(self, nest: loop.Nest, axes: Sequence[str]) -> None:
        """Has a contraction that sums along these axes of the grid add each tile to its result."""
        across = [axis for axis in axes if not self.shape.is_whole(axis)]
        if not across and not (axes and nest.swept is not None):  # A sweep may skip some blocks.
            return
        op = nest.body.last_op
        assert isinstance(op, loop.Reduce)
        op.plain = op.resume = True
        if any(self.shape.tasks(axis) != 1 for axis in across):
            buffers, op.at = self._partials(op, across)
            op.operands = [op.operands[0], *buffers]
        kept = {name: n for name, n in nest.extents.items() if name in names(op.at)}
        start = starting_nest(Accumulator.of(op), [op.buffer], op.at, kept)
        LoopOrder(kept, frozenset(), (), may_unroll=False).apply(start, costs_of(self.kernel))
        (self.prologue if self.shape.chunked in across else self.tile_start).append(start)

    def _local(self, size: Index, dtype: DType) -> SSAValue:
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        self.prologue.insert(0, local)
        return local.result

    def _partials(self, op: loop.Reduce, across: Sequence[str]) -> tuple[list[SSAValue], Index]:
        assert isinstance(op.buffer, BlockArgument)
        accumulator, result = Accumulator.of(op), self.operands[op.buffer.index]
        counts = tuple(self.shape.tasks(axis) for axis in across)
        slot = dot((self.task[axis] for axis in across), dense_strides(counts))
        # The other slots of a multi-tensor reduction's result belong to other calls.
        start, size = (op.at, 1) if op.spread > 1 else (0, spec_of(result).size)
        self.partials.append(Partials(accumulator, product(counts), op.buffer, start, size))
        buffers = [loop.add_buffer(self.kernel.body, part) for part in accumulator.parts]
        return buffers, slot * size + op.at - start


def _with_early_exit(body: list[Operation]) -> list[Operation]:
    """Skips a tile whose only effect would be to set a flag that is set already."""
    effects = [
        op
        for top in body
        for op in top.walk()
        if isinstance(op, loop.Store | loop.Combining | loop.Flag)
    ]
    if len(effects) != 1 or not isinstance(flag := effects[0], loop.Flag):
        return body
    block = Block()
    scalars = ScalarBuilder(block)
    is_set = scalars.insert(loop.Load.make([flag.buffer], [BOOL.scalar_type], at=flag.at))
    guard = scalars.insert(loop.If.make([(~scalars.wrap(is_set.result)).value]))
    guard.body.add_ops(body)
    return [block.detach_op(op) for op in list(block.ops)]


def _result_sizes(kernel: loop.Kernel) -> Callable[[host.Call], Indices]:
    """Returns a function that gives the sizes that a call's partial results would depend on."""
    reductions = (op for op in walk(kernel) if isinstance(op, loop.Reduce) and op.spread == 1)
    places = [op.buffer.index for op in reductions if isinstance(op.buffer, BlockArgument)]
    return lambda call: tuple(spec_of(call.operands[place]).size for place in places)


@dataclass(frozen=True)
class CpuTile(ModulePass):
    """Tiles each kernel for the caches, and makes its grid the tasks that threads share."""

    name = "cpu-tile"
    vector_bits: int | None = None

    def _tile(
        self,
        kernel: loop.Kernel,
        operands: Sequence[SSAValue],
        sizes: Sizes,
        splits: bool,
        sweeps: Sequence[Sweep] = (),
    ) -> list[Partials]:
        if contractions_in(kernel):
            adjust_tile_shape(kernel, shape := contraction_tile_shape(kernel, sizes), sweeps)
        else:
            shape = choose_tile_shape(kernel, sizes, splits)
        tiler = Tiler(kernel, shape, operands, sweeps, sizes)
        tiler.run()
        add_contraction_locals(kernel, shape, sizes)
        for sweep in sweeps:
            sweep.finish()
        pair_local_terms(kernel)
        skip_unneeded_rows(kernel)
        return tiler.partials

    def _tile_for_calls(
        self,
        kernel: loop.Kernel,
        calls: Sequence[host.Call],
        combining: dict[Operation, host.Launch],
    ) -> None:
        """Tiles the kernel once. `combining` gains the calls that must follow each launch."""
        sizes = Sizes(function_of(calls[0]))
        arguments = [([*call.operands], size_arguments(kernel, call)) for call in calls]
        uses: dict[Partials, list[tuple[host.Call, list[SSAValue]]]] = defaultdict(list)
        sweeps = prepare_sweeps(kernel, sizes)
        for partials in self._tile(kernel, calls[0].operands, sizes, True, sweeps):
            for call, (operands, given) in zip(calls, arguments, strict=True):
                allocations = (own := partials.in_call(given)).allocations(call.location)
                Rewriter.insert_op(allocations, InsertPoint.before(launch_of(call)))
                operands += (buffers := [each.result for each in allocations])
                uses[own].append((call, [*buffers, call.operands[own.result.index]]))
        for number, (partials, users) in enumerate(uses.items()):
            second = combining_kernel(f"{kernel.symbol}_combine{number}", partials)
            second.location = kernel.location
            Rewriter.insert_op(second, InsertPoint.after(kernel))
            self._tile(second, users[0][1], sizes, splits=False)
            second_calls = calls_to(second, [(operands, {}) for _, operands in users])
            for (call, _), second_call in zip(users, second_calls, strict=True):
                second_call.location = call.location
                combining[launch_of(call)].body.add_op(second_call)
        for parts in filter(None, (each.parts for each in sweeps)):
            for call, (operands, given) in zip(calls, arguments, strict=True):
                combining[launch_of(call)].body.add_op(parts.second_call(call, operands, given))
        replace_calls(kernel, calls, arguments)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op, self.vector_bits)
        combining: dict[Operation, host.Launch] = defaultdict(host.Launch.make)
        for kernel, calls in calls_by_kernel(op).items():
            if kernel.work is None:
                for each, group in unshare(kernel, calls, _result_sizes(kernel)).items():
                    self._tile_for_calls(each, group, combining)
        for launch, second in combining.items():
            second.location = launch.location
            Rewriter.insert_op(second, InsertPoint.after(launch))
