"""Gives room to grow to a carried tensor that each step joins more onto.

    for ... iter_args(%a)               for ... iter_args(%buffer, %length)
      %b = concat %a, %row      -->       %buffer = %buffer, or one twice as long if it is full
      yield %b                            %buffer = update_slice %buffer, %row
                                          %b = slice %buffer

So a step costs what it adds, and not what the loop has so far. A loop carries only tensors, so the
length is that of a tensor with no elements, which takes no kernel to make or to read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import LOOPS, bound_in, host_ops, inner_blocks, terminator_of
from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import functions
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.control import BindShape, ForgetShape, unsized_type
from fusec.dialects.graph.movement import Concat, Pad, Slice
from fusec.dialects.graph.moves import narrowed, replaced, updated
from fusec.dialects.index import Index, Indices, names, variable
from fusec.dialects.placement import is_apart
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.transforms.control.updates import builder_before
from fusec.transforms.control.zero_trips import Loop

_LENGTH = unsized_type([None, 0], BOOL)


@dataclass
class _Growth:
    """A carried tensor, at `position` among the loop's, to which `concat` adds at one end."""

    position: int
    concat: Concat
    is_appended: bool
    received: list[BindShape]
    """The ops that name its sizes: in each of the loop's blocks, and then after the loop."""

    @property
    def axis(self) -> int:
        return self.concat.axis % self.concat.spec.rank

    @property
    def old(self) -> SSAValue:
        return self.concat.operands[0 if self.is_appended else -1]


def _sent(loop: Loop, position: int) -> list[object]:
    """Returns the owners of a carried tensor: before the loop, and at the end of each block."""
    back = position - len(loop.results)
    return [op.operands[back].owner for op in (loop, *map(terminator_of, inner_blocks(loop)))]


def _is_whole(value: SSAValue, bound: SSAValue, axis: int, initial: Indices) -> bool:
    """Returns whether the value is the carried tensor, perhaps with its first sizes' names back."""
    if not isinstance(op := value.owner, Slice) or op.operands[0] is not bound:
        return value is bound
    shape = replaced(initial, axis, spec_of(bound).shape[axis])
    return op.axes == [(0, size, 1) for size in shape]


def _growth_at(loop: Loop, position: int) -> _Growth | None:
    back = position - len(loop.results)
    values = [*(block.args[back] for block in inner_blocks(loop)), loop.results[back]]
    received = [op for x in values if isinstance(op := x.get_user_of_unique_use(), BindShape)]
    sent = [op.operands[0] for op in _sent(loop, position) if isinstance(op, ForgetShape)]
    if not len(received) == len(sent) == len(values):
        return None
    initial, *tested, last = sent
    if any(x is not received[0].result for x in tested):
        return None
    concat, bound = last.owner, received[-2]
    if not isinstance(concat, Concat) or concat.parent is not bound.parent or is_apart(concat):
        return None
    for is_appended in (True, False) if len(concat.operands) > 1 else ():
        growth = _Growth(position, concat, is_appended, received)
        is_open = not isinstance(spec_of(bound.result).shape[growth.axis], int)
        if is_open and _is_whole(growth.old, bound.result, growth.axis, spec_of(initial).shape):
            return growth
    return None


