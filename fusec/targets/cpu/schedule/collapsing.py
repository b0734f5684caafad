"""Collapses a nest's last two loops where the last is too short to fill vectors or cache lines.

A channels-last group norm walks each pixel's channels as one run, but as two loops, since its
statistics are those of a group:

    for pixel, for g, for c:    y[pixel, g, c] = x[pixel, g, c] - mean[g]

Such an operand is first expanded into a local, with a copy for each channel, and serves every
pixel. A reduction likewise keeps an accumulator for each channel, and combines a group's at last.

A large channels-first batch norm has the same form, with a channel as the group and an image as the
pixel. Collapsed, it reads each image's band of channels as one run, and stores whole cache lines.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import host, loop
from fusec.dialects.dtypes import DType
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import Index, coefficient, names, product, substitute, variable
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import spec_of
from fusec.lowering.accumulator import BLOCK, Accumulator
from fusec.lowering.calls import (
    bound_names,
    calls_by_kernel,
    function_of,
    size_arguments,
    substitute_all,
)
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.grouped_runs import (
    GroupedRun,
    grouped_run,
    groups_in_a_run,
    wastes_lanes,
)
from fusec.targets.cpu.schedule.loop_order import LoopOrder
from fusec.targets.cpu.schedule.padded_runs import collapse_padded_run
from fusec.targets.cpu.schedule.partials import starting_nest
from fusec.targets.cpu.schedule.subnests import (
    add_local,
    copy_where,
    hoist,
    kernel_of,
    mask_last_vectors,
    moves_in,
    strip_mine,
)


class _Collapser:
    def __init__(self, nest: loop.Nest, group: str, member: str) -> None:
        self.nest, self.group, self.member = nest, group, member
        self.costs = costs_of(nest)
        self.width = width = nest.extents[member]
        assert isinstance(width, int)
        self.most = strip_mine(nest, group, groups_in_a_run(nest, width)) * width
        self.pair = {name: nest.extents[name] for name in (group, member)}
        self.run = {member: nest.extents[group] * width}
        self.at = variable(group) * width + variable(member)

    def _local(self, dtype: DType) -> SSAValue:
        local = loop.Local.make((), [loop.buffer_type(dtype)], self.nest.location, size=self.most)
        add_local(self.nest, local)
        return local.result

    def _by_groups(self) -> loop.Nest:
        loops, vector = loop.pairs(self.pair), variable(self.member)
        return loop.Nest.make(location=self.nest.location, loops=loops, vector=vector)

    def expand(self, load: loop.Load) -> None:
        local, filling = self._local(loop.element_of(load.buffer)), self._by_groups()
        filling.body.add_op(copy := load.clone())
        filling.body.add_op(loop.Store.make([copy.result, local], (), load.location, at=self.at))
        Rewriter.insert_op(filling, InsertPoint.before(self.nest))
        load.operands, load.at, load.when = [local], self.at, ()

    def accumulate_by_member(self, op: loop.Reduce) -> None:
        accumulator = Accumulator.of(op)
        buffers = [self._local(part) for part in accumulator.parts]
        start = starting_nest(accumulator, buffers, variable(self.member), self.run)
        start.vector = variable(self.member)
        scalars = ScalarBuilder((combining := self._by_groups()).body)
        term = accumulator.finish(accumulator.load(scalars, buffers, self.at))
        final = scalars.insert(op.clone())
        final.operands = [term.value, *op.operands[1:]]
        final.plain = op.plain or term.dtype is not accumulator.dtype  # It is wide enough.
        Rewriter.insert_op(start, InsertPoint.before(self.nest))
        Rewriter.insert_op(combining, InsertPoint.after(self.nest))
        op.operands, op.at, op.resume = [op.operands[0], *buffers], self.at, True

    def _block_rows(self, row: str) -> int:
        """Returns the rows to read side by side: one, if a block would be too many streams."""
        steps = (coefficient(op.at, row) or 0 for op in moves_in(self.nest) if not op.is_local)
        streams = sum(estimate(step) > estimate(self.most) for step in steps)
        return BLOCK if streams * BLOCK <= self.costs.streams else 1

    def finish(self, reduces: bool) -> None:
        nest = self.nest
        for op in nest.body.ops:
            substitute_all(op, {self.group: 0})
        others = {name: n for name, n in nest.extents.items() if name not in self.pair}
        nest.loops = loop.pairs(others | self.run)
        if reduces:
            # With no bound on its rows, the order is that for accumulators in memory.
            bounds = {name: variable(name) for name in nest.extents}
            order = LoopOrder(bounds, frozenset(others), (), may_unroll=False)
            order.apply(nest, self.costs, self._block_rows(list(others)[-1]))
        mask_last_vectors(nest)


def _lies_apart(nest: loop.Nest, run: GroupedRun, origin: Mapping[str, Index]) -> bool:
    """Returns whether the tile has several groups, and gaps between its runs of them."""
    groups = estimate(substitute(nest.extents[run.group], origin))
    walks = (op for op in moves_in(nest) if op not in run.by_group and not op.is_local)
    steps = (coefficient(op.at, run.repeating[-1]) or 0 for op in walks)
    return groups > 1 and any(estimate(step) > groups * run.width for step in steps)


def _fewest_repeats(nest: loop.Nest, run: GroupedRun, call: host.Call, repeats: int) -> int:
    """Returns the repeats from which collapsing pays, given their typical number in the call.

    A loop that fills its vectors gains only once its stores bypass the caches.
    """
    if wastes_lanes(nest, run.width):
        return NEGLIGIBLE
    costs, sizes = costs_of(nest), Sizes(function_of(call))
    nbytes = sum(spec_of(tensor).nbytes for tensor in set(call.operands))
    each = max(estimate(substitute(nbytes, sizes.hints)) // max(repeats, 1), 1)
    return max(costs.target.cache_bytes[costs.shared_level] // each, NEGLIGIBLE)


def _version_to_collapse(nest: loop.Nest, call: host.Call) -> loop.Nest | None:
    """Returns the nest if it should be collapsed, or a copy for the sizes at which it should."""
    if nest.unroll or nest.transposed is not None:
        return None
    if (run := grouped_run(nest)) is None or run.member != str(nest.vector):
        return None
    kernel, sizes = kernel_of(nest), Sizes(function_of(call))
    origin = dict.fromkeys(bound_names(kernel), 0)
    if not wastes_lanes(nest, run.width) and not _lies_apart(nest, run, origin):
        return None
    own = substitute(product(nest.extents[name] for name in run.repeating), origin)
    repeats = substitute(own, size_arguments(kernel, call))
    fewest = _fewest_repeats(nest, run, call, estimate(substitute(repeats, sizes.hints)))
    if sizes.hinted(repeats) is None and len(names(repeats)) == 1:  # A batch is often of one.
        return copy_where(nest, [own - fewest])
    return nest if sizes.at_least(repeats, fewest) else None


def _collapse(nest: loop.Nest) -> None:
    run = grouped_run(nest)  # A version has ops of its own.
    assert run is not None
    pair = run.group, run.member
    hoist(nest, [name for name in nest.extents if name not in (*pair, *run.repeating)])
    collapser = _Collapser(nest, *pair)
    for op in run.by_group:
        if isinstance(op, loop.Load):
            collapser.expand(op)
        elif isinstance(op, loop.Reduce):
            collapser.accumulate_by_member(op)
    collapser.finish(any(isinstance(op, loop.Reduce) for op in run.by_group))


@dataclass(frozen=True)
class CpuCollapse(ModulePass):
    """Makes one loop of two that walk a run of memory together, in the nests of tiled kernels."""

    name = "cpu-collapse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        for kernel, calls in calls_by_kernel(op).items():
            for nest in kernel.nests() if kernel.is_tiled else ():
                collapse_padded_run(nest)
                if (version := _version_to_collapse(nest, calls[0])) is not None:
                    _collapse(version)
