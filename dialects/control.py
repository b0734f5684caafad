"""The structure that control flow gives a function: nested blocks, each cut into segments.

    %a = graph.mul ...      \\  segment: tensor ops, which may be fused and reordered
    %b = graph.sum %a       /
    %n = graph.item %b      \\
    graph.bind %n {...}      | boundaries, which the host runs in order
    scf.for ... { ... }     /
    %c = graph.add ...         another segment

A size that a boundary binds is not an SSA value, so nothing may move up across a boundary unless
`sizes_in` shows that it does not depend on it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr, i1
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import (
    BindShape,
    ControlOp,
    Fence,
    ForgetShape,
    Holds,
    Size,
    is_sized,
)
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Index, names, variable
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.op import Op
from fusec.dialects.tensors import spec_of

LOOPS = (scf.ForOp, scf.WhileOp)
STRUCTURED = (*LOOPS, scf.IfOp)
TERMINATORS = (ReturnOp, scf.YieldOp, scf.ConditionOp)
INDEPENDENT = "graph.independent"
"""The attribute of an `scf.for` in which no step touches an element that another writes."""
_PASSING = (*LOOPS, scf.YieldOp, scf.ConditionOp, ForgetShape, BindShape)


def is_boundary(op: Operation) -> bool:
    return not isinstance(op, (GraphOp, FusionRegion))


def has_boundaries(function: FuncOp) -> bool:
    """Returns whether any op of the function, other than its `func.return`, is a boundary."""
    return any(is_boundary(op) and op.next_op is not None for op in function.body.block.ops)


def inner_blocks(op: Operation) -> list[Block]:
    """Returns the blocks of a loop or a branch. Other ops have none that the host runs."""
    return [x for each in op.regions for x in each.blocks] if isinstance(op, STRUCTURED) else []


def blocks_of(function: FuncOp) -> list[Block]:
    """Returns the function's body and the blocks of its loops and branches, parents first."""
    blocks = [function.body.block]
    for block in blocks:
        blocks += (inner for op in block.ops if op.regions for inner in inner_blocks(op))
    return blocks


def host_ops(block: Block) -> Iterator[Operation]:
    """Yields the ops of the block, and of its loops and branches, in program order."""
    for op in list(block.ops):
        yield op
        for inner in inner_blocks(op) if op.regions else ():
            yield from host_ops(inner)


