"""The rules of loops, branches and assignments that xDSL's verifier does not check."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    block_of,
    blocks_of,
    inner_blocks,
    is_argument,
    is_boundary,
    known_value,
    terminator_of,
)
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.control import Fence, is_integer, is_unsized, pattern_of
from fusec.dialects.graph.storage import Assign
from fusec.dialects.host import Collect


def _require_types(values: Sequence[SSAValue], types: Sequence[Attribute], what: str) -> None:
    if [x.type for x in values] != list(types):
        given = ", ".join(str(x.type) for x in values)
        raise FusecError(f"{what} must be ({', '.join(map(str, types))}), not ({given})")


def verify_structured(op: Operation) -> None:
    """Checks that a loop or branch passes on only tensors, of the same types on every path."""
    for value in (*op.results, *(op.operands if isinstance(op, scf.WhileOp) else ())):
        if not isinstance(value.type, TensorType):
            raise FusecError(f"only tensors can be passed on, not {value.type}")
        pattern_of(value.type)
    blocks = inner_blocks(op)
    ends = [*map(terminator_of, blocks)]
    if isinstance(op, scf.WhileOp):
        if [*map(type, ends)] != [scf.ConditionOp, scf.YieldOp]:
            raise FusecError("its blocks must end in scf.condition and scf.yield")
        _require_types(blocks[0].args, op.operand_types, "the first block's arguments")
        _require_types(ends[0].operands[1:], op.result_types, "what scf.condition passes on")
        _require_types(blocks[1].args, op.result_types, "the second block's arguments")
        _require_types(ends[1].operands, op.operand_types, "what it yields")
        return
    if isinstance(op, scf.ForOp):
        step = known_value(op.step)
        if not is_integer(op.step.type) or not isinstance(step, int) or step < 1:
            raise FusecError("its step must be a positive constant, of type i64 or index")
    elif len(blocks) != 2 and (op.results or len(blocks) != 1):
        raise FusecError("needs an 'else' to give results")
    for end in ends:
        _require_types(end.operands, op.result_types, "what it yields")


def fault_in(op: Operation, cause: str) -> FusecError:
    return FusecError(f"{op.name}: {cause}", op.location)


def _verify_assignments(block: Block, is_outermost: bool) -> None:
    assigned: dict[SSAValue, Operation] = {}
    ended: set[SSAValue] = set()
    for op in block.ops:
        if ended and any(x in ended for inner in walk(op) for x in inner.operands):
            raise fault_in(op, "it uses a tensor that a graph.fence has ended")
        if isinstance(op, Fence):
            ended.update(op.operands)
        for inner in () if is_boundary(op) else op.walk():
            if isinstance(inner, Assign) and assigned.setdefault(inner.argument, inner) != inner:
                raise fault_in(inner, "this argument is already assigned")
    for tensor, op in assigned.items():
        is_buffer = isinstance(tensor.owner, Block) or is_boundary(tensor.owner)
        if not (is_outermost and is_argument(tensor)) and not (is_buffer and tensor in ended):
            raise fault_in(op, "the destination must be an argument, outside any loop or branch")


def verify_ownership(function: FuncOp) -> None:
    """Checks that no tensor is assigned twice, and that each unsized one has a single owner."""
    for block in blocks_of(function):
        _verify_assignments(block, block is function.body.block)
        for op in filter(is_boundary, block.ops):
            for value in (x for x in op.operands if is_unsized(x.type)):
                owners = sum(not isinstance(x.operation, Collect) for x in value.uses)
                if owners > 1 or block_of(value) is not block:
                    raise fault_in(op, f"a {value.type} can be used only once, in its own block")
