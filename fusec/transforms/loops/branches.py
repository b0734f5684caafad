"""If-conversion: a branch with cheap arms that cannot fail becomes selects.

if c: x[i] = v       -->       x[i] = select(c, v, x[i])
"""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.costs import costs_of, operations_of
from fusec.dialects.control import inner_blocks
from fusec.dialects.dtypes import I64
from fusec.dialects.function import Sizes
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.control import Holds, Item, is_sized
from fusec.dialects.graph.movement import Slice, UpdateSlice, View
from fusec.dialects.index import Indices
from fusec.dialects.placement import is_apart
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.facts import Facts
from fusec.transforms.control.guards import is_valid
from fusec.transforms.control.hoist import cannot_fail
from fusec.transforms.loops.carried import slots_of
from fusec.transforms.loops.windows import Box, is_short
from fusec.transforms.patterns import Pattern, producer


def _updates(value: SSAValue, arm: Block) -> tuple[SSAValue, list[UpdateSlice]]:
    """Returns the tensor beneath an arm's updates that nothing else reads, and those in order."""
    found: list[UpdateSlice] = []
    while (op := producer(value, UpdateSlice)) and op.parent is arm and value.has_one_use():
        found.insert(0, op)
        value = op.operands[0]
    return value, found


class ConvertBranch(Pattern[scf.IfOp]):
    """if c: a else: b = select(c, a, b), where both arms cost less than a mispredicted jump.

    For a loop that is to be batched, the arms may cost `lanes` times as much, and a read that
    only the condition keeps in bounds is clamped.
    """

    root = scf.IfOp

    def __init__(self, sizes: Sizes, lanes: int = 1) -> None:
        self.sizes, self.lanes = sizes, lanes

    def rewrite(self, op: scf.IfOp, rewriter: PatternRewriter) -> None:
        arms = inner_blocks(op)
        if not is_in_loop(op) or not isinstance(test := op.cond.owner, Item | Holds):
            return
        stores: list[Operation] = []
        chains = [[*map(_updates, slot.sent, arms)] for slot in slots_of(op)]
        for result, ((first, taken), (second, other)) in zip(op.results, chains, strict=True):
            if first is second and is_sized(result.type):
                stores += (*taken, *other)
            elif not is_sized(result.type) or not is_short(spec_of(result).size, op):
                return
        ops = [x for arm in arms for x in arm.ops if x.next_op is not None]
        if not self._is_cheap(ops, stores, op) or (starts := self._safe_starts(ops, op)) is None:
            return
        for read, start in starts.items():
            read.start = start
        builder = GraphBuilder(rewriter.insert, op.location)
        if isinstance(test, Item):
            condition = Tensor(builder, test.operands[0])
        else:
            condition = builder.fill(test.constraint, I64) > -1
        sent = [slot.sent for slot in slots_of(op)]
        for arm in arms:
            for inner in list(arm.ops)[:-1]:
                if isinstance(inner, Check):
                    is_reached = condition if arm is arms[0] else ~condition
                    inner.operands = [(Tensor(builder, inner.operands[0]) & is_reached).value]
                rewriter.insert(arm.detach_op(inner), InsertPoint.before(op))
        rewriter.replace(op, [], [*self._joined(condition, sent, chains)])

    def _is_cheap(self, ops: list[Operation], stores: list[Operation], branch: Operation) -> bool:
        total = 0
        for op in ops:
            if not isinstance(op, GraphOp) or is_apart(op) or not op.results:
                return False
            size = op.operand_specs[1].size if op in stores else op.spec.size
            if not isinstance(count := operations_of(op), int):
                return False
            if not isinstance(op, View) and not is_short(size, op):
                return False
            total += count
        return total <= costs_of(branch).branch_operations * self.lanes

    def _safe_starts(self, ops: list[Operation], branch: Operation) -> dict[Slice, Indices] | None:
        """Returns the start that keeps each read in bounds, or None if the ops cannot all run."""
        facts, starts = Facts.at(branch, self.sizes), dict[Slice, Indices]()
        for op in (op for op in ops if not isinstance(op, Check)):
            if not isinstance(op, GraphOp) or not cannot_fail(op):
                return None
            if is_valid(op, facts):
                continue
            if not isinstance(op, Slice) or self.lanes == 1 or set(op.steps) != {1}:
                return None
            lasts = [n - size for n, size in zip(op.operand_specs[0].shape, op.size, strict=True)]
            if not all(map(facts.assures, (*lasts, *op.size))):
                return None
            pairs = zip(op.start, lasts, strict=True)
            starts[op] = tuple(facts.applied("max", facts.applied("min", *x), 0) for x in pairs)
        return starts

    def _joined(
        self,
        condition: Tensor,
        sent: list[list[SSAValue]],
        chains: list[list[tuple[SSAValue, list[UpdateSlice]]]],
    ) -> Iterator[SSAValue]:
        builder = condition.builder
        for values, ((first, taken), (second, other)) in zip(sent, chains, strict=True):
            if first is not second:
                yield select(condition, *(Tensor(builder, x) for x in values)).value
                continue
            x = Tensor(builder, first)
            for update in (*taken, *other):
                box = Box.of(update)
                new, old = Tensor(builder, update.operands[1]), box.read(x)
                x = box.write(
                    x, select(condition, *((new, old) if update in taken else (old, new)))
                )
            yield x.value
