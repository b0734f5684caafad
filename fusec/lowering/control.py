"""Finishes a host program's control flow, in which a tensor stands for its memory."""

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import host
from fusec.dialects.control import host_ops, in_place_of, terminator_of, trip_span
from fusec.dialects.function import return_op
from fusec.dialects.graph.control import Fence, Holds, is_sized
from fusec.dialects.index import names
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import launch_of


def _drop_stationary(loop: scf.ForOp) -> None:
    """Stops a loop from carrying the tensors that it yields unchanged, which stay in one place."""
    block, end = loop.body.block, terminator_of(loop.body.block)
    moving = [
        n for n, x in enumerate(block.args[1:]) if end.operands[n] is not x or not is_sized(x.type)
    ]
    if len(moving) == len(loop.results):
        return
    end.operands = [end.operands[n] for n in moving]
    for n in sorted(set(range(len(loop.results))).difference(moving), reverse=True):
        block.args[n + 1].replace_all_uses_with(loop.iter_args[n])
        block.erase_arg(block.args[n + 1])
    initial = [loop.iter_args[n] for n in moving]
    new = scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(0))
    new.location, results = loop.location, list(loop.iter_args)
    for n, result in zip(moving, new.results, strict=True):
        results[n] = result
    new.attributes.update(loop.attributes)
    Rewriter.replace_op(loop, new, results)


def _filler_of(tensor: SSAValue, loop: scf.ForOp) -> host.Call | None:
    """Returns the call that only fills a tensor which nothing but the loop goes on to use."""
    others = [use.operation for use in tensor.uses if use.operation is not loop]
    if not isinstance(tensor.owner, host.Alloc) or len(others) != 1:
        return None
    return call if isinstance(call := others[0], host.Call) and call.written == [tensor] else None


def _skip_unread_starts(loop: scf.ForOp, given: set[str]) -> None:
    """Fills a tensor that the first step replaces unread only if the loop takes no step."""
    if (span := trip_span(loop)) is None or not names(span) <= given:
        return
    for carried, start in zip(loop.body.block.args[1:], loop.iter_args, strict=True):
        if carried.first_use or not (call := _filler_of(start, loop)):
            continue
        if isinstance(size := spec_of(start).size, int) and size <= costs_of(loop).tile_elements:
            continue
        old = launch_of(call)
        (launch := host.Launch.make(location=old.location)).body.add_op(old.body.detach_op(call))
        is_empty = Holds.make((), [i1], loop.location, constraint=-span)
        branch = scf.IfOp(is_empty.result, [], [launch, scf.YieldOp()])
        Rewriter.insert_op([is_empty, branch], InsertPoint.after(old))
        if not old.calls:
            Rewriter.erase_op(old)


def erase_fences(function: FuncOp) -> None:
    for op in reversed(list(host_ops(function.body.block))):
        if isinstance(op, Fence):
            Rewriter.replace_op(op, [], op.operands)
        elif isinstance(op, scf.ForOp):
            _drop_stationary(op)
    given = {name for x in function.args for size in spec_of(x).shape for name in names(size)}
    for op in function.body.ops:
        if isinstance(op, scf.ForOp):
            _skip_unread_starts(op, given)
    end = return_op(function)
    end.operands = [*map(in_place_of, end.operands)]
