"""The pass that batches loops, the innermost first, and marks the other independent ones."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import and_

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import (
    INDEPENDENT,
    LOOPS,
    host_ops,
    is_zero_trip_guard,
    replace_with_block,
    terminator_of,
)
from fusec.dialects.function import Sizes, functions
from fusec.dialects.graph import flow
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.elementwise import IsFinite
from fusec.dialects.graph.moves import picked
from fusec.dialects.graph.reductions import AllTrue
from fusec.dialects.index import variable
from fusec.dialects.target import target_of
from fusec.transforms import remarks
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.facts import Facts, counter_of
from fusec.transforms.control.guards import is_valid
from fusec.transforms.control.hoist import cannot_fail
from fusec.transforms.control.updates import builder_before
from fusec.transforms.control.zero_trips import Loop, add_guard
from fusec.transforms.loops import profit
from fusec.transforms.loops.carried import drop_unused
from fusec.transforms.loops.cleanup import has_control_flow, note_counts, simplify_steps
from fusec.transforms.loops.columns import CopyColumns
from fusec.transforms.loops.dependences import Dependences, dependences_of
from fusec.transforms.loops.distribution import costly_part
from fusec.transforms.loops.splitting import split_at, strip_mine
from fusec.transforms.loops.stacking import UNEVEN, Stacker, ragged_axis
from fusec.transforms.loops.windows import ReadBack
from fusec.transforms.patterns import Pattern, Refusal, apply_patterns


class _Batching:
    """One attempt to batch a loop, whole or in part."""

    def __init__(self, loop: scf.ForOp, sizes: Sizes) -> None:
        counter = counter_of(loop)
        assert counter is not None
        self.loop, self.counter, self.facts = loop, counter, Facts.at(loop, sizes)

    def dependences(self) -> Dependences:
        return dependences_of(self.loop, self.counter, self.facts)

    def _results(self, stacker: Stacker, found: Dependences) -> list[SSAValue]:
        body, builder = self.loop.body.block, stacker.builder
        initial = [Tensor(builder, x) for x in stacker.block.args]
        for position in found.states:
            stacker.share(body.args[position + 1], initial[position])
        for position, fold in found.folds.items():
            x = initial[position]
            stacker.share(
                body.args[position + 1], builder.fill(fold.identity(x.dtype), x.dtype, x.shape)
            )
        *ops, end = body.ops
        searching = {op for search in found.searches for op in search.ops}
        stacker.add(op for op in ops if op not in searching)
        results = {n: stacker[end.operands[n]].tensor for n in (*found.states, *found.lasts)}
        for n in (n for n in found.lasts if stacker[end.operands[n]].is_stacked):
            results[n] = picked(results[n], 0, self.counter.count - 1)
        for n, fold in found.folds.items():
            results[n] = fold.finish(initial[n], stacker.stacked(end.operands[n]))
        for search in found.searches:
            results |= search.finish(
                initial, {n: stacker.stacked(x) for n, x in search.kept.items()}
            )
        return [results[n].value for n in range(len(initial))]

    def _needs_guard(self, stacker: Stacker, found: Dependences | None) -> bool:
        """Returns whether the batched ops could do harm where the loop would take no step."""
        facts, count = self.facts, self.counter.count
        if facts.assures(count - 1):
            return False
        if not is_in_loop(self.loop) or not facts.proves(count) or not found or found.lasts:
            return True
        ops = [op for op in stacker.block.ops if op.next_op is not None]
        return not all(
            isinstance(x, GraphOp) and cannot_fail(x) and is_valid(x, facts) for x in ops
        )

    def _in_strips(self, steps: int, are_independent: bool = False) -> "_Batching":
        strips = strip_mine(self.loop, self.counter, steps)
        if are_independent:
            strips.attributes[INDEPENDENT] = UnitAttr()
        return _Batching(self.loop, self.facts.sizes)

    def _replace_if_finite(self, stacker: Stacker) -> None:
        """Keeps the loop for the case in which a masked term would be 0 times NaN or infinity."""
        loop, block = self.loop, stacker.block
        end = block.detach_op(terminator_of(block))
        tests = (x.apply(IsFinite).apply(AllTrue) for x in stacker.unmasked)
        truth = flow.scalar_truth(stacker.builder, reduce(and_, tests))
        needed, batched = {truth}, [end]
        for op in reversed(list(block.ops)):
            if needed.isdisjoint(op.results):
                batched.insert(0, block.detach_op(op))
            else:
                needed.update(op.operands)
        branch = scf.IfOp(truth, loop.result_types, [Block(batched)], [other := Block()])
        branch.location = loop.location
        block.add_op(branch)
        Rewriter.inline_block(block, InsertPoint.before(loop), loop.iter_args)
        for old, new in zip(loop.results, branch.results, strict=True):
            old.replace_all_uses_with(new)
        loop.detach()
        other.add_ops([loop, scf.YieldOp(*loop.results)])

    def whole(self, found: Dependences, may_strip: bool = True) -> str:
        """Batches the loop and returns how, or else raises a Refusal and changes nothing."""
        loop, counter, sizes = self.loop, self.counter, self.facts.sizes
        if found.recurrence:
            raise Refusal(found.recurrence)
        lanes = profit.lanes_for_inner_loops(loop, counter, sizes) if may_strip else None
        ragged = ragged_axis(loop.body.block, counter)
        stacker = Stacker(loop, counter, self.facts, found.versions, ragged)
        try:
            stacker.block.add_op(scf.YieldOp(*self._results(stacker, found)))
            if ragged is not None and not profit.is_worth_masking(stacker):
                raise Refusal(UNEVEN)
            steps = lanes or (profit.steps_at_a_time(stacker, []) if may_strip else None)
        except Refusal:
            stacker.discard()
            raise
        if steps is not None:
            stacker.discard()
            strip = self._in_strips(steps, bool(lanes) and not found.order)
            try:
                return f"{strip.whole(found, may_strip=False)}, {steps} steps at a time"
            except Refusal as refusal:
                return f"takes its steps in order: {refusal}"
        if self._needs_guard(stacker, found):
            add_guard(loop)
        if stacker.unmasked:
            self._replace_if_finite(stacker)
            return "is batched under a mask, unless a factor is not finite"
        replace_with_block(loop, stacker.block, loop.iter_args)
        return "is batched" + (" under a mask" if ragged else "")

    def in_part(self, may_strip: bool = True) -> bool:
        loop, counter = self.loop, self.counter
        ops, needed = costly_part(loop, counter)
        if not ops:
            return False
        stacker = Stacker(loop, counter, self.facts)
        try:
            stacker.add(ops)
            stacks = [stacker.stacked(x).value for x in needed]
            steps = profit.steps_at_a_time(stacker, stacks) if may_strip else None
        except Refusal:
            stacker.discard()
            return False
        if steps is not None:
            stacker.discard()
            return self._in_strips(steps).in_part(may_strip=False)
        if self._needs_guard(stacker, None):
            add_guard(loop)
        Rewriter.inline_block(stacker.block, InsertPoint.before(loop), loop.iter_args)
        for value, stack in zip(needed, stacks, strict=True):
            assert isinstance(value.owner, Operation)
            row = picked(Tensor(builder_before(value.owner), stack), 0, variable(counter.name))
            value.replace_all_uses_with(row.value)
        return True


class BatchLoop(Pattern[Loop]):
    """for i: y[i] = f(x[i]) = y[:n] = f(x[:n]), where no step needs an earlier one's result."""

    root = LOOPS

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def rewrite(self, op: Loop, rewriter: PatternRewriter) -> None:
        if not isinstance(op, scf.ForOp) or counter_of(op) is None:
            remarks.record_loop(op, "takes its steps in order: it does not count up to a size")
        else:
            rewriter.has_done_action = self._without_branches(op) or self._as_written(op)

    def _without_branches(self, loop: scf.ForOp) -> bool:
        """Makes selects of costly branches, if that lets the loop be batched."""
        if not any(isinstance(op, scf.IfOp) for op in host_ops(loop.body.block)):
            return False
        written = loop.body.clone()
        if simplify_steps(loop, self.sizes, target_of(loop).lanes()):
            with suppress(Refusal):
                attempt = _Batching(loop, self.sizes)
                remarks.record_loop(loop, attempt.whole(attempt.dependences()))
                written.erase()
                return True
        loop.detach_region(loop.body).erase()
        loop.add_region(written)
        return False

    def _as_written(self, loop: scf.ForOp, may_split: bool = True) -> bool:
        attempt = _Batching(loop, self.sizes)
        found, body = attempt.dependences(), loop.body.block
        try:
            remarks.record_loop(loop, attempt.whole(found))
            return True
        except Refusal as refusal:
            reason = found.recurrence or ", and ".join(filter(None, (found.order, str(refusal))))
        if not found.order:
            loop.attributes[INDEPENDENT] = UnitAttr()
            remarks.record_loop(loop, f"has independent steps, but is not batched: {reason}")
            return False
        is_scalar = not profit.inner_loops(body) and profit.has_short_steps(body)
        if may_split and is_scalar and found.crossing is not None:
            remarks.record_loop(loop, "is split at the step that writes what all the steps read")
            for part in split_at(loop, attempt.counter, found.crossing):
                if not self._without_branches(part):
                    self._as_written(part, may_split=False)
            return True
        is_distributed = attempt.in_part()
        what = "is batched but for its recurrence" if is_distributed else "takes its steps in order"
        remarks.record_loop(loop, f"{what}: {reason}")
        return is_distributed