class _Rewrite:
    def __init__(self, loop: Loop, growth: _Growth, size_numbers: Iterator[int]) -> None:
        self.loop, self.growth, self.axis = loop, growth, growth.axis
        self.builder = builder_before(growth.concat)
        self.builder.size_numbers = size_numbers

    def _move_before(self, point: Operation) -> None:
        self.builder.insert = builder_before(point).insert

    def _start(self, buffer: Tensor, length: Index) -> Index:
        return 0 if self.growth.is_appended else buffer.shape[self.axis] - length

    def _contents(self, buffer: Tensor, shape: Indices) -> Tensor:
        start = replaced([0] * buffer.rank, self.axis, self._start(buffer, shape[self.axis]))
        return buffer.slice(start, shape)

    def _forgotten(self, value: SSAValue, like: SSAValue | None = None) -> SSAValue:
        type_ = _LENGTH if like is None else like.type
        self.builder.insert(op := ForgetShape.make([value], [type_], self.builder.location))
        return op.result

    def _length(self, size: Index) -> SSAValue:
        return self._forgotten(self.builder.fill(False, BOOL, (size, 0)).value)

    def _receive(self, old: BindShape, length: SSAValue) -> tuple[Tensor, SSAValue]:
        """Names the buffer's sizes and the length, and has the tensor's readers slice it out."""
        self._move_before(old)
        spec, capacity = spec_of(old.result), variable(f"_n{next(self.builder.size_numbers)}")
        roomy = Spec(replaced(spec.shape, self.axis, capacity), spec.dtype)
        empty = Spec((spec.shape[self.axis], 0), BOOL)
        buffer = BindShape.make(old.operands, [tensor_type(roomy)], old.location)
        named = BindShape.make([length], [tensor_type(empty)], old.location)
        for op in (buffer, named):
            self.builder.insert(op)
        whole = Tensor(self.builder, buffer.result)
        Rewriter.replace_op(old, [], [self._contents(whole, spec.shape).value])
        return whole, named.result

    def _with_room(self, buffer: Tensor, kept: Index, needed: Index) -> Tensor:
        def doubled() -> list[Tensor]:
            zeros = (0,) * buffer.rank
            spare = replaced(zeros, self.axis, 2 * needed - kept)
            before, after = (zeros, spare) if self.growth.is_appended else (spare, zeros)
            part = narrowed(buffer, self.axis, self._start(buffer, kept), kept)
            return [part.apply(Pad, 0, before=before, after=after)]

        fits = buffer.shape[self.axis] - needed
        (roomy,) = flow.branch(self.builder, fits, lambda: [buffer], doubled)
        # The slice that restores the other sizes' names would keep the update from being in place.
        op = roomy.value.owner
        return Tensor(self.builder, op.operands[0]) if isinstance(op, Slice) else roomy

    def _grow(self, buffer: Tensor) -> tuple[Tensor, Index]:
        """Replaces the concatenation with an update, and returns the new buffer and length."""
        concat, old, is_appended = self.growth.concat, self.growth.old, self.growth.is_appended
        self._move_before(concat)
        kept, needed = spec_of(old).shape[self.axis], concat.spec.shape[self.axis]
        new = concat.operands[1:] if is_appended else concat.operands[:-1]
        first, *rest = (Tensor(self.builder, x) for x in new)
        added = first.apply(Concat, *rest, axis=self.axis) if rest else first
        buffer = self._with_room(buffer, kept, needed)
        buffer = updated(
            buffer, self.axis, kept if is_appended else self._start(buffer, needed), added
        )
        # A later reader of the old buffer would force a copy of it.
        moved, later = self._contents(buffer, spec_of(old).shape).value, concat.next_op
        while later is not None:
            for op in (x for x in walk(later) if old in x.operands):
                op.operands = [moved if x is old else x for x in op.operands]
            later = later.next_op
        Rewriter.replace_op(concat, [], [self._contents(buffer, concat.spec.shape).value])
        return buffer, needed

    def _send(self, op: Operation, buffer: Tensor, length: SSAValue) -> None:
        at = self.growth.position - len(self.loop.results) + len(op.operands)
        old, operands = op.operands[at], list(op.operands)
        operands[at] = self._forgotten(buffer.value, old)
        op.operands = [*operands, length]
        assert isinstance(old.owner, ForgetShape)
        Rewriter.erase_op(old.owner)

    def run(self) -> Loop:
        """Returns the loop that replaces this one."""
        loop, growth = self.loop, self.growth
        for block, bound in zip(inner_blocks(loop), growth.received, strict=False):
            buffer, length = self._receive(bound, block.insert_arg(_LENGTH, len(block.args)))
            if isinstance(end := terminator_of(block), scf.ConditionOp):
                self._move_before(end)
                self._send(end, buffer, self._forgotten(length))
            else:
                buffer, size = self._grow(buffer)
                self._move_before(end)
                self._send(end, buffer, self._length(size))
        self._move_before(loop)
        first = loop.operands[growth.position - len(loop.results)].owner
        assert isinstance(first, ForgetShape)
        new = type(loop).create(
            operands=[*loop.operands, self._length(spec_of(first.operands[0]).shape[self.axis])],
            result_types=[*loop.result_types, _LENGTH],
            regions=[loop.detach_region(region) for region in loop.regions],
        )
        new.location = loop.location
        Rewriter.replace_op(loop, new, new.results[:-1])
        self._receive(growth.received[-1], new.results[-1])
        return new


def reserve_growth(function: FuncOp) -> None:
    if not (loops := [op for op in host_ops(function.body.block) if isinstance(op, LOOPS)]):
        return
    given = (size for x in function.args for size in spec_of(x).shape)
    taken = bound_in(function).union(*map(names, given))
    numbers = (n for n in count() if f"_n{n}" not in taken)
    for loop in loops:
        if isinstance(loop, scf.WhileOp) and loop.operand_types != loop.result_types:
            continue
        for position in range(len(loop.results)):
            if (growth := _growth_at(loop, position)) is not None:
                loop = _Rewrite(loop, growth, numbers).run()


@dataclass(frozen=True)
class ReserveGrowth(ModulePass):
    """Keeps a carried tensor that grows by concatenation in a buffer that doubles when full."""

    name = "reserve-growth"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            reserve_growth(function)
