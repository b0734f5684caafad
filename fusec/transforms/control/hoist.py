"""Loop-invariant code motion on tensors."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from fusec.dialects.control import (
    LOOPS,
    block_of,
    blocks_of,
    bound_in,
    reads_of,
    sizes_in,
    trip_span,
)
from fusec.dialects.function import functions
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Require
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.placement import placement_of
from fusec.dialects.ranges import is_nonnegative
from fusec.transforms import remarks


def _always_runs(block: Block, loop: Operation) -> bool:
    if isinstance(loop, scf.ForOp):
        return (span := trip_span(loop)) is not None and is_nonnegative(span - 1, {})
    return block.parent is loop.regions[0]


def _cannot_fail(op: Operation) -> bool:
    """Returns whether the op is safe to speculate. A composite may hide a check, so it is not."""
    if isinstance(op, FusionRegion):
        return placement_of(op) == "library"
    if not isinstance(op, GraphOp) or not op.has_trait(Pure):
        return False
    may_check = op.is_checked if isinstance(op, Indexing) else not op.is_primitive
    return not may_check or op.has_library_routine


def _hoist_from(block: Block, loop: Operation) -> None:
    varying, always_runs = bound_in(loop), _always_runs(block, loop)
    for op in list(block.ops):
        if not varying.isdisjoint(sizes_in(op)) or any(block_of(x) is block for x in reads_of(op)):
            continue
        if isinstance(op, Require) and not always_runs:
            return  # What follows may be invalid at these sizes, in a loop that takes no step.
        if isinstance(op, Require) or _cannot_fail(op):
            Rewriter.insert_op(block.detach_op(op), InsertPoint.before(loop))
            remarks.record_fired("HoistInvariant")


def hoist_invariants(function: FuncOp) -> None:
    for block in reversed(blocks_of(function)):
        if isinstance(loop := block.parent_op(), LOOPS):
            _hoist_from(block, loop)


@dataclass(frozen=True)
class HoistInvariants(ModulePass):
    """Moves out of each loop the ops that give the same result at every step, and cannot fail."""

    name = "hoist-invariants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            hoist_invariants(function)
