"""Finishes a host program's control flow, in which a tensor stands for its memory."""

from xdsl.dialects.func import FuncOp
from xdsl.rewriter import Rewriter

from fusec.dialects.control import host_ops
from fusec.dialects.graph.control import Fence


def erase_fences(function: FuncOp) -> None:
    for op in host_ops(function.body.block):
        if isinstance(op, Fence):
            Rewriter.replace_op(op, [], op.operands)
