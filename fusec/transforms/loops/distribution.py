"""Loop distribution: the costly part of a recurrence that needs no earlier step is batched.

for i: s += exp(x[i])      -->      e = exp(x);  for i: s += e[i]
"""

from collections.abc import Collection
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from fusec.costs import costs_of, operations_of
from fusec.dialects.control import block_of, bound_in, own_sizes
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.control import Require
from fusec.dialects.graph.elementwise import DIVISION_COST, Elementwise
from fusec.dialects.index import names
from fusec.dialects.placement import is_apart
from fusec.transforms.control.facts import Counter
from fusec.transforms.control.hoist import cannot_fail
from fusec.transforms.loops.profit import has_short_steps
from fusec.transforms.patterns import users


def _free_ops(loop: scf.ForOp, counter: Counter) -> dict[Any, bool]:
    """Returns the body's ops that need no carried value, and whether each depends on the step."""
    body, local = loop.body.block, bound_in(loop) - {counter.name}
    found: dict[object, bool] = {}
    for op in body.ops:
        if not isinstance(op, GraphOp) or not cannot_fail(op) or is_apart(op):
            continue
        inputs = [x.owner for x in op.operands if block_of(x) is body]
        sizes = own_sizes(op)
        is_even = not any(counter.name in names(size) for size in op.spec.shape)
        if is_even and local.isdisjoint(sizes) and all(x in found for x in inputs):
            found[op] = counter.name in sizes or any(found[x] for x in inputs if x in found)
    return found


def _with_sources(op: Operation, among: Collection[Operation]) -> set[Operation]:
    found, pending = set[Operation](), [op]
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += (
                x.owner
                for x in each.operands
                if isinstance(x.owner, Operation) and x.owner in among
            )
    return found


def costly_part(loop: scf.ForOp, counter: Counter) -> tuple[list[Operation], list[SSAValue]]:
    """Returns the ops that are worth batching ahead of the loop, and the values that it needs.

    Those are slow scalar ops, since a recurrence's latency hides the quick ones, and matrix
    products with an operand that all steps share.
    """
    body = loop.body.block
    if not counter.name or any(isinstance(op, Require) for op in body.ops):
        return [], []
    free, is_scalar = _free_ops(loop, counter), has_short_steps(body)
    chosen, needed = set[Operation](), list[SSAValue]()
    for op in (op for op, varies in free.items() if varies):
        if all(user in free for user in users(op.results[0])):
            continue
        sources = _with_sources(op, free)
        varying = [x for x in sources if isinstance(x, GraphOp) and free[x]]
        work = sum(
            operations_of(x)
            for x in varying
            if not isinstance(x, Elementwise) or x.cost >= DIVISION_COST
        )
        is_costly = is_scalar and isinstance(work, int) and work > costs_of(loop).branch_operations
        products = (x for x in varying if isinstance(x, MatMul))
        if is_costly or any(not free.get(y.owner) for x in products for y in x.operands):
            chosen |= sources
            needed.append(op.results[0])
    return [op for op in free if op in chosen], needed
