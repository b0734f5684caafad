"""Moves each op that is placed apart into a region of its own, which nothing else joins.

The region carries the placement from then on, so it outlasts the op's decomposition.
"""

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import After, Reshape, View
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.placement import is_apart, placement_of, reason_apart, set_placement
from fusec.transforms.patterns import producer


def _free_sources(op: GraphOp) -> list[GraphOp]:
    """Returns the views and fills that make the op's operands, producers first.

    They are copied into its region, since outside it they would be stored.
    """
    found: dict[GraphOp, None] = {}
    for value in op.operands:
        chain: list[GraphOp] = []
        while (view := producer(value, View)) is not None and not isinstance(view, After):
            chain.append(view)
            value = view.operands[0]
        if (fill := producer(value, Fill)) is not None:
            chain.append(fill)
        found.update(dict.fromkeys(reversed(chain)))
    return list(found)


def _reshapes_after(op: GraphOp) -> list[GraphOp]:
    """Returns the chain of reshapes that alone read the op's result, which can join its region."""
    user = op.result.get_user_of_unique_use() if len(op.results) == 1 else None
    if isinstance(user, Reshape) and user.parent is op.parent and not is_apart(user):
        return [user, *_reshapes_after(user)]
    return []


def _isolate(op: GraphOp) -> None:
    sources, moved = _free_sources(op), [op, *_reshapes_after(op)]
    results = moved[-1].results
    region = FusionRegion.make(
        types=results.types, location=op.location, stored=(reason_apart(op),) * len(results)
    )
    set_placement(region, placement_of(op))
    if placement_of(op) == "unfused":
        set_placement(op, None)
    inside: dict[SSAValue, SSAValue] = {}
    region.body.add_ops(each.clone(inside) for each in (*sources, *moved))
    region.body.add_op(Yield.make([inside[x] for x in results], location=op.location))
    Rewriter.insert_op(region, InsertPoint.before(op))
    Rewriter.replace_op(moved.pop(), [], region.results)
    for each in reversed([*sources, *moved]):
        if each.result.first_use is None:
            Rewriter.erase_op(each)


def _store_first(op: Assign) -> None:
    """Puts a barrier before the assignment, which fusion must still order after every read."""
    barrier = Barrier.build([op.operands[1]], location=op.location)
    Rewriter.insert_op(barrier, InsertPoint.before(op))
    op.operands[1] = barrier.result
    set_placement(op, None)


def _surround(op: Composite) -> None:
    """Puts barriers around a composite whose loops no region can hold."""
    for position, value in enumerate(op.operands):
        Rewriter.insert_op(
            barrier := Barrier.build([value], location=op.location), InsertPoint.before(op)
        )
        op.operands[position] = barrier.result
    for result in op.results:
        uses = list(result.uses)
        Rewriter.insert_op(
            barrier := Barrier.build([result], location=op.location), InsertPoint.after(op)
        )
        for use in uses:
            use.operation.operands[use.index] = barrier.result
    set_placement(op, None)


def isolate_placed(root: Operation) -> None:
    for op in [each for each in walk(root) if is_apart(each)]:
        if isinstance(op, Assign):
            _store_first(op)
        elif isinstance(op, Data | Barrier | Scatter | FusionRegion):
            continue  # No kernel computes the first two, and fences keep a scatter apart.
        elif isinstance(op, Composite) and op.holds_control_flow:
            _surround(op)
        elif isinstance(op, GraphOp) and not isinstance(op.parent_op(), FusionRegion):
            _isolate(op)
