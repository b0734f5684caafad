"""Collapses a nest's last two loops where the last is too short or uneven to fill vectors.

A channels-last group norm walks each pixel's channels as one run, but as two loops, since its
statistics are those of a group:

    for pixel, for g, for c:    y[pixel, g, c] = x[pixel, g, c] - mean[g]

Such an operand is first expanded into a local, with a copy for each channel, and serves every
pixel. A reduction likewise keeps an accumulator for each channel, and combines a group's at last.
"""

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import loop
from fusec.dialects.dtypes import DType
from fusec.dialects.index import variable
from fusec.dialects.scalar import ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import substitute_all
from fusec.targets.cpu.schedule.grouped_runs import grouped_run
from fusec.targets.cpu.schedule.loop_order import LoopOrder
from fusec.targets.cpu.schedule.partials import starting_nest
from fusec.targets.cpu.schedule.subnests import add_local, hoist, mask_last_vectors, strip_mine


class _Collapser:
    def __init__(self, nest: loop.Nest, group: str, member: str) -> None:
        self.nest, self.group, self.member = nest, group, member
        self.costs = costs_of(nest)
        self.width = width = nest.extents[member]
        assert isinstance(width, int)
        self.most = strip_mine(nest, group, max(self.costs.full_run // width, 1)) * width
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

    def finish(self, reduces: bool) -> None:
        nest = self.nest
        for op in nest.body.ops:
            substitute_all(op, {self.group: 0})
        others = {name: n for name, n in nest.extents.items() if name not in self.pair}
        nest.loops = loop.pairs(others | self.run)
        if reduces:
            # With no bound on its rows, the order is that for accumulators in memory.
            bounds = {name: variable(name) for name in nest.extents}
            LoopOrder(bounds, frozenset(others), (), may_unroll=False).apply(nest, self.costs)
        mask_last_vectors(nest)


def collapse(nest: loop.Nest, lengths: Mapping[str, int]) -> bool:
    """Collapses the nest if it suits, and says whether. `lengths` are its typical extents."""
    if nest.vector is None or nest.unroll or nest.transposed is not None:
        return False
    if (run := grouped_run(nest)) is None or run.member != nest.vector.text:
        return False
    if math.prod(lengths[name] for name in run.repeating) < NEGLIGIBLE:
        return False
    pair = run.group, run.member
    hoist(nest, [name for name in nest.extents if name not in (*pair, *run.repeating)])
    collapser = _Collapser(nest, *pair)
    for op in run.by_group:
        if isinstance(op, loop.Load):
            collapser.expand(op)
        elif isinstance(op, loop.Reduce):
            collapser.accumulate_by_member(op)
    collapser.finish(any(isinstance(op, loop.Reduce) for op in run.by_group))
    return True
