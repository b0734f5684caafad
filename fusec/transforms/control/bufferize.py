"""Gives loops and branches tensors that they own."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import has_boundaries, host_ops, is_boundary
from fusec.dialects.function import functions, return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.control import Fence, Item, is_sized
from fusec.dialects.graph.storage import Copy
from fusec.dialects.tensors import spec_of


def _is_fresh(value: SSAValue) -> bool:
    if isinstance(value.owner, FusionRegion):
        value = value.owner.yielded[value.owner.results.index(value)]
    return isinstance(value.owner, Copy)


def bufferize(function: FuncOp) -> None:
    if not has_boundaries(function):
        return
    op: Operation
    for op in host_ops(function.body.block):
        if (
            not is_boundary(op)
            or op is return_op(function)
            or isinstance(op, Item | Fence | CallOp)
        ):
            continue
        for position, value in enumerate(op.operands):
            if is_sized(value.type) and not (_is_fresh(value) and value.has_one_use()):
                order = tuple(range(spec_of(value).rank))
                copy = Copy.build([value], location=op.location, order=order)
                Rewriter.insert_op(copy, InsertPoint.before(op))
                op.operands[position] = copy.result


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """Gives each tensor that a loop or a branch passes on row-major memory of its own."""

    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            bufferize(function)
