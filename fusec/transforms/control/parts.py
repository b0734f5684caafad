"""Saves the small parts of a tensor that are needed after it has been updated.

    %old = graph.slice %x ...               %old = graph.copy (graph.slice %x ...)
    %y = graph.update_slice %x, ...   -->   %y = graph.update_slice %x, ...
    ... %old ...                            ... %old ...

A view reads its tensor's memory wherever it is used. So without the copy, a step that swaps two
elements or rows would have to keep the whole of the old tensor.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import (
    LOOPS,
    bound_in,
    find_ancestor_in,
    has_boundaries,
    host_ops,
    own_sizes,
    sizes_in,
)
from fusec.dialects.function import functions
from fusec.dialects.graph.control import Require, is_sized
from fusec.dialects.graph.movement import UpdateSlice, View
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Copy
from fusec.transforms import remarks
from fusec.transforms.control.hazards import is_small_part, stencil_updates
from fusec.transforms.control.liveness import Order, late_readers
from fusec.transforms.control.segments import is_rematerialized
from fusec.transforms.control.updates import Update
from fusec.transforms.patterns import users


def save(value: SSAValue) -> None:
    """Copies an op's result just after it, and has all its readers read the copy."""
    op = value.owner
    assert isinstance(op, Operation)
    copy = Copy.build([value], location=op.location)
    value.replace_all_uses_with(copy.result)
    copy.operands = [value]
    Rewriter.insert_op(copy, InsertPoint.after(op))
    remarks.record_fired("SavePart")


def _bring_before(view: View, point: Operation, order: Order) -> bool:
    """Has the view come before the point, unless its sizes are only bound or checked after that."""
    if not order.is_after(view, point):
        return True
    op, needed = view.prev_op, own_sizes(view)
    while op is not None and op is not point:
        if not needed.isdisjoint(sizes_in(op) if isinstance(op, Require) else bound_in(op)):
            return False
        op = op.prev_op
    return order.move_up([view], point)


def save_parts(update: Update | None, base: SSAValue, taker: Operation, order: Order) -> None:
    """Copies the small views of the base that are read after the op that takes over its memory."""
    pending = [base]
    while pending:
        for view in users(pending.pop()):
            if not isinstance(view, View) or not is_rematerialized(view):
                continue
            point = find_ancestor_in(view.parent, taker)
            if point is None or (update is not None and view in update.views):
                continue
            if late_readers(view.result, taker, order) == []:
                continue
            if not is_small_part(view.result, base):
                pending.append(view.result)
            elif _bring_before(view, point, order):
                save(view.result)


@dataclass(frozen=True)
class SaveParts(ModulePass):
    """Copies the small views that outlive an update or a loop, so that it can work in place."""

    name = "save-parts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in filter(has_boundaries, functions(op)):
            order, ops = Order(), list(host_ops(function.body.block))
            fused = stencil_updates(ops)
            for each in (x for x in ops if x not in fused):
                if isinstance(each, UpdateSlice | Scatter) and each.parent_op() is not function:
                    update = Update.of(each)
                    save_parts(update, update.base, update.outer, order)
                elif isinstance(each, LOOPS):
                    for base in (x for x in each.operands if is_sized(x.type)):
                        save_parts(None, base, each, order)
