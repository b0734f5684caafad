"""Translates the ops of a host program to bytecode."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import host
from fusec.dialects.control import STRUCTURED, inner_blocks, terminator_of
from fusec.dialects.errors import FusecError, FusecMemoryError
from fusec.dialects.function import return_op
from fusec.dialects.graph import control
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, Indices, names
from fusec.dialects.op import Op
from fusec.dialects.tensors import spec_of
from fusec.runtime.bytecode import (
    OVERFLOWED,
    Assembler,
    Evaluator,
    Label,
    Number,
    Opcode,
    at_least,
    maximum,
    may_overflow,
    product,
)
from fusec.runtime.cpu import blas, callbacks, launch
from fusec.runtime.cpu.launch import Tasks
from fusec.runtime.cpu.matching import split_constraint
from fusec.runtime.cpu.program import CpuProgram
from fusec.runtime.cpu.threads import Call
from fusec.runtime.gemm import gemm_of, operands_of

Words = Sequence[Number]
"""A scalar's value, or a tensor's address and then each size that its type does not name."""


class ForeignResult(NamedTuple):
    """How another library makes a result. Strides are in elements."""

    strides: Indices
    new_small: Callable[[tuple[int, ...], tuple[int, ...]], object]
    """A function of the shape and the strides, which makes a small result."""
    new_large: Callable[[tuple[int, ...], tuple[int, ...], int], object]
    """A function of the shape, the strides and the number of bytes, which makes a large one."""


def _open_axes(value: SSAValue) -> list[int]:
    if not control.is_unsized(value.type):
        return []
    return [axis for axis, size in enumerate(control.pattern_of(value.type)[0]) if size is None]


class Translator:
    """Translates one program. The first registers must have been reserved for its results."""

    def __init__(
        self,
        program: CpuProgram,
        code: Assembler,
        size: Evaluator,
        foreign: Sequence[ForeignResult] | None,
    ) -> None:
        self.program, self.code, self.size, self.foreign = program, code, size, foreign
        self.values: dict[SSAValue, Words] = {}
        self.results = {x: n for n, x in enumerate(return_op(program.function).operands)}
        self.argument_sizes = set(size.names)
        self.checked: set[Number] = set()
        """The registers that are known here not to have overflowed."""
        self.reserved: set[Number] = {0}
        """The sizes of scratch that are known here to have been reserved."""
        self.mark: Number = 0
        self.has_written = False
        self.room = code.reserve(len(Call) * program.most_calls)
        self.threads = code.define(Opcode.COUNT_THREADS)
        self.callbacks: dict[object, int] = {}

    def translate(self, addresses: Sequence[Number]) -> None:
        """Emits the program. It allocates all that it can before a launch may release the GIL."""
        block = self.program.function.body.block
        self.values.update((x, [address]) for x, address in zip(block.args, addresses, strict=True))
        scratch: set[Number] = {0}
        for alloc in (x.owner for x in self.results):
            assert isinstance(alloc, host.Alloc)
            if self._is_given(*spec_of(alloc.result).shape) and not self._may_be_empty(alloc):
                self._new_result(alloc)
        for op in block.ops:
            for call in op.calls if isinstance(op, host.Launch) else ():
                if self._is_given(*call.sizes):
                    scratch.add(self.program.quantities(call, self.size).scratch_bytes)
        self._reserve(reduce(maximum, sorted(scratch, key=self.code.number_of)))
        self.reserved |= scratch
        self._block(block)
        self.code.emit(Opcode.RETURN)

    def _is_given(self, *sizes: Index) -> bool:
        """Returns whether the arguments decide these sizes."""
        return all(names(size) <= self.argument_sizes for size in sizes)

    def _may_be_empty(self, op: host.Buffer) -> bool:
        """Returns whether a symbolic size may be 0. Without control flow, guards forbid that."""
        return self.program.has_boundaries and op.capacity != spec_of(op.result).nbytes

    def _callback(self, function: Callable[..., object], *given: object) -> int:
        return self.code.address_of(partial(function, *given))

    def _word(self, value: SSAValue) -> Number:
        return self.values[value][0]

    def _checked(self, op: Op, value: Number) -> Number:
        if may_overflow(value) and value not in self.checked:
            self.checked.add(value)
            failure = self._callback(callbacks.overflow, op, self.size.names)
            self.code.emit(Opcode.GUARD, value, OVERFLOWED + 1, failure)
        return value

    def _block(self, block: Block) -> list[Words]:
        """Translates all but the terminator, and returns that op's operands."""
        for op in block.ops:
            if isinstance(op, STRUCTURED):
                self._structured(op)
            elif op.next_op is not None:
                if op in self.program.writers and not self.has_written:
                    self.has_written = True
                    self.code.emit(Opcode.BEGIN_WRITES, self._wants_workers())
                words = self._op(op)
                self.values.update(zip(op.results, words or (), strict=True))
        return [self.values[x] for x in terminator_of(block).operands]

    def _op(self, op: Operation) -> Sequence[Words] | None:
        code, size = self.code, self.size
        match op:
            case host.Launch():
                self._launch(op, [self._tasks(call) for call in op.calls])
            case host.Gemm():
                self._multiply(op)
            case host.Alloc() | host.View():
                return [[self._buffer(op)]]
            case Data():
                code.kept.append(values := np.require(op.evaluate(), requirements=("C", "A")))
                return [[values.ctypes.data]]
            case host.Define():
                size.names[op.size.text] = size(op.value)
            case host.Collect():
                code.emit(Opcode.COLLECT, self.mark, *map(self._word, op.operands))
            case host.Check():
                flag = code.define(Opcode.LOAD_BYTE, self._word(op.operands[0]))
                code.emit(Opcode.GUARD, 0, flag, self._callback(callbacks.fail, op.failure))
            case control.Size():
                return [[self._checked(op, size(op.value))]]
            case control.Holds():
                value, least = split_constraint(op.constraint)
                return [[at_least(self._checked(op, size(value)), least)]]
            case control.Item():
                load = Opcode.LOAD_WORD if control.is_integer(op.result.type) else Opcode.LOAD_BYTE
                return [[code.define(load, self._word(op.operands[0]))]]
            case control.Bind():
                size.names[op.size.text] = self._word(op.operands[0])
            case control.Require():
                value, least = split_constraint(op.constraint)
                failure = self._callback(callbacks.unmet, op, size(value), size.names)
                code.emit(Opcode.GUARD, size(value), least, failure)
                self.checked.add(size(value))
            case control.ForgetShape():
                shape = spec_of(op.operands[0]).shape
                sizes = (self._checked(op, size(shape[n])) for n in _open_axes(op.result))
                return [[self._word(op.operands[0]), *sizes]]
            case control.BindShape():
                address, *bound = self.values[op.operands[0]]
                size.names.update(zip(op.binds(), bound, strict=True))
                self.checked.update(bound)
                return [[address]]
            case control.CallHost():
                return self._call_host(op)
            case _:
                raise FusecError(f"{op.name} cannot be run", op.location)
        return None

    def _buffer(self, op: host.Alloc | host.View) -> Number:
        if isinstance(op, host.View):
            address = self._word(op.operands[0]) + self.size(op.offset)
        elif op.result in self.results:
            address = self._word(op.result) if op.result in self.values else self._new_result(op)
        else:
            address = self._allocate(op)
        if op.zeroed:
            self.code.emit(Opcode.CLEAR, address, self.size(op.capacity))
        return address

    def _allocate(self, op: host.Alloc, number: int | None = None) -> Number:
        nbytes = self.size(op.capacity)
        refusal = self._callback(callbacks.refuse, op, nbytes, self.size.names)
        self.code.emit(Opcode.ALLOCATE, address := self.code.variable(number), nbytes, refusal)
        return address

    def _refusal(self, what: str, op: Operation) -> int:
        error = partial(FusecMemoryError, f"there is too little memory for {what}", op.location)
        return self._callback(callbacks.fail, error)

    def _new_result(self, op: host.Alloc) -> Number:
        code, spec, position = self.code, spec_of(op.result), self.results[op.result]
        shape, nbytes = [*map(self.size, spec.shape)], self.size(spec.nbytes)
        refusal = partial(callbacks.refuse, op, nbytes, self.size.names)
        if self.foreign is None:
            strides = [self.size(step) * spec.dtype.numpy.itemsize for step in op.strides]
            small, large = code.address_of(spec.dtype.numpy), code.address_of(refusal)
        else:
            steps, new_small, new = self.foreign[position]
            strides, small = [*map(self.size, steps)], code.address_of(new_small)
            large = self._callback(callbacks.foreign_result, new, (shape, strides), nbytes, refusal)
        makers = code.variable(position), nbytes, small, large
        address = code.define(Opcode.NEW_RESULT, *makers, *shape, *strides)
        if self._may_be_empty(op):
            # Kernels get other memory for a result that is empty, since they may read from it.
            code.emit(Opcode.JUMP_UNLESS_LESS, nbytes, 1, done := Label())
            self._allocate(op, address.number)
            address = code.variable(address.number)
            code.place(done)
        self.values[op.result] = [address]
        return address

    def _reserve(self, per_thread: Number) -> None:
        if per_thread not in self.reserved:
            self.reserved.add(per_thread)
            refusal = self._refusal("the threads' scratch", self.program.function)
            self.code.emit(Opcode.RESERVE_SCRATCH, per_thread, self.threads * per_thread, refusal)

    def _tasks(self, call: host.Call) -> Tasks:
        sizes = [self._checked(call, self.size(size)) for size in call.sizes]
        tasks, work, scratch = self.program.quantities(call, self.size)
        self._reserve(scratch)
        if (kernel := self.program.kernels[call.kernel]) not in self.callbacks:
            self.callbacks[kernel] = self._callback(
                callbacks.polling, self.program.polling, kernel.symbol
            )
        parameters = [*map(self._word, call.operands), *sizes]
        tasks = self._checked(call, tasks)
        return Tasks(kernel.address, parameters, tasks, work, polling=self.callbacks[kernel])

    def _multiply(self, op: host.Gemm) -> None:
        addresses = [self._word(x) + at for x, at in operands_of(op, self.size)]
        tasks, fits = blas.tasks_of(gemm_of(op, self.size), addresses, self.code)
        cause = "BLAS takes no size or stride of 2^31 or more; place it natively"
        failure = self._callback(callbacks.fail, partial(FusecError, cause, op.location))
        self.code.emit(Opcode.GUARD, fits, 1, failure)
        # BLAS refuses a depth of 0. The result was allocated as zeros, so the call is skipped.
        tasks = tasks._replace(number=tasks.number * at_least(self.size(op.sizes[-1]), 1))
        self._launch(op, [tasks])

    def _launch(self, op: Op, calls: Sequence[Tasks]) -> None:
        work = self._checked(op, sum(call.work for call in calls))
        limits = work, self.code.variable(self.room), launch.WORK_PER_THREAD, launch.LONGEST_TASK
        self.code.emit(Opcode.LAUNCH, *limits, *(x for call in calls for x in call.operands))

    def _wants_workers(self) -> Number:
        if self.program.has_boundaries:
            return 1
        work = self.program.work_of(self.program.from_first_write(), self.size)
        return at_least(work, 2 * launch.WORK_PER_THREAD)

    def _call_host(self, op: control.CallHost) -> list[Words]:
        """Calls Python, and copies its results to blocks, which are then freed like any other."""
        code, patterns = self.code, [control.pattern_of(x.type) for x in op.results]
        given = [[code.variable() for _ in range(1 + len(shape))] for shape, _ in patterns]
        operands = [*map(self._word, op.operands)]
        code.emit(
            Opcode.CALL_PYTHON,
            self._callback(callbacks.call_host, op, operands, given, self.size.names),
        )
        results: list[Words] = []
        for result, (source, *shape), (_, dtype) in zip(op.results, given, patterns, strict=True):
            capacity = product(maximum(n, 1) for n in shape) * dtype.numpy.itemsize
            address = code.define(Opcode.ALLOCATE, capacity, self._refusal("its result", op))
            code.emit(Opcode.COPY, address, source, product(shape) * dtype.numpy.itemsize)
            results.append([address, *(shape[axis] for axis in _open_axes(result))])
        return results

    def _structured(self, op: Operation) -> None:
        outer = self.mark
        inner = (x for block in inner_blocks(op) for x in block.ops)
        if any(isinstance(x, host.Collect) for x in inner):
            self.mark = self.code.define(Opcode.MARK)
        if isinstance(op, scf.ForOp):
            self._for(op)
        elif isinstance(op, scf.WhileOp):
            self._while(op)
        else:
            self._if(op)
        self.mark = outer

    def _nested(self, block: Block) -> list[Words]:
        outer = set(self.checked), set(self.reserved), self.has_written
        passed = self._block(block)
        self.checked, self.reserved, self.has_written = outer
        return passed

    def _slots(self, values: Sequence[SSAValue]) -> list[list[int]]:
        """Returns the numbers of the registers in which such values are passed between blocks."""
        return [[self.code.reserve(1) for _ in range(1 + len(_open_axes(x)))] for x in values]

    def _pass(self, slots: Sequence[Sequence[int]], values: Sequence[Words]) -> None:
        """Moves the values to the slots all at once, so one that is in a slot is saved first."""
        code = self.code
        rows = (zip(*pair, strict=True) for pair in zip(slots, values, strict=True))
        moves = {slot: x for row in rows for slot, x in row if code.number_of(x) != slot}
        for slot, x in moves.items():
            if code.number_of(x) in moves:
                moves[slot] = code.define(Opcode.MOVE, x)
        for slot, x in moves.items():
            code.emit(Opcode.MOVE, code.variable(slot), x)

    def _enter(
        self, label: Label, values: Sequence[SSAValue], slots: Sequence[Sequence[int]]
    ) -> None:
        """Places a label, from which the slots hold the values."""
        for value, numbers in zip(values, slots, strict=True):
            self.values[value] = [*map(self.code.variable, numbers)]
        self.code.place(label)

    def _for(self, op: scf.ForOp) -> None:
        code, block, body, done = self.code, op.body.block, Label(), Label()
        slots, bound = self._slots(block.args), self._word(op.ub)
        self._pass(slots, [self.values[x] for x in (op.lb, *op.iter_args)])
        code.emit(Opcode.JUMP_UNLESS_LESS, self._word(op.lb), bound, done)
        self._enter(body, block.args, slots)
        self._pass(slots[1:], self._nested(block))
        code.emit(Opcode.STEP, self._word(block.args[0]), self._word(op.step), bound, done)
        code.emit(Opcode.REPEAT, body)
        self._enter(done, op.results, slots[1:])

    def _while(self, op: scf.WhileOp) -> None:
        (before, after), test, done = inner_blocks(op), Label(), Label()
        carried, passed = self._slots(before.args), self._slots(after.args)
        self._pass(carried, [self.values[x] for x in op.operands])
        self._enter(test, before.args, carried)
        (condition,), *values = self._nested(before)
        self._pass(passed, values)
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, condition, done)
        self._enter(Label(), after.args, passed)
        self._pass(carried, self._nested(after))
        self.code.emit(Opcode.REPEAT, test)
        self._enter(done, op.results, passed)

    def _if(self, op: Operation) -> None:
        slots, (then, *others) = self._slots(op.results), inner_blocks(op)
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, self._word(op.operands[0]), otherwise := Label())
        self._pass(slots, self._nested(then))
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, 0, done := Label())
        self.code.place(otherwise)
        for block in others:
            self._pass(slots, self._nested(block))
        self._enter(done, op.results, slots)
