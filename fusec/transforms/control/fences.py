"""Orders a segment into which fences were put, so that they cut it as seldom as they can.

Each op gets a level, and one fence ends each level. A store takes the first level that it can, and
any other op the last, where it can fuse with its readers.
"""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import is_argument
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.control import Fence
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.graph.storage import Assign
from fusec.transforms.control.liveness import readers_of


def may_fail(op: Operation) -> bool:
    return any(isinstance(x, Check) or (isinstance(x, Indexing) and x.is_checked) for x in walk(op))


def _predecessors(ops: Sequence[Operation]) -> dict[Operation, list[Operation]]:
    """Returns the ops that each op must follow. They all precede it already."""
    stores = {op.argument: op for op in ops if isinstance(op, Assign)}
    before: dict[Operation, list[Operation]] = {}
    checks: list[Operation] = []
    for op in ops:
        needed: list[object] = [x.owner for inner in walk(op) for x in inner.operands]
        if isinstance(op, Fence):
            needed += (stores.get(op.operands[0]), *readers_of(op.operands[0]))
        elif isinstance(op, Assign) and is_argument(op.argument):
            needed += checks
        before[op] = [x for x in needed if isinstance(x, Operation) and x in before]
        checks += [op] * may_fail(op)
    return before


def _levels(ops: Sequence[Operation]) -> dict[Operation, int]:
    before, earliest = _predecessors(ops), dict[Operation, int]()
    for op in ops:
        earliest[op] = max((earliest[x] + isinstance(x, Fence) for x in before[op]), default=0)
    last = max(level for op, level in earliest.items())
    levels = dict.fromkeys(ops, last)
    for op in reversed(ops):
        if isinstance(op, Fence):
            levels[op] = earliest[op]
        for each in before[op]:
            levels[each] = min(levels[each], levels[op])
    return levels


def order_by_fences(ops: Sequence[Operation], end: Operation) -> None:
    groups: dict[int, list[Operation]] = defaultdict(list)
    for op, level in _levels(ops).items():
        groups[level].append(op)
    for _, group in sorted(groups.items()):
        fences = [op for op in group if isinstance(op, Fence)]
        for op in group:
            if not isinstance(op, Fence):
                op.detach()
                Rewriter.insert_op(op, InsertPoint.before(end))
        if fences:
            operands = [op.operands[0] for op in fences]
            merged = Fence.make(operands, [x.type for x in operands], fences[0].location)
            Rewriter.insert_op(merged, InsertPoint.before(end))
            for op, result in zip(fences, merged.results, strict=True):
                Rewriter.replace_op(op, [], [result])
