"""Inlines a stencil into the one that reads it, where their neighbouring copies share loads.

A five-point stencil of a five-point stencil has 25 paths to its input, but only 13 elements there.
The first choice of roots counts paths, as it cannot know yet which readers will share a loop.
"""

from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Movement
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.index import variable
from fusec.fusion.engine.elements import ReadFinder
from fusec.fusion.engine.policy import Policy


class _Cost(ReadFinder):
    """The distinct loads and the arithmetic for one element of a root."""

    def __init__(self, root: GraphOp, inlined: Collection[Operation]) -> None:
        extents = {f"i{axis}": size for axis, size in enumerate(root.spec.shape)}
        super().__init__(inlined, extents, "g")
        self.operations = 0
        self.compute(root, tuple(map(variable, extents)))
        self.tensors = [tensor for tensor, _ in self.reads]

    def apply(self, op: Elementwise | Contract, operands: Sequence[None]) -> None:
        self.operations += op.cost if isinstance(op, Elementwise) else 1

    def total(self, policy: Policy) -> int:
        return self.operations + len(self.reads) * policy.load_cost


def _reading_roots(value: SSAValue, inlined: Collection[Operation]) -> set[Operation]:
    seen, pending = set[Operation](), [value]
    while pending:
        users = {use.operation for use in pending.pop().uses} - seen
        seen |= users
        pending += (user.results[0] for user in users if user in inlined)
    return {op for op in seen if op not in inlined}


def inline_stencils(
    ops: Collection[Operation], kept: Sequence[Elementwise], inlined: set[Operation], policy: Policy
) -> None:
    """Adds to `inlined` those of the `kept` ops that their only reader recomputes sooner."""
    assigned = {op.argument for op in ops if isinstance(op, Assign)}
    for op in kept:
        reader, *others = _reading_roots(op.result, inlined)
        if others or not isinstance(reader, Elementwise | Movement | Copy) or reader not in ops:
            continue
        own, apart = _Cost(op, inlined), _Cost(reader, inlined)
        # Shifted reads of an assigned tensor would keep the reader from storing in place.
        if apart.tensors.count(op.result) < 2 or not assigned.isdisjoint(own.tensors):
            continue
        together = _Cost(reader, {*inlined, op})
        extra = together.total(policy) - apart.total(policy) - own.total(policy)
        fits = len({*together.tensors}) < policy.most_streams - 1
        if fits and policy.is_quicker_than_keeping(extra, op.spec.size):
            inlined.add(op)
