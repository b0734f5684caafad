"""Chooses the roots: the values that are computed once and kept.

Every other value is computed where it is read, at the reader's index.
"""

from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from fusec.dialects.function import estimate
from fusec.dialects.graph.accumulations import Accumulation, ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import After, Broadcast, Concat, Gather, Movement, Reshape, View
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.sources import Fill, Iota
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.graph.windows import Windows
from fusec.dialects.tensors import spec_of
from fusec.fusion.policy import Demand, Policy

INLINABLE = (Elementwise, Movement, Gather, Fill, Iota)
FUSABLE = (*INLINABLE, Reduction, Contract, Scan, Accumulation, Copy, Assign)
MAX_INLINED_OPS = 100
MAX_NESTED_RESHAPES = 4
"""Each one can double the length of an index expression."""
MAX_INLINED_PIECES = 4


def reads_of(op: Operation) -> list[SSAValue]:
    """The values whose elements the op, or any op inside it, reads."""
    inside = {result for inner in op.walk() for result in inner.results} if op.regions else ()
    return [
        operand
        for inner in op.walk()
        for operand in (inner.operands[1:] if isinstance(inner, Assign) else inner.operands)
        if operand not in inside
    ]


def beneath_views(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, View):
        value = value.owner.operands[0]
    return value


def _readings(op: Operation) -> list[SSAValue]:
    """A repeated operand is read once, unless at different indices, as by a concat."""
    return reads_of(op) if isinstance(op, Movement) else list(dict.fromkeys(reads_of(op)))


def _stretches(op: Operation, operand: SSAValue) -> bool:
    if isinstance(op, Gather) and operand is op.operands[0]:
        return estimate(op.spec.size) > estimate(spec_of(operand).size)
    if isinstance(op, ScatterAdd):
        return spec_of(operand).size != op.operand_specs[0].size
    return (
        isinstance(op, Elementwise | Broadcast | Gather | Windows)
        and op.spec.size != spec_of(operand).size
    )


def _demands(ops: Sequence[Operation], required: Collection[SSAValue]) -> dict[SSAValue, Demand]:
    demands = dict.fromkeys(required, Demand())
    for op in reversed(ops):
        if isinstance(op, INLINABLE) and op.result not in demands:
            continue
        through = Demand(1)
        if isinstance(op, Movement) and op.result not in required:
            passed = demands[op.result]
            through = Demand(passed.readers, True, passed.stretched)
        for operand in _readings(op):
            known = demands.get(operand, Demand())
            demands[operand] = Demand(
                known.readers + through.readers,
                known.shifted or through.shifted,
                known.stretched or through.stretched or _stretches(op, operand),
            )
    return demands


def choose_inlined(
    ops: Sequence[Operation], outputs: Collection[SSAValue], policy: Policy
) -> set[Operation]:
    """The ops that are not roots."""
    required = set(outputs)
    for op in ops:
        if isinstance(op, Assign) or not isinstance(op, FUSABLE):
            required.update(reads_of(op))
        if isinstance(op, Contract):
            # Its operands are read many times over, and one of them an element at a time.
            required.update(map(beneath_views, op.operands))
        if isinstance(op, After):
            required.update(op.operands[1:])
        if isinstance(op, Concat) and len(op.operands) > MAX_INLINED_PIECES:
            required.add(op.result)
    demands = _demands(ops, required)
    inlined: set[Operation] = set()
    costs: dict[SSAValue, int] = {}
    op_counts: dict[SSAValue, int] = {}
    reshapes: dict[SSAValue, int] = {}
    streams: dict[SSAValue, set[SSAValue]] = {}
    for op in ops:
        if not isinstance(op, INLINABLE) or op.result in required:
            continue
        operands = _readings(op)
        cost = _own_cost(op) + sum(
            _read_cost(op, x, costs.get(x, policy.load_cost)) for x in operands
        )
        op_count = 1 + sum(op_counts.get(x, 0) for x in operands)
        depth = max((reshapes.get(x, 0) for x in operands), default=0) + _divides_indices(op)
        demand = demands.get(op.result)
        is_free = isinstance(op, View | Fill | Iota)
        fits = op_count <= MAX_INLINED_OPS and depth <= MAX_NESTED_RESHAPES
        read = {y for x in operands if not _stretches(op, x) for y in streams.get(x, [x])}
        fits &= is_free or len(read) < policy.most_streams - 1
        if demand is None or (fits and (is_free or policy.recomputes(cost, op.spec.size, demand))):
            inlined.add(op)
            streams[op.result] = read
            costs[op.result], op_counts[op.result], reshapes[op.result] = cost, op_count, depth
    return inlined


def _divides_indices(op: GraphOp) -> bool:
    if not isinstance(op, Reshape):
        return False
    old, new = ([n for n in spec.shape if n != 1] for spec in (op.operand_specs[0], op.spec))
    return old != new


def _own_cost(op: GraphOp) -> int:
    if isinstance(op, Elementwise):
        return op.cost
    return 0 if isinstance(op, View | Fill) else 1


def _read_cost(op: GraphOp, operand: SSAValue, cost: int) -> int:
    return min(cost, 1) if _stretches(op, operand) and isinstance(op, Elementwise) else cost
