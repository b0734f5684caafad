"""Lets loops update an argument where it lies, with no copy in or out.

    %y = scf.for ... iter_args(%a = %x)             %own = graph.fence %x {lends = true}
    graph.assign %x, %y                      -->    %y = scf.for ... iter_args(%a = %own)

An error must leave the caller's arrays as they were, so nothing that can fail may follow the first
store. That, and whether the tensor stays in one place, shows only once the function has been
bufferized. So an argument is lent first, and the loan is then kept or taken back.
"""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import LOOPS, in_place_of, inner_blocks, is_boundary, terminator_of
from fusec.dialects.function import add_lent_argument, argument_strides
from fusec.dialects.graph.control import CallHost, Fence, Require
from fusec.dialects.graph.movement import Reshape, Transpose, UpdateSlice
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.transforms import remarks
from fusec.transforms.control.fences import may_fail
from fusec.transforms.patterns import users


def _earlier_versions(value: SSAValue) -> Iterator[SSAValue]:
    """Yields the tensor and those of which it is an update, by ops, loops and branches."""
    while True:
        yield value
        if not isinstance(value, OpResult):
            return
        if isinstance(op := value.op, UpdateSlice | Scatter | Reshape | Transpose):
            value = op.operands[0]
        elif isinstance(op, LOOPS) and value.index < len(op.operands):
            value = op.operands[3 * isinstance(op, scf.ForOp) + value.index]
        elif isinstance(op, scf.IfOp):
            value = terminator_of(inner_blocks(op)[0]).operands[value.index]
        else:
            return


def lend_arguments(function: FuncOp) -> dict[Fence, Assign]:
    """Lends each row-major argument that loops update. Returns the loans and their assignments."""
    loans: dict[Fence, Assign] = {}
    strides = argument_strides(function)
    for store in [op for op in function.body.ops if type(op) is Assign]:
        argument, versions = store.operands[0], [*_earlier_versions(store.operands[1])]
        if versions[-1] is not argument or not any(isinstance(x.owner, LOOPS) for x in versions):
            continue
        if strides.get(argument) == dense_strides(spec_of(argument).shape):
            loan = Fence.make([argument], [argument.type], store.location, lends=True)
            argument.replace_all_uses_with(loan.result)
            loan.operands, store.operands[0] = [argument], argument
            Rewriter.insert_op(loan, InsertPoint.at_start(function.body.block))
            loans[loan] = store
    return loans


def _may_fail_after_stores(loan: Fence, function: FuncOp) -> bool:
    """Returns whether an op may fail in or after the first that takes over the lent memory."""
    is_taken = False
    for op in function.body.ops:
        is_taken = is_taken or (
            op is not loan and any(is_boundary(x) and loan.result in x.operands for x in walk(op))
        )
        if is_taken and (may_fail(op) or any(isinstance(x, Require | CallHost) for x in walk(op))):
            return True
    return False


def _is_final(value: SSAValue) -> bool:
    return all(not is_boundary(op) or isinstance(op, ReturnOp) for op in users(value))


def settle_loans(function: FuncOp, loans: dict[Fence, Assign]) -> None:
    """Drops each assignment that the stores have made already, and takes back the other loans."""
    for loan, store in loans.items():
        argument, final = store.operands
        stays = in_place_of(final) is loan.result and _is_final(final)
        if stays and not _may_fail_after_stores(loan, function):
            Rewriter.erase_op(store)
            add_lent_argument(function, function.args.index(argument))
            remarks.record_fired("UpdateArgumentInLoop")
            continue
        if stays:
            reason = "an op that follows the first store may fail, so the loop works on a copy"
            remarks.record_refusal("UpdateArgumentInLoop", store, reason)
        if not _is_final(loan.result):
            order = tuple(range(spec_of(argument).rank))
            copy = Copy.build([argument], location=loan.location, order=order)
            Rewriter.insert_op(copy, InsertPoint.before(loan))
            Rewriter.replace_op(loan, Fence.make([copy.result], [argument.type], loan.location))
        else:
            Rewriter.replace_op(loan, [], [argument])
