"""Compiles a function again, for the sizes at which Ctrl-C would otherwise have long to wait.

A launch cannot be interrupted once the call has begun to write to an argument, or it would leave
that half-written. So where much work would follow the first write, that work goes first. The new
values are computed into temporaries, as NumPy's are, and only their storing has to be waited for.

Loops that update an argument in place need no other program. A long call gives them a copy.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.control import LOOPS, bound_in, inner_blocks, is_boundary, reads_of, sizes_in
from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import NOMINAL_SIZE, lent_arguments, return_op
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Bind, Size, is_sized
from fusec.dialects.graph.movement import After, Gather, UpdateSlice
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.tensors import Spec, spec_of
from fusec.runtime.bytecode import (
    Evaluator,
    Number,
    all_of,
    at_least,
    choose,
    floordiv,
    maximum,
    minimum,
)
from fusec.runtime.cpu.program import CpuProgram
from fusec.transforms.control.fences import may_fail
from fusec.transforms.control.updates import Update, split_check
from fusec.transforms.simplify import Simplify

LONGEST_UNWATCHED_WORK = 4_000_000_000
"""The most work that may follow the first write: about 50 ms of one core at best."""
WORK_PER_COPIED_BYTE = 100
"""The least work per written byte at which one more copy is not a noticeable cost.
"""
BYTES_PER_WORK_OF_A_PART = 32
"""The bytes of a tensor per unit of its stores' work, above which they reach only a part."""
WORK_OF_A_LAUNCH = 2000
"""The work that takes as long as the host does to start a kernel on its own thread."""
_MOST_WORK = 1 << 50
"""A bound that keeps the work of nested loops from overflowing."""


class Writes(IntEnum):
    """When a program writes to its arguments."""

    EARLY = 0
    AFTER_OTHER_WORK = 1
    """Updates stay in place, and wait for all that does not need their results."""
    LAST = 2
    """All new values are computed first, so an update that is read has a copy of its argument."""


def _first_updates(function: FuncOp) -> list[UpdateSlice | Scatter]:
    """Returns the updates that start from an argument which is assigned as a whole."""
    ops = function.body.ops
    assigned = {op.operands[0] for op in ops if isinstance(op, Assign) and not op.views()}
    updates = (op for op in ops if isinstance(op, UpdateSlice | Scatter))
    return [op for op in updates if Update.of(op).base in assigned]


def _needing(updates: Sequence[Operation], function: FuncOp) -> list[Operation]:
    """Returns the updates, the assignments, and the ops that must follow the updates."""
    reached, found, keeps_order = {op.results[0] for op in updates}, [], False
    for op in list(function.body.ops)[:-1]:
        is_reached = op in updates or not reached.isdisjoint(reads_of(op))
        if is_reached or keeps_order or isinstance(op, Assign):
            reached.update(op.results)
            found.append(op)
        # Errors keep their order, and no op can pass the boundary that names one of its sizes.
        keeps_order |= is_reached and (may_fail(op) or is_boundary(op))
    return found


def _write_last(function: FuncOp, updates: Sequence[UpdateSlice | Scatter]) -> None:
    """Makes the assignments and these updates wait behind one barrier, for all other work."""
    end = return_op(function)

    def add(op: GraphOp) -> SSAValue:
        op.location = function.location
        Rewriter.insert_op(op, InsertPoint.before(end))
        return op.result

    for op in list(function.body.ops) if updates else ():
        if isinstance(op, Scatter | Gather):
            split_check(op)
    late = _needing(updates, function)
    made_late = {x for op in late for x in op.results}
    stores = [op for op in late if op in updates or isinstance(op, Assign)]
    values = {
        op: add(Barrier.build([op.operands[1]])) for op in stores if op.operands[1] not in made_late
    }
    read = (x for op in (*late, end) if op not in values for x in reads_of(op))
    awaited = dict.fromkeys(x for x in read if x not in made_late and is_sized(x.type))
    token = add(Fill.build((), Spec((), BOOL), value=False))
    token = add(Barrier.build([add(After.build([token, *values.values(), *awaited]))]))
    for op in late:
        if op in values:
            op.operands[1] = add(After.build([values[op], token]))
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(end))


def with_late_writes(source: Callable[[], FuncOp], writes: Writes = Writes.LAST) -> FuncOp:
    # This narrows an assignment to the part that changes, which a barrier would hide.
    Simplify().apply(Context(), ModuleOp([function := source()]))
    function.detach()
    _write_last(function, _first_updates(function) if writes is Writes.AFTER_OTHER_WORK else ())
    return function


def _tied_to(updated: Collection[SSAValue], program: CpuProgram) -> list[Operation]:
    """Returns the calls and products that write to these arguments, or need what one wrote."""
    reached, found = set[SSAValue](), list[Operation]()
    for op in program.from_first_write():
        for each in op.calls if isinstance(op, host.Launch) else [op]:
            writes = isinstance(each, host.Call) and any(x in updated for x in each.written)
            if writes or not reached.isdisjoint(each.operands):
                reached.update(each.written if isinstance(each, host.Call) else each.operands[-1:])
                found.append(each)
    return found


def _is_read_again(program: CpuProgram) -> bool:
    """Returns whether an argument is read after the launch that first writes to it."""
    arguments, written = set(program.function.args), set[SSAValue]()
    for op in program.from_first_write():
        calls = op.calls if isinstance(op, host.Launch) else [op]
        if any(not written.isdisjoint(x.operands) for x in calls):
            return True
        written.update(
            x for call in program.writers.get(op, ()) for x in call.written if x in arguments
        )
    return False


