"""Translates a host program's memory and launches to bytecode, for the CPU."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import host
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.borrowing import Borrower
from fusec.dialects.graph.control import HOST_FUNCTIONS, CallHost
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Indices
from fusec.dialects.op import Op
from fusec.dialects.ports import caller_strides
from fusec.dialects.tensors import spec_of
from fusec.runtime import callbacks
from fusec.runtime.bytecode import Assembler, Evaluator, Label, Number, Opcode, at_least, maximum
from fusec.runtime.cpu import blas, copying, launch
from fusec.runtime.cpu.borrowing import emit_call
from fusec.runtime.cpu.launch import Tasks
from fusec.runtime.cpu.program import CpuProgram
from fusec.runtime.cpu.threads import Call
from fusec.runtime.gemm import gemm_of, operands_of
from fusec.runtime.observing import Sites
from fusec.runtime.translation import Translator, Words

SCRATCH_GAP = 32 << 10
"""The bytes after each thread's scratch. A prefetcher runs this far on, and would take the lines
that the next thread is writing."""


class ForeignResult(NamedTuple):
    """How another library makes a result. Strides are in elements."""

    strides: Indices
    dtype: object
    new_small: Callable[[tuple[int, ...], tuple[int, ...], Any], object]
    """A function of the shape, the strides and `dtype`, which makes a small result."""
    new_large: Callable[[tuple[int, ...], tuple[int, ...], int], object]
    """A function of the shape, the strides and the number of bytes, which makes a large one."""


class CpuTranslator(Translator):
    """Translates one program. The first registers must have been reserved for its results."""

    program: CpuProgram

    def __init__(
        self,
        program: CpuProgram,
        code: Assembler,
        size: Evaluator,
        foreign: Sequence[ForeignResult] | None,
    ) -> None:
        super().__init__(program, code, size, Sites(size.names, "cpu"))
        self.foreign = foreign
        self.reserved: set[Number] = {0}
        """The sizes of scratch that are known here to have been reserved."""
        self.has_written = False
        self.room = code.reserve(len(Call) * program.most_calls)
        self.threads = code.define(Opcode.COUNT_THREADS)
        self.callbacks: dict[object, int] = {}
        self.copies: dict[int, Number] = {}
        """The address of the copy of each argument that has one."""

    def translate(self, addresses: Sequence[Number]) -> None:
        super().translate(addresses)
        if self.copies:
            self.code.emit(Opcode.BEGIN_WRITES, 1)
        for position, own in self.copies.items():
            self._copy(position, addresses[position], own)

    def _copy(self, position: int, destination: Number, source: Number) -> None:
        nbytes = self.size(spec_of(self.program.function.args[position]).nbytes)
        tasks = copying.tasks_of(destination, source, nbytes)
        self._run_tasks([tasks], tasks.work)

    def _copy_arguments(self) -> None:
        for position in self.program.copied:
            argument = self.program.function.args[position]
            refusal = self._refusal(f"a copy of argument {position + 1}", self.program.function)
            capacity = maximum(self.size(spec_of(argument).nbytes), 1)
            self.copies[position] = own = self._allocate(capacity, refusal)
            self._copy(position, own, self._word(argument))
            self.values[argument] = [own]

    def _allocate_early(self) -> None:
        super()._allocate_early()
        scratch: set[Number] = {0}
        for op in self.program.function.body.ops:
            for call in op.calls if isinstance(op, host.Launch) else ():
                if self._is_given(*call.sizes):
                    scratch.add(self.program.quantities(call, self.size).scratch_bytes)
        self._reserve(reduce(maximum, sorted(scratch, key=self.code.number_of)))
        self.reserved |= scratch
        self._copy_arguments()

    def _op(self, op: Operation) -> Sequence[Words] | None:
        if op in self.program.writers and not self.has_written:
            self.has_written = True
            self.code.emit(Opcode.BEGIN_WRITES, self._wants_workers())
        return super()._op(op)

    def _nested(self, block: Block) -> list[Words]:
        outer = set(self.reserved), self.has_written
        passed = super()._nested(block)
        self.reserved, self.has_written = outer
        return passed

    def _allocate(self, nbytes: Number, refusal: int) -> Number:
        return self.code.define(Opcode.ALLOCATE, nbytes, refusal)

    def _new_mark(self) -> Number:
        return self.code.define(Opcode.MARK)

    def _collect(self, kept: Iterable[Number]) -> None:
        self.code.emit(Opcode.COLLECT, self.mark, *kept, *self.copies.values())

    def _clear(self, address: Number, nbytes: Number) -> None:
        self.code.emit(Opcode.CLEAR, address, nbytes)

    def _constant(self, op: Data) -> Number:
        self.code.kept.append(values := np.require(op.evaluate(), requirements=("C", "A")))
        return values.ctypes.data

    def _on_host(self, tensor: SSAValue) -> Number:
        return self._word(tensor)

    def _copy_from_host(self, address: Number, source: Number, nbytes: Number) -> None:
        self.code.emit(Opcode.COPY, address, source, nbytes)

    def _call_host(self, op: CallHost) -> list[Words]:
        if not isinstance(callee := HOST_FUNCTIONS.get(op.callee), Borrower):
            return super()._call_host(op)
        return emit_call(op, callee, [*map(self._word, op.operands)], self.code, self.size)

    def _new_result(self, op: host.Alloc) -> Number:
        code, position = self.code, self.results[op.result]
        spec = self.result_specs[position]
        shape, nbytes = [*map(self.size, spec.shape)], self.size(spec.nbytes)
        refusal = self._too_large(op, spec.nbytes)
        if self.foreign is None:
            steps = caller_strides(spec, op.strides)
            strides = [self.size(step) * spec.dtype.numpy.itemsize for step in steps]
            makers = [code.address_of(spec.dtype.numpy), 0, 0]
        else:
            steps, *objects = self.foreign[position]
            strides, makers = [*map(self.size, steps)], [*map(code.address_of, objects)]
        leading = code.variable(position), nbytes, refusal, *makers
        address = code.define(Opcode.NEW_RESULT, *leading, *shape, *strides)
        if self._may_be_empty(op):
            # Kernels get other memory for a result that is empty, since they may read from it.
            code.emit(Opcode.JUMP_UNLESS_LESS, nbytes, 1, done := Label())
            address, too_large = code.variable(address.number), self._too_large(op, op.capacity)
            code.emit(Opcode.ALLOCATE, address, self.size(op.capacity), too_large)
            address = code.variable(address.number)
            code.place(done)
        return address

    def _reserve(self, per_thread: Number) -> None:
        if per_thread not in self.reserved:
            self.reserved.add(per_thread)
            refusal = self._refusal("the threads' scratch", self.program.function)
            stride = per_thread + SCRATCH_GAP
            total = (self.threads - 1) * stride + per_thread
            self.code.emit(Opcode.RESERVE_SCRATCH, stride, total, refusal)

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
        polling = launch.ALWAYS_POLLS if kernel.always_polls else self.callbacks[kernel]
        return Tasks(kernel.address, parameters, tasks, work, polling=polling)

    def _multiply(self, op: host.Gemm) -> None:
        addresses = [self._word(x) + at for x, at in operands_of(op, self.size)]
        tasks, fits = blas.tasks_of(gemm_of(op, self.size), addresses, self.code)
        cause = "BLAS takes no size or stride of 2^31 or more; place it natively"
        failure = self._callback(callbacks.fail, partial(FusecError, cause, op.location))
        self.code.emit(Opcode.GUARD, fits, 1, failure)
        # BLAS refuses a depth of 0. The result was allocated as zeros, so the call is skipped.
        tasks = tasks._replace(number=tasks.number * at_least(self.size(op.sizes[-1]), 1))
        self._run(op, [tasks])

    def _launch(self, op: host.Launch) -> None:
        self._run(op, [self._tasks(call) for call in op.calls])

    def _run(self, op: Op, calls: Sequence[Tasks]) -> None:
        self._run_tasks(calls, self._checked(op, sum(call.work for call in calls)))

    def _run_tasks(self, calls: Sequence[Tasks], work: Number) -> None:
        grain = *launch.grain(), launch.work_to_stay_shared()
        limits = work, self.code.variable(self.room), *grain, launch.LONGEST_TASK
        self.code.emit(Opcode.LAUNCH, *limits, *(x for call in calls for x in call.operands))

    def _wants_workers(self) -> Number:
        if self.program.has_boundaries:
            return 1
        work = self.program.work_of(self.program.from_first_write(), self.size)
        per_thread, _ = launch.grain()
        return at_least(work, 2 * per_thread)