def _depth(op: Operation) -> int:
    parent = op.parent_op()
    return 0 if parent is None else _depth(parent) + isinstance(parent, LOOPS)


def _loops_at(function: FuncOp, depth: int) -> list[Loop]:
    loops = (op for op in host_ops(function.body.block) if isinstance(op, LOOPS))
    return [op for op in loops if _depth(op) == depth and not is_zero_trip_guard(op)]


def batch_loops(function: FuncOp) -> None:
    pattern = BatchLoop(sizes := Sizes(function))
    deepest = max((_depth(op) for op in host_ops(function.body.block) if op.regions), default=-1)
    for depth in range(deepest, -1, -1):
        has_changed = False
        for loop in _loops_at(function, depth):
            pattern.match_and_rewrite(loop, rewriter := PatternRewriter(loop))
            has_changed |= rewriter.has_done_action
        if has_changed:
            simplify_steps(function, sizes)
            drop_unused(function)
    note_counts(function, sizes)
    apply_patterns(function, [CopyColumns(sizes), ReadBack()], repeat=False)


@dataclass(frozen=True)
class BatchLoops(ModulePass):
    """Turns a loop's independent steps into tensor ops with one more axis."""

    name = "batch-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in filter(has_control_flow, functions(op)):
            batch_loops(function)