def _outweighs(work: Number, nbytes: Number, per_byte: int) -> Number:
    return all_of(at_least(work, LONGEST_UNWATCHED_WORK), at_least(work // per_byte, nbytes))


class _Unbounded(Exception):
    """Data decides how much work there is."""


class _WorkCounter:
    """Estimates the work from the first write on. Each loop's middle step stands for them all."""

    def __init__(self, program: CpuProgram, given: Evaluator) -> None:
        self.program, self.counted = program, set(program.from_first_write())
        self.size = Evaluator(dict(given.names))
        self.integers: dict[SSAValue, Number] = {}

    def _is_known(self, op: Operation) -> bool:
        return sizes_in(op) - bound_in(op) <= self.size.names.keys()

    def of_block(self, block: Block) -> Number:
        return sum(map(self._of_op, block.ops))

    def _of_op(self, op: Operation) -> Number:
        if isinstance(op, Size) and self._is_known(op):
            self.integers[op.result] = self.size(op.value)
        elif isinstance(op, host.Define) and self._is_known(op):
            self.size.names[op.size.text] = self.size(op.value)
        elif isinstance(op, Bind) and op.operands[0] in self.integers:
            self.size.names[op.size.text] = self.integers[op.operands[0]]
        if op not in self.counted:
            return 0
        if isinstance(op, host.Launch | host.Gemm):
            calls = op.calls if isinstance(op, host.Launch) else ()
            is_open_ended = any(self.program.kernels[x.kernel].is_open_ended for x in calls)
            if is_open_ended or not self._is_known(op):
                raise _Unbounded
            return minimum(self.program.work_of([op], self.size), _MOST_WORK) + WORK_OF_A_LAUNCH
        if isinstance(op, scf.ForOp) and {*op.operands[:3]} <= self.integers.keys():
            low, high, step = (self.integers[x] for x in op.operands[:3])
            count = floordiv(maximum(high - low, 0) - 1, step) + 1
            self.integers[op.body.block.args[0]] = low + count // 2 * step
            each = maximum(self.of_block(op.body.block), 1)
            return minimum(count, floordiv(_MOST_WORK, each) + 1) * each
        if isinstance(op, LOOPS):
            raise _Unbounded
        return sum(map(self.of_block, inner_blocks(op)))


def deferral(source: FuncOp, program: CpuProgram, given: Evaluator) -> tuple[Number, Number]:
    """Returns whether loops should update copies of their lent arguments, and then the `Writes`."""
    function = program.function
    if not (lent := lent_arguments(function)):
        return 0, writes_needed(source, program, given)
    try:
        work = _WorkCounter(program, given).of_block(function.body.block)
        nbytes = sum(given(spec_of(function.args[n]).nbytes) for n in lent)
        copies = _outweighs(work, nbytes, WORK_PER_COPIED_BYTE)
    except _Unbounded:
        copies = 1
    return copies, copies * writes_needed(source, program.on_copies(), given)


def writes_needed(source: FuncOp, program: CpuProgram, given: Evaluator) -> Number:
    """Returns the `Writes` of the version that should run in place of this program.

    Only the arguments' sizes decide that, so any work that depends on a size from data is taken to
    be long.

    If little of the work needs the updates, the rest goes first. Otherwise a scatter, or a write
    whose result is read, needs a copy of its whole argument. One that changes a small part stays
    in place, until that copy is negligible beside the work.
    """
    if not (after := program.from_first_write()):
        return Writes.EARLY.value
    is_from_data = program.has_boundaries and any(
        sizes_in(op) - given.names.keys() for op in after if isinstance(op, host.Launch | host.Gemm)
    )
    size = Evaluator(defaultdict(lambda: NOMINAL_SIZE, given.names)) if is_from_data else given
    arguments = {n: program.function.args[n] for n in program.written_arguments}
    nbytes = sum(size(spec_of(x).nbytes) for x in arguments.values())
    work = program.work_of(after, size)
    is_long = 1 if is_from_data else _outweighs(work, nbytes, WORK_PER_COPIED_BYTE)
    if not _is_read_again(program) and not any(isinstance(op, Scatter) for op in source.body.ops):
        return is_long * Writes.LAST.value
    storing = program.work_of((x for calls in program.writers.values() for x in calls), size)
    is_small_part = at_least(nbytes // BYTES_PER_WORK_OF_A_PART, storing)
    copies = choose(is_small_part, _outweighs(work, nbytes, WORK_PER_COPIED_BYTE**2), is_long)
    bases = {Update.of(op).base for op in _first_updates(source)}
    if not (updated := [x for n, x in arguments.items() if source.args[n] in bases]):
        return copies * Writes.LAST.value
    tied = program.work_of(_tied_to(updated, program), size)
    copied = sum(size(spec_of(x).nbytes) for x in arguments.values() if x not in updated)
    can_wait = all_of(
        at_least(LONGEST_UNWATCHED_WORK, tied),
        at_least(work, LONGEST_UNWATCHED_WORK),
        at_least(work // WORK_PER_COPIED_BYTE, tied + copied),
    )
    return choose(can_wait, Writes.AFTER_OTHER_WORK.value, copies * Writes.LAST.value)
