"""Lowers `graph.check` to host checks, which read their flags in the source program's order."""

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.sources import Data


def report_of(op: Check, flag: SSAValue) -> host.Check:
    params = {"message": op.message, "error": op.error, "order": op.order}
    return host.Check.make([flag], (), op.location, **params)


def _assigns(op: Operation) -> bool:
    calls = op.calls if isinstance(op, host.Launch) else ()
    return any(isinstance(tensor.owner, Block) for call in calls for tensor in call.written)


def _ends_wait(op: Operation) -> bool:
    return _assigns(op) or not (isinstance(op, Data) or op.dialect_name() == host.HOST.name)


def order_reports(block: Block) -> None:
    """Restores source order, which fusion loses, among the checks before an assignment or boundary.

    A kernel that runs after a failed check is harmless, since every gather clamps its index.
    """
    pending: list[host.Check] = []
    for op in list(block.ops):
        if isinstance(op, host.Check):
            pending.append(op)
        elif _ends_wait(op):
            if any(check.order is not None for check in pending):
                for check in sorted(pending, key=lambda x: (x.order is None, x.order or 0)):
                    check.detach()
                    Rewriter.insert_op(check, InsertPoint.before(op))
            pending.clear()
