"""Finishes a host program's control flow, in which a tensor stands for its memory."""

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import Rewriter

from fusec.dialects.control import host_ops, in_place_of, terminator_of
from fusec.dialects.function import return_op
from fusec.dialects.graph.control import Fence, is_sized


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


def erase_fences(function: FuncOp) -> None:
    for op in reversed(list(host_ops(function.body.block))):
        if isinstance(op, Fence):
            Rewriter.replace_op(op, [], op.operands)
        elif isinstance(op, scf.ForOp):
            _drop_stationary(op)
    end = return_op(function)
    end.operands = [*map(in_place_of, end.operands)]
