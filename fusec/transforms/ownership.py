"""Gives each result, and each assigned value, memory of its own."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import blocks_of, host_ops, in_place_of, is_boundary, reads_of
from fusec.dialects.function import return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.control import Fence
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.sources import Data
from fusec.dialects.graph.storage import Assign, Barrier, Copy


def _storage(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, Barrier):
        value = value.owner.operands[0]
    return value


def _is_borrowed(value: SSAValue) -> bool:
    """Returns whether no kernel produces the value."""
    op = value.owner
    return not isinstance(op, Operation) or isinstance(op, Data) or is_boundary(op)


def _copy_operand(op: Operation, position: int) -> None:
    copy = Copy.build([op.operands[position]], location=op.location)
    Rewriter.insert_op(copy, InsertPoint.before(op))
    op.operands[position] = copy.result


def forward(old: SSAValue, new: SSAValue) -> None:
    """Replaces `old` with `new`. A region that assigns to `new` gains a hazard, so is replanned."""
    for region in {use.operation.parent_op() for use in old.uses}:
        if isinstance(region, FusionRegion) and any(
            isinstance(op, Assign) and op.argument is new for op in region.body.ops
        ):
            region.forget_plan()
    old.replace_all_uses_with(new)


def _forward_borrowed_results(region: FusionRegion) -> None:
    """Forwards each result that comes from outside, or is yielded twice, to its readers."""
    first: dict[SSAValue, SSAValue] = {}
    for result, value in zip(region.results, region.yielded, strict=True):
        is_inside = isinstance(value.owner, Operation) and value.owner.parent is region.body
        if (source := first.setdefault(value, result) if is_inside else value) is not result:
            forward(result, source)


def copy_borrowed_values(function: FuncOp) -> None:
    """Copies arguments, constants and repeats that are returned, and arguments that are assigned.

    The second lets two arguments be swapped: both are read before either is written.
    """
    for region in host_ops(function.body.block):
        if isinstance(region, FusionRegion):
            _forward_borrowed_results(region)
    stores = [op for op in walk(function) if isinstance(op, Assign)]
    assigned = {op.argument for op in stores}
    for op in stores:
        for position, value in enumerate(map(_storage, op.operands[1:]), 1):
            if value in assigned or (_is_borrowed(value) and not isinstance(op, AssignAt)):
                _copy_operand(op, position)
    returned: set[SSAValue] = set()
    terminator = return_op(function)
    for position, value in enumerate(_storage(in_place_of(x)) for x in terminator.operands):
        if _is_borrowed(value) or value in returned:
            _copy_operand(terminator, position)
        returned.add(value)


def copy_overwritten_tensors(function: FuncOp, within_segments: bool = True) -> None:
    """Gives each op that reads a tensor after it was assigned a copy made beforehand.

    Without `within_segments`, it leaves the readers that fusion will put before the assignment.
    """
    for block in blocks_of(function):
        _copy_overwritten_in(block, within_segments)


def _copy_overwritten_in(block: Block, within_segments: bool) -> None:
    starts: dict[SSAValue, Operation] = {}
    copies: dict[SSAValue, SSAValue] = {}
    start = None
    for op in list(block.ops):
        start = None if is_boundary(op) else start or op
        is_reader = starts and not isinstance(op, Fence)
        for stale in dict.fromkeys(reads_of(op)) if is_reader else ():
            if stale not in starts or (starts[stale] is start and not within_segments):
                continue
            if stale not in copies:
                copy = Copy.build([stale], location=op.location)
                Rewriter.insert_op(copy, InsertPoint.before(starts[stale]))
                copies[stale] = copy.result
            for inner in walk(op):
                inner.operands = [copies[stale] if x is stale else x for x in inner.operands]
        if start is not None:
            starts.update({x.argument: start for x in walk(op) if isinstance(x, Assign)})


def localize_destinations(function: FuncOp) -> None:
    """Gives each assignment its own copies of the views that it writes through, in its block.

    A view that lies elsewhere, or that is read too, may be computed as a tensor of its own, which
    would then take the store.
    """
    for op in list(walk(function)):
        views = op.views() if isinstance(op, Assign) else []
        if any(view.parent is not op.parent or not view.result.has_one_use() for view in views):
            renamed: dict[SSAValue, SSAValue] = {}
            copies = [view.clone(renamed) for view in reversed(views)]
            Rewriter.insert_op(copies, InsertPoint.before(op))
            op.operands[0] = renamed[op.operands[0]]
