"""Rematerialises a multi-tensor reduction's operands, so that later ops need no temporaries.

In LAMB, the norm of an update is needed before the update can be applied:

    m, v, g --> new m, new v --> update --> partial sums --> ratio --> new weight
                                    \\__________________________________^

Storing the update would take as much memory as the model. Instead the reduction gets its own copy
of the ops that make its operands, and they are computed again once its results are known. So does
the plain sum of a tensor that is part of no multi-tensor reduction.
"""

from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects.control import Segment
from fusec.dialects.function import Sizes
from fusec.dialects.graph.accumulations import MultiTensorReduction
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.reductions import Sum
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import users

MOST_REPEATED = 48
"""The most operations for each element that are done twice to save a temporary's memory."""


def _backward_slice(value: SSAValue) -> dict[Elementwise, None]:
    """Returns the elementwise ops of its shape that make a value, in order, or none if costly."""
    found: dict[Elementwise, None] = {}
    shape, cost = spec_of(value).shape, 0

    def visit(each: SSAValue) -> None:
        nonlocal cost
        op = each.owner
        if isinstance(op, Elementwise) and op not in found and op.spec.shape == shape:
            cost += op.cost
            if cost <= MOST_REPEATED:
                for operand in op.operands:
                    visit(operand)
                found[op] = None

    visit(value)
    return found if cost <= MOST_REPEATED else {}


def _sums_an_update(op: Operation, assigned: Collection[SSAValue], sizes: Sizes) -> bool:
    """Returns whether the op sums all of a large value that is made from an assigned argument."""
    if not isinstance(op, Sum) or op.spec.rank:
        return False
    is_update = any(
        x in assigned for each in _backward_slice(op.operands[0]) for x in each.operands
    )
    return is_update and not sizes.at_most(op.count, costs_of(op).serial_elements)


def _downstream(reductions: Sequence[Operation]) -> set[Operation]:
    found: set[Operation] = set()
    pending: list[Operation] = list(reductions)
    while pending:
        for user in (user for result in pending.pop().results for user in users(result)):
            if user not in found:
                found.add(user)
                pending.append(user)
    return found


def separate_early_reads(segment: Segment, sizes: Sizes) -> None:
    early: set[Operation] = set()
    assigned = {op.argument for op in segment.ops if isinstance(op, Assign)}
    reductions = [
        op
        for op in segment.ops
        if isinstance(op, MultiTensorReduction)
        or (assigned and _sums_an_update(op, assigned, sizes))
    ]
    waiting = _downstream(reductions)
    for reduction in reductions:
        operands = []
        for operand in reduction.operands:
            backward_slice, renamed = list(_backward_slice(operand)), dict[SSAValue, SSAValue]()
            if any(user in waiting for op in backward_slice for user in users(op.result)):
                backward_slice = [op.clone(renamed) for op in backward_slice]
                Rewriter.insert_op(backward_slice, InsertPoint.before(reduction))
            early.update(backward_slice)
            operands.append(renamed.get(operand, operand))
        reduction.operands = operands
    if early:
        _snapshot_scalars(segment.ops, early)


def _snapshot_scalars(ops: Sequence[Operation], early: set[Operation]) -> None:
    """Copies what comes from an assigned scalar, such as a loss scale, for its later readers.

    The assignment would otherwise need one more launch, after the last of them.
    """
    assigned = (op.argument for op in ops if isinstance(op, Assign))
    changing = {argument for argument in assigned if spec_of(argument).size == 1}
    copies: dict[SSAValue, SSAValue] = {}
    for op in ops:
        if not isinstance(op, Elementwise | View) or changing.isdisjoint(op.operands):
            continue
        if op.spec.size == 1:
            changing.add(op.result)
        elif op not in early:
            for scalar in (x for x in op.operands if x in changing and x not in copies):
                copy = Copy.build([scalar], location=op.location)
                Rewriter.insert_op(copy, InsertPoint.before(op))
                copies[scalar] = copy.result
            op.operands = [copies.get(operand, operand) for operand in op.operands]
