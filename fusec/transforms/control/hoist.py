"""Loop-invariant code motion on tensors.

Only negligible work is speculated: run although the loop may take no step. Any other leaves such
a loop only as far as its zero-trip guard.
"""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from fusec.costs import costs_of
from fusec.dialects.control import (
    LOOPS,
    block_of,
    bound_in,
    host_ops,
    inner_blocks,
    reads_of,
    sizes_in,
)
from fusec.dialects.function import functions
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Require
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.graph.scalar_calls import CallScalar
from fusec.dialects.graph.sources import Data
from fusec.dialects.placement import placement_of
from fusec.dialects.tensors import spec_of
from fusec.transforms import remarks
from fusec.transforms.control.segments import is_rematerialized
from fusec.transforms.control.zero_trips import Loop, add_guard, always_runs, can_guard


def cannot_fail(op: Operation) -> bool:
    """Returns whether the op has no check in it. A composite may hide one."""
    if isinstance(op, FusionRegion):
        return placement_of(op) == "library"
    if not isinstance(op, GraphOp) or not op.has_trait(Pure) or isinstance(op, CallScalar):
        return False
    may_check = op.is_checked if isinstance(op, Indexing) else not op.is_primitive
    return not may_check or op.has_library_routine


def _is_negligible(op: Operation) -> bool:
    """Returns whether the op costs next to nothing, in time and in memory, at any sizes."""
    if isinstance(op, Data) or is_rematerialized(op):
        return True
    sizes = (spec_of(x).size for inner in op.walk() for x in (*inner.operands, *inner.results))
    return all(isinstance(size, int) and size <= costs_of(op).tile_elements for size in sizes)


def _invariants(
    block: Block, loop: Loop, may_leave: Callable[[Operation], bool]
) -> list[Operation]:
    """Returns the ops that are the same at every step, and that may leave with their producers."""
    varying, found = bound_in(loop), dict[Operation, None]()
    for op in block.ops:
        if not isinstance(op, Require) and not cannot_fail(op):
            continue
        is_varying = any(block_of(x) is block and x.owner not in found for x in reads_of(op))
        if is_varying or not varying.isdisjoint(sizes_in(op)):
            continue
        if may_leave(op):
            found[op] = None
        elif isinstance(op, Require):
            break  # What follows may be invalid at these sizes.
    return list(found)


def _may_speculate(op: Operation) -> bool:
    return not isinstance(op, Require) and _is_negligible(op)


def _hoist(ops: list[Operation], loop: Loop) -> None:
    for op in ops:
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(loop))
        remarks.record_fired("HoistInvariant")


def _hoist_from(block: Block, loop: Loop) -> None:
    if always_runs(block, loop):
        _hoist(_invariants(block, loop, lambda op: True), loop)
        return
    _hoist(_invariants(block, loop, _may_speculate), loop)
    others = _invariants(block, loop, lambda op: True) if can_guard(loop) else []
    if not all(map(_is_negligible, others)):
        add_guard(loop)
        _hoist(others, loop)


def hoist_invariants(function: FuncOp) -> None:
    for loop in reversed([op for op in host_ops(function.body.block) if isinstance(op, LOOPS)]):
        for block in inner_blocks(loop):
            _hoist_from(block, loop)


@dataclass(frozen=True)
class HoistInvariants(ModulePass):
    """Moves out of each loop the ops that give the same result at every step, and cannot fail."""

    name = "hoist-invariants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            hoist_invariants(function)