def terminator_of(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def find_ancestor_in(block: Block | None, op: Operation) -> Operation | None:
    """Returns the op of the block that is the given op or that contains it, if there is one."""
    around: Operation | None = op
    while around is not None and around.parent is not block:
        around = around.parent_op()
    return around


def ancestor_in(block: Block, op: Operation) -> Operation:
    """Returns what `find_ancestor_in` does, for an op that is known to lie inside the block."""
    ancestor = find_ancestor_in(block, op)
    assert ancestor is not None
    return ancestor


def block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def beneath_fences(value: SSAValue) -> SSAValue:
    """Returns the tensor that first had this value's memory, through all fences but a loan's."""
    while isinstance(value, OpResult) and isinstance(value.op, Fence) and not value.op.lends:
        value = value.op.operands[value.index]
    return value


def is_argument(value: SSAValue) -> bool:
    """Returns whether the tensor lies in the memory of one of the function's arguments."""
    owner = beneath_fences(value).owner
    return isinstance(owner, Block) and isinstance(owner.parent_op(), FuncOp)


def is_buffer(value: SSAValue) -> bool:
    """Returns whether the tensor has row-major memory that nothing else refers to."""
    owner = value.owner
    return (isinstance(owner, Block) or is_boundary(owner)) and not is_argument(value)


def in_place_of(value: SSAValue) -> SSAValue:
    """Returns the tensor that first had this value's memory, through fences and control flow."""

    @cache  # Both arms of each branch lead back to the one before.
    def first(value: SSAValue) -> SSAValue:
        value = beneath_fences(value)
        if not isinstance(value, OpResult) or not isinstance(op := value.op, STRUCTURED):
            return value
        place, blocks = value.index - len(op.results), inner_blocks(op)
        if isinstance(op, scf.WhileOp) and len(op.operands) != len(op.results):
            return value
        passed = [first(terminator_of(block).operands[place]) for block in blocks]
        if isinstance(op, scf.IfOp):
            return passed[0] if passed[0] is passed[1] else value
        stays = all(x is block.args[place] for x, block in zip(passed, blocks, strict=True))
        return first(op.operands[place]) if stays else value

    return first(value)


def _receivers(op: Operation, position: int) -> list[SSAValue]:
    """Returns the values that an operand's memory is passed on to, in a lowered function."""
    if isinstance(op, ForgetShape | BindShape):
        return list(op.results)
    parent = op.parent_op() if isinstance(op, scf.YieldOp | scf.ConditionOp) else op
    if isinstance(parent, scf.ForOp):
        position -= len(op.operands) - len(parent.results)
        carried = parent.body.block.args[1:], parent.results
        return [values[position] for values in carried if position >= 0]
    if isinstance(op, scf.ConditionOp) and isinstance(parent, scf.WhileOp):
        passed = parent.after_region.block.args, parent.results
        return [values[position - 1] for values in passed if position]
    if isinstance(parent, scf.WhileOp):
        return [parent.before_region.block.args[position]]
    return [parent.results[position]] if isinstance(parent, scf.IfOp) and parent is not op else []


def aliases_of(value: SSAValue, block: Block | None = None) -> set[SSAValue]:
    """Returns the values of a lowered function that may stand for this one's memory.

    With a `block`, the memory is not followed past that block's terminator.
    """
    found, pending, end = {value}, [value], block.last_op if block is not None else None
    while pending:
        for use in pending.pop().uses:
            if isinstance(use.operation, _PASSING) and use.operation is not end:
                pending += (new := {*_receivers(use.operation, use.index)} - found)
                found |= new
    return found


def reads_of(op: Operation) -> list[SSAValue]:
    """Returns the outside values whose elements the op, or any op inside it, reads."""
    if not op.regions:
        return list(op.operands[1:] if isinstance(op, Assign) else op.operands)
    ops = list(walk(op))
    inside: set[SSAValue] = {result for inner in ops for result in inner.results}
    inside.update(x for inner in ops for block in inner_blocks(inner) for x in block.args)
    return [
        operand
        for inner in ops
        for operand in (inner.operands[1:] if isinstance(inner, Assign) else inner.operands)
        if operand not in inside
    ]


def last_uses(block: Block, inherited: Iterable[SSAValue] = ()) -> dict[Operation, list[SSAValue]]:
    """Returns, for each op, the values of the block or of `inherited` that no later op uses."""
    last: dict[SSAValue, Operation] = dict.fromkeys((*inherited, *block.args), terminator_of(block))
    for op in block.ops:
        last.update((x, op) for inner in walk(op) for x in inner.operands if x in last)
        last.update(dict.fromkeys(op.results, op))
    found: dict[Operation, list[SSAValue]] = {op: [] for op in block.ops}
    for value, user in last.items():
        found[user].append(value)
    return found


def own_sizes(op: Operation) -> set[str]:
    """Returns the names of the sizes in the op's parameters and result types."""
    sizes: list[Index] = [*op.expressions()] if isinstance(op, Op) else []
    sizes += (n for x in op.results if is_sized(x.type) for n in spec_of(x).shape)
    return {name for size in sizes for name in names(size)}


def sizes_in(op: Operation) -> set[str]:
    return {name for inner in walk(op) for name in own_sizes(inner)}


def bound_in(op: Operation) -> set[str]:
    """Returns the names of the sizes that the op, or any op inside it, binds."""
    return {name for x in walk(op) if isinstance(x, ControlOp) for name in x.binds()}


def new_size_names(op: Operation, taken: set[str]) -> dict[str, Index]:
    """Returns, for a copy of the op, a new name for each size that it binds, and takes those."""
    renamed: dict[str, Index] = {}
    for name in sorted(bound_in(op)):
        taken.add(new := next(x for n in count() if (x := f"{name}_{n}") not in taken))
        renamed[name] = variable(new)
    return renamed


def known_value(scalar: SSAValue) -> Index | None:
    """Returns an integer as an expression of sizes, a condition as 0 or 1, or None for data."""
    op = scalar.owner
    if isinstance(op, arith.ConstantOp) and isinstance(op.value, IntegerAttr):
        return int(op.value.value.data != 0) if scalar.type == i1 else op.value.value.data
    if isinstance(op, Holds) and isinstance(op.constraint, int):
        return int(op.constraint >= 0)
    return op.value if isinstance(op, Size) else None


def trip_span(loop: scf.ForOp) -> Index | None:
    """Returns the distance from the loop's lower bound to its upper one, unless data decides it."""
    low, high = known_value(loop.lb), known_value(loop.ub)
    return None if low is None or high is None else high - low


def is_zero_trip_guard(op: Operation | None) -> bool:
    """Returns whether the op is a loop whose step is so long that it takes at most one."""
    return isinstance(op, scf.ForOp) and known_value(op.step) == MAX_INTEGER


def replace_with_block(op: Operation, block: Block, arguments: Sequence[SSAValue] = ()) -> None:
    """Replaces the op with the block's ops, and its results with the terminator's operands."""
    end = terminator_of(block)
    Rewriter.inline_block(block, InsertPoint.before(op), arguments)
    results = list(end.operands)
    Rewriter.erase_op(end)
    Rewriter.replace_op(op, [], results)


def fold_decided(op: Operation) -> bool:
    """Folds a branch with a known condition, or a zero-trip loop, and returns whether it did."""
    if isinstance(op, scf.ForOp) and isinstance(span := trip_span(op), int) and span <= 0:
        Rewriter.replace_op(op, [], op.iter_args)
        return True
    if not isinstance(op, scf.IfOp) or (condition := known_value(op.cond)) is None:
        return False
    if blocks := (op.true_region if condition else op.false_region).blocks:
        replace_with_block(op, blocks[0])
    else:
        Rewriter.erase_op(op)
    return True


@dataclass(frozen=True)
class Segment:
    """A run of tensor ops and regions, and the boundary or the terminator that ends it."""

    ops: list[Operation]
    end: Operation

    def outputs(self) -> list[SSAValue]:
        """Returns the values that the segment defines and that a later op uses."""
        block, own = self.end.parent, set(self.ops)
        assert block is not None
        return [
            result
            for op in self.ops
            for result in op.results
            if any(ancestor_in(block, use.operation) not in own for use in result.uses)
        ]


def segments_of(block: Block) -> Iterator[Segment]:
    """Yields the segments of the block, and of its loops and branches, in program order.

    The caller may rewrite each segment before it asks for the next.
    """
    run: list[Operation] = []
    for op in list(block.ops):
        if not is_boundary(op):
            run.append(op)
            continue
        if run:
            yield Segment(run, op)
            run = []
        for inner in inner_blocks(op):
            yield from segments_of(inner)
