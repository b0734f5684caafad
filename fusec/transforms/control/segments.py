"""Orders each block so that as little as possible has to be stored across a boundary.

Nothing is fused across a boundary. So each op moves down to the first boundary that needs it, and
an op that is cheaper to repeat than to store is copied into every segment that reads it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsTerminator, Pure

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    Segment,
    blocks_of,
    has_boundaries,
    is_boundary,
    is_buffer,
    known_value,
    reads_of,
    segments_of,
)
from fusec.dialects.function import estimate, functions
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Bind, Fence, Holds, Require, Size
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import After, UpdateSlice, View
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Fill, Iota
from fusec.dialects.graph.storage import Assign
from fusec.dialects.placement import is_apart


def _replace_constant(op: arith.ConstantOp) -> None:
    """Rewrites a constant as `graph.size` or `graph.holds`, so that the host has one form."""
    value, types = known_value(op.result), op.result_types
    assert value is not None
    if op.result.type == i1:
        Rewriter.replace_op(op, Holds.make((), types, op.location, constraint=value - 1))
    else:
        Rewriter.replace_op(op, Size.make((), types, op.location, value=value))


def is_rematerialized(op: object) -> bool:
    """Returns whether the op is rematerialised in each segment that reads it.

    Such an op moves no data, or makes far more elements than it reads.
    """
    if not isinstance(op, GraphOp) or is_apart(op) or isinstance(op, After):
        return False
    if isinstance(op, Elementwise):
        read = sum(estimate(x.size) for x in op.operand_specs)
        return op.cost * read < estimate(op.spec.size)
    return isinstance(op, View | Fill | Iota)


def _sink(block: Block) -> None:
    pending: dict[Operation, int] = {}
    readers: dict[SSAValue, list[Operation]] = {}
    sources: dict[SSAValue, set[SSAValue]] = {}
    effects: list[Operation] = []

    def leading(taken: Iterable[SSAValue], boundary: Operation) -> list[Operation]:
        """Returns the readers that go before the boundary, so that these tensors are then free."""
        stored = (x for value in taken for x in sources.get(value, [value]))
        return [op for x in stored for op in readers.pop(x, ()) if _may_lead(op, boundary)]

    def place(wanted: Iterable[object], boundary: Operation) -> None:
        found: dict[Operation, int] = {}
        stack = list(wanted)
        while stack:
            if isinstance(op := stack.pop(), Operation) and op in pending:
                found[op] = pending.pop(op)
                stack += (x.owner for inner in walk(op) for x in inner.operands)
                if isinstance(op, UpdateSlice | Scatter):  # It may take over its operand too.
                    stack += leading(op.operands[:1], boundary)
        for op in sorted(found, key=found.__getitem__):
            Rewriter.insert_op(block.detach_op(op), InsertPoint.before(boundary))

    for position, op in enumerate(list(block.ops)):
        if not is_boundary(op):
            pending[op] = position
            if isinstance(op, Check | FusionRegion):
                effects.append(op)
            read = {x for operand in op.operands for x in sources.get(operand, [operand])}
            if is_rematerialized(op):
                sources[op.results[0]] = read
            else:
                for value in read:
                    readers.setdefault(value, []).append(op)
        elif op.has_trait(IsTerminator):
            place(pending, op)
        elif not isinstance(op, Size | Holds | Bind | Require):
            others = leading(_taken_by(op), op)
            place([*effects, *(x.owner for x in reads_of(op)), *others], op)
            effects.clear()


def _taken_by(boundary: Operation) -> list[SSAValue]:
    """Returns the tensors whose memory a boundary may take over, once nothing else needs them."""
    if not isinstance(boundary, scf.IfOp):
        return list(boundary.operands)
    inside = list(walk(boundary))
    passed = (x for op in filter(is_boundary, inside) for x in op.operands if is_buffer(x))
    return [*passed, *(op.operands[0] for op in inside if isinstance(op, UpdateSlice | Scatter))]


def _may_lead(reader: Operation, boundary: Operation) -> bool:
    """Returns whether a reader may move before a boundary.

    The caller must see no assignment until all is done, unless a fence asks for it.
    """
    return not isinstance(reader, Assign) or (
        isinstance(boundary, Fence) and reader.argument in boundary.operands
    )


def _rematerialize_in(segment: Segment) -> None:
    own = {inner for op in segment.ops for inner in walk(op)}
    copies: dict[SSAValue, SSAValue] = {}
    for reader in segment.ops:
        stack = [x for inner in walk(reader) for x in inner.operands]
        while stack:
            source = stack[-1].owner
            if stack[-1] in copies or source in own or not is_rematerialized(source):
                stack.pop()
                continue
            assert isinstance(source, Operation)
            uncopied = (x for x in source.operands if x not in copies)
            if missing := [x for x in uncopied if is_rematerialized(x.owner)]:
                stack += missing
            else:
                Rewriter.insert_op(source.clone(copies), InsertPoint.before(reader))
        for inner in walk(reader):
            if any(x in copies for x in inner.operands):
                inner.operands = [copies.get(x, x) for x in inner.operands]


def rematerialize_cheap_ops(function: FuncOp) -> None:
    for segment in list(segments_of(function.body.block)):
        _rematerialize_in(segment)
    for op in reversed([*walk(function)]):
        if op.results and not any(x.first_use for x in op.results) and op.has_trait(Pure):
            Rewriter.erase_op(op)


def form_segments(function: FuncOp) -> None:
    if not has_boundaries(function):
        return
    for op in list(walk(function)):
        if isinstance(op, arith.ConstantOp):
            _replace_constant(op)
    for block in blocks_of(function):
        _sink(block)
    rematerialize_cheap_ops(function)


@dataclass(frozen=True)
class FormSegments(ModulePass):
    """Moves each op down to the boundary that needs it, and copies views to their readers."""

    name = "form-segments"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            form_segments(function)
