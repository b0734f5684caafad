"""Chooses the roots: the values that are computed once and kept.

Every other value is computed where it is read, at the reader's index.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.dialects.control import reads_of
from fusec.dialects.function import estimate
from fusec.dialects.graph.accumulations import Accumulation, ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise, Saturate
from fusec.dialects.graph.movement import (
    After,
    Broadcast,
    Concat,
    Gather,
    Movement,
    Pad,
    Reshape,
    UpdateSlice,
    View,
    beneath_views,
)
from fusec.dialects.graph.parameters import Parameter
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.sources import Fill, Iota
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import product
from fusec.dialects.tensors import regroups, spec_of
from fusec.fusion.engine.policy import Demand, Policy
from fusec.fusion.engine.stencils import inline_stencils
from fusec.transforms.constants import recipe_of
from fusec.transforms.layout_analysis import is_channelwise, stored_beneath
from fusec.transforms.parameters.narrow import is_as_table

INLINABLE = (Elementwise, Movement, Gather, Fill, Iota)
FUSABLE = (*INLINABLE, Reduction, Contract, Scan, Accumulation, Copy, Assign)
MAX_INLINED_OPS = 100
MAX_NESTED_RESHAPES = 4
"""The most reshapes in an inlined value. Each can double the length of an index expression."""
MAX_INLINED_PIECES = 4
MOST_PADDED_TAPS = 64

Readings = dict[Operation, list[tuple[SSAValue, bool]]]


class _Formula(NamedTuple):
    """What it takes to get an element of a value, through all that is inlined into it."""

    cost: int
    op_count: int
    reshapes: int
    streams: set[SSAValue]


def _readings(op: Operation) -> list[tuple[SSAValue, bool]]:
    """Returns each value that the op reads, and whether it reads each element many times.

    A repeated operand is read once, unless at different indices, as by a concat or a gather.
    """
    reads = reads_of(op) if isinstance(op, Movement | Gather) else dict.fromkeys(reads_of(op))
    return [(operand, _broadcasts(op, operand)) for operand in reads]


def _read_in_place(op: Contract) -> Sequence[SSAValue]:
    """Returns the operands that must be in memory, as each element is read many times over.

    The second can be computed as it is packed, or as it is streamed.
    """
    if op.blocked == "streamed" and not op.decodes:
        return op.operands[:1]
    return op.operands[:1] if op.lanes is None else op.operands


def _streamed_from(value: SSAValue) -> Iterator[SSAValue]:
    """Yields the tensors that must be in memory for an operand to be computed as it is streamed.

    That may take elementwise ops, and may pick among the pieces of a concatenation.
    """
    pending, seen = [value], set[SSAValue]()
    while pending:
        if (value := beneath_views(pending.pop())) in seen:
            continue
        seen.add(value)
        if isinstance(op := value.owner, Elementwise):
            pending += op.operands
        elif isinstance(op, Concat):
            yield from map(beneath_views, op.operands)
        elif not isinstance(op, Fill | Iota):
            yield value


def _stored_for(op: Contract, operand: SSAValue) -> SSAValue:
    """Returns the tensor in memory behind an operand. A channelwise kernel does its own padding."""
    stored = stored_beneath(operand)
    pads = is_channelwise(op) and op.lanes is not None and operand is op.operands[0]
    return stored.owner.operands[0] if pads and isinstance(stored.owner, Pad) else stored


def _broadcasts(op: Operation, operand: SSAValue) -> bool:
    if isinstance(op, Gather) and operand is op.operands[0]:
        # Gathers that share a table, as the taps of a filter do, count together.
        gathers = (use.operation for use in operand.uses if use.index == 0)
        counts = (estimate(each.spec.size) for each in gathers if isinstance(each, Gather))
        return any(total > estimate(spec_of(operand).size) for total in accumulate(counts))
    if isinstance(op, AssignAt):
        return spec_of(operand).size != op.operand_specs[1].size
    if isinstance(op, ScatterAdd):
        return spec_of(operand).size != op.operand_specs[0].size
    if isinstance(op, Contract):
        return operand in _read_in_place(op)
    return (
        isinstance(op, (Elementwise, Broadcast, Gather, Windows))
        and op.spec.size != spec_of(operand).size
    )


def _demands(readings: Readings, required: Collection[SSAValue]) -> dict[SSAValue, Demand]:
    unread, once = Demand(), Demand(1)
    demands = dict.fromkeys(required, unread)
    for op, operands in reversed(readings.items()):
        if isinstance(op, INLINABLE) and op.result not in demands:
            continue
        through = once
        if isinstance(op, Movement) and op.result not in required:
            passed = demands[op.result]
            through = Demand(passed.readers, True, passed.is_broadcast)
        for operand, broadcasts in operands:
            known = demands.get(operand, unread)
            demands[operand] = Demand(
                known.readers + through.readers,
                known.shifted or through.shifted,
                known.is_broadcast or through.is_broadcast or broadcasts,
            )
    return demands


def _read_before_stores(ops: Sequence[Operation]) -> set[SSAValue]:
    """Returns the values that could not be computed in a store's own loop.

    Inlined there, they would read a tensor that is being assigned, or fail half-way. A store that
    checks its own positions may fail half-way as it is.
    """
    may_stop = all(op.is_checked for op in ops if isinstance(op, AssignAt))
    found = {op.argument for op in ops if isinstance(op, Assign)}
    for op in ops:
        may_fail = isinstance(op, Gather) and op.is_checked and not may_stop
        if may_fail or (isinstance(op, INLINABLE) and not found.isdisjoint(op.operands)):
            found.update(op.results)
    return found


def assigned_stack(op: Operation) -> Concat | None:
    """Returns the stack that the op assigns, if that interleaves a few tensors for it alone.

    Those are then the roots, and each goes from its register straight to the destination.
    """
    if type(op) is not Assign or not isinstance(stack := op.operands[1].owner, Concat):
        return None
    is_own = stack.result.has_one_use() and stack.parent is op.parent
    is_last = stack.axis % stack.spec.rank == stack.spec.rank - 1
    is_short = (
        1 < len(stack.operands) == stack.spec.shape[-1]
        and len(stack.operands) <= MAX_INLINED_PIECES
    )
    is_stack = all(isinstance(x.owner, Reshape) for x in stack.operands)
    return stack if is_own and is_last and is_short and is_stack else None


def required_values(ops: Sequence[Operation], outputs: Collection[SSAValue]) -> set[SSAValue]:
    """Returns the values that must be roots, whatever the policy."""
    required = set(outputs)
    early = _read_before_stores(ops) if any(isinstance(op, AssignAt) for op in ops) else set()
    for op in ops:
        if isinstance(op, AssignAt):
            required.update(early.intersection(reads_of(op)))
        elif stack := assigned_stack(op):
            required.update(stack.operands)
        elif isinstance(op, Assign) or not isinstance(op, FUSABLE):
            required.update(reads_of(op))
        if isinstance(op, Contract):
            required.update(_stored_for(op, x) for x in _read_in_place(op))
        if isinstance(op, Contract) and op.blocked == "streamed":
            required.update(_streamed_from(op.operands[1]))
        if isinstance(op, After):
            required.update(op.operands[1:])
        if isinstance(op, Concat) and len(op.operands) > MAX_INLINED_PIECES:
            required.add(op.result)
    return required


def choose_inlined(
    ops: Sequence[Operation], outputs: Collection[SSAValue], policy: Policy
) -> set[Operation]:
    """Returns the ops that are not roots."""
    required = required_values(ops, outputs)
    readings = {op: _readings(op) for op in ops}
    inlined = _inlined(readings, required, policy)
    # An update that is kept reads its part once, though its own readers were counted for that.
    kept = {op.result for op in ops if isinstance(op, UpdateSlice) and op not in inlined}
    return inlined if kept <= required else _inlined(readings, required | kept, policy)


def _decoded_tables(readings: Readings) -> set[Operation]:
    """Returns the ops on weights that only gathers need, which read few of their elements.

    Folding has left these, so they are too large to be worth storing, on every call all the more.
    """
    found = set[Operation]()
    for op in reversed(readings):
        if isinstance(op, INLINABLE) and (uses := op.result.uses):
            is_gathered = all(is_as_table(use) or use.operation in found for use in uses)
            recipe = recipe_of(op.result) if is_gathered else None
            if any(isinstance(each, Parameter) for each in recipe or ()):
                found.add(op)
    return found


def _inlined(readings: Readings, required: Collection[SSAValue], policy: Policy) -> set[Operation]:
    demands, tables = _demands(readings, required), _decoded_tables(readings)
    inlined: set[Operation] = set()
    formulas: dict[SSAValue, _Formula] = {}
    stencils: list[Elementwise] = []
    for op, operands in readings.items():
        if not isinstance(op, INLINABLE) or op.result in required:
            continue
        cost, op_count, depth, streams = _own_cost(op), 1, 0, set[SSAValue]()
        for x, broadcasts in operands:
            read = formulas.get(x) or _Formula(policy.load_cost, 0, 0, {x})
            is_repeated = broadcasts and isinstance(op, Elementwise)
            cost += min(read.cost, _varies_in_a_row(x)) if is_repeated else read.cost
            op_count, depth = op_count + read.op_count, max(depth, read.reshapes)
            if not broadcasts:
                streams |= read.streams
        depth += _divides_indices(op)
        demand = demands.get(op.result)
        is_free = isinstance(op, (View, Fill, Iota))
        fits = op_count <= MAX_INLINED_OPS and depth <= MAX_NESTED_RESHAPES
        if demand and isinstance(op, Elementwise) and (demand.readers > 1 or _ends_narrow(op)):
            # An epilogue costs next to nothing, and the readers then have one tensor to read, or a
            # narrower one.
            fits &= not any(map(_is_contracted, streams))
            # An epilogue may go on after rounding once. Mere widening is left to each reader.
            is_rounded = any(isinstance(x.owner, Saturate) for x in streams)
            fits &= not is_rounded or cost < policy.load_cost + Saturate.cost
        fits &= cost <= policy.keeping_cost or not _stacks_rows(op)
        fits &= not _pads_long_windows(op)
        fits &= is_free or len(streams) < policy.most_streams - 1
        if demand and fits and not is_free:
            fits = policy.recomputes(cost, len(streams), op.spec.size, demand)
            if not fits and demand.shifted and not demand.is_broadcast:
                stencils += [op] if isinstance(op, Elementwise) else []
        if demand is None or fits or (op in tables and op_count <= MAX_INLINED_OPS):
            inlined.add(op)
            formulas[op.result] = _Formula(cost, op_count, depth, streams)
    inline_stencils(readings, stencils, inlined, policy)
    return inlined


def _ends_narrow(op: Elementwise) -> bool:
    """Returns whether the op quantises, or gives narrow elements that another kernel will pad."""
    is_padded = any(isinstance(use.operation, Pad) for use in op.result.uses)
    return type(op) is Saturate or (is_padded and op.spec.dtype.bits < 32)


def _pads_long_windows(op: GraphOp) -> bool:
    """Returns whether the op pads for windows so long that a test for each read would dominate."""
    return isinstance(op, Pad) and any(
        isinstance(reader := use.operation, Windows)
        and estimate(product(reader.size)) > MOST_PADDED_TAPS * math.prod(reader.step)
        for use in op.result.uses
    )


def _varies_in_a_row(value: SSAValue) -> bool:
    """Returns whether a broadcast operand needs a load in the inner loop, and not a register."""
    return spec_of(value).shape[-1:] not in ((), (1,))


def _is_contracted(value: SSAValue) -> bool:
    """Returns whether the value is a contraction's result, or the plain copy that packing adds."""
    if isinstance(op := value.owner, Copy) and op.order is None:
        op = op.operands[0].owner
    return isinstance(op, Contract)


def _stacks_rows(op: GraphOp) -> bool:
    """Returns whether the op stacks rows. Inlined, it computes every piece for each element."""
    if not isinstance(op, Concat) or (axis := op.axis % op.spec.rank) == op.spec.rank - 1:
        return False
    return op.spec.shape[axis] == len(op.operands) and op.spec.shape[-1] != 1


def _divides_indices(op: GraphOp) -> bool:
    return isinstance(op, Reshape) and regroups(op.operand_specs[0].shape, op.spec.shape)


def _own_cost(op: GraphOp) -> int:
    if isinstance(op, Elementwise):
        return op.cost
    return 0 if isinstance(op, View | Fill) else 1
