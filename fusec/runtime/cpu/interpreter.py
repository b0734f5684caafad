"""The native interpreter of plans. It is the same for all programs, so it is compiled once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from llvmlite import ir

from fusec._private.cpython import HEADER_WORDS
from fusec.runtime.bytecode import OVERFLOWED, Opcode
from fusec.runtime.cpu import blocks
from fusec.runtime.cpu.blocks import Block
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Variable, Word, subroutine
from fusec.runtime.cpu.launch import emit_launch, start_workers
from fusec.runtime.cpu.signals import RAISED, Watch, emit_poll, now
from fusec.runtime.cpu.spans import any_written_span_meets
from fusec.runtime.cpu.state import (
    MISMATCH,
    WORK_TO_RELEASE_GIL,
    Argument,
    Instruction,
    State,
    Table,
    call_python,
    count_work,
    integer_in,
    take_gil,
)
from fusec.runtime.cpu.threads import Job
from fusec.runtime.matching import Flag
from fusec.targets.cpu.engine import address_of, request_function

LARGEST_FRAME_ON_STACK = 1 << 12
WORK_PER_STEP = 1000
"""The work that a step of a loop counts as, however little its kernels do."""
WORK_BETWEEN_POLLS = 1_000_000


def _checked(operation: str) -> Callable[[Word, Word], Word]:
    def apply(left: Word, right: Word) -> Word:
        result, has_overflowed = left.checked(operation, right)
        return has_overflowed.choose(OVERFLOWED, result)

    return apply


def _divide(left: Word, right: Word) -> Word:
    """Returns the floored quotient, or 0 for a divisor of 0. It avoids both cases that trap."""
    divisor = (right.equals(0) | left.equals(OVERFLOWED)).choose(1, right)
    quotient = left.signed_quotient(divisor)
    is_rounded_up = (quotient * divisor).differs(left) & ((left ^ divisor) < 0)
    return right.choose(quotient - is_rounded_up, 0)


_ARITHMETIC: dict[Opcode, Callable[[Word, Word], Word]] = {
    Opcode.ADD: _checked("add"),
    Opcode.MULTIPLY: _checked("mul"),
    Opcode.DIVIDE: _divide,
    Opcode.SHIFT: lambda left, right: left >> right,
    Opcode.MINIMUM: Word.at_most,
    Opcode.MAXIMUM: Word.at_least,
    Opcode.EQUAL: lambda left, right: left.equals(right),
}


@subroutine
def _queue_kernel(code: Code, address: Word, frame: Word) -> Word:
    """Makes the call that a LAUNCH_ON_GPU describes, and returns the driver's status."""
    given, first = Instruction(address, frame), 6
    pointers = code.stack_words(count := given.operand_count - first)
    with code.count(count) as i:
        pointers[i] = frame.at(given.operands[i + first])
    shape = given[3], 1, 1, given[4], 1, 1
    return code.call(given[0], given[2], *shape, 0, given[5], pointers, 0) & 0xFFFFFFFF


@subroutine
def _apply(code: Code, function: Word, words: Word, objects: Word, count: Word, out: Word) -> Word:
    """Calls a Python function on words, of which the first are objects and the rest integers.

    It stores any integer that this returns at `out`, and returns 0 if it raises.
    """
    with code.count(count, start=objects) as i:
        words[i] = code.call("PyLong_FromLongLong", words[i])
    result = Variable(code, 0)
    with code.when(code.call("PyErr_Occurred").equals(0)):
        result.set(code.call("PyObject_VectorcallDict", function, words, count, 0))
    with code.count(count, start=objects) as i:
        code.call("Py_DecRef", words[i])
    with code.when(result.get()):
        with code.when(code.call("PyIndex_Check", result.get()) & 0xFFFFFFFF):
            out[0] = code.call("PyLong_AsLongLong", result.get())
        code.call("Py_DecRef", result.get())
    return result.get()


def _gather(code: Code, given: Instruction, first: int, words: Word) -> None:
    with code.count(given.operand_count - first) as i:
        words[i] = given[i + first]


@subroutine
def _call_method(code: Code, address: Word, frame: Word) -> Word:
    given, first = Instruction(address, frame), 3
    _gather(code, given, first, words := code.stack_words(count := given.operand_count - first))
    return _apply(code, given[1], words, given[2], count, frame.at(given.operands[0]))


@subroutine
def _call_on_words(code: Code, address: Word, frame: Word) -> Word:
    given, first, words = Instruction(address, frame), 3, code.stack_words(3)
    array = code.call("malloc", nbytes := (given.operand_count - first) * WORD_BYTES)
    with code.when(array.equals(0)):
        code.return_(code.call("PyErr_NoMemory"))
    _gather(code, given, first, array)
    words[0], words[1], words[2] = given[2], array, nbytes
    result = _apply(code, given[1], words, 1, 3, frame.at(given.operands[0]))
    code.call("free", array)
    return result


@subroutine
def _call_observers(code: Code, state: Word, address: Word) -> Word:
    """Carries out an OBSERVE, and returns 0 or RAISED.

    A signal handler may raise within the observers. Once an argument has been written, the call
    goes on unobserved, and raises that error when its writes are complete.
    """
    given, words = Instruction(address, state[Job.FRAME]), code.stack_words(4)
    words[3] = now(code, state.at(State.WATCH)) - state[State.OBSERVED_AT]
    words[0], words[1], words[2] = given[1], given[2], given.frame
    take_gil(code, state)
    with code.when(_apply(code, given[0], words, 0, 4, words).equals(0)):
        with code.when(state[State.HAS_WRITTEN].equals(0)):
            code.return_(RAISED)
        code.call("PyErr_Fetch", *(state.at(State.DEFERRED_ERROR + n) for n in range(3)))
        state[State.OBSERVED_AT] = 0
        code.return_(0)
    state[State.OBSERVED_AT] = now(code, state.at(State.WATCH))
    return code.word(0)


class _Interpreter:
    """Emits the dispatch loop. Each method that is named after an opcode emits its handler."""

    def __init__(self, code: Code, state: Word, arguments: Word, count: Word) -> None:
        self.code, self.state, self.arguments, self.count = code, state, arguments, count
        self.table, self.frame = state[State.TABLE], state[Job.FRAME]
        self.next = Variable(code, self.table[Table.CODE])

    def emit(self) -> None:
        code = self.code
        with code.while_(lambda: code.word(1)):
            address = self.next.get()
            with code.switch(address[0]) as case:
                for opcode in Opcode:
                    with case(opcode):
                        self._emit_case(opcode, address)

    def _emit_case(self, opcode: Opcode, address: Word) -> None:
        if opcode not in _ARITHMETIC:
            self.next.set(address.at(address[1]))
            getattr(self, f"_{opcode.name.lower()}")(Instruction(address, self.frame))
            return
        self.next.set(address.at(4))
        given = Instruction(address, self.frame, first=1)
        left, right = given[1], given[2]
        is_lost = left.equals(OVERFLOWED) | right.equals(OVERFLOWED)
        given[0] = is_lost.choose(OVERFLOWED, _ARITHMETIC[opcode](left, right))

    def _end_if(self, condition: Word, status: Word | int) -> None:
        with self.code.when(condition):
            self.code.return_(status)

    def _move(self, given: Instruction) -> None:
        """Copies a register. Operands: result, value."""
        given[0] = given[1]

    def _locate(self, given: Instruction) -> None:
        """Takes a register's address. Operands: result, register."""
        given[0] = self.frame.at(given.operands[1])

    def _load_byte(self, given: Instruction) -> None:
        """Loads a byte. Operands: result, address."""
        given[0] = given[1].read_narrow(8)

    def _load_word(self, given: Instruction) -> None:
        """Loads a word. Operands: result, address."""
        given[0] = given[1].read_narrow(64)

    def _guard(self, given: Instruction) -> None:
        """Ends the call if a value is too small.

        Operands: the value, its least, and a Python function of the frame that raises the error. If
        that function is 0, the plan ends with MISMATCH.
        """
        with self.code.when(given[0] < given[1]):
            self._end_if(given[2].equals(0), MISMATCH)
            call_python(self.code, self.state, given[2], self.frame)
            self.code.return_(RAISED)

    def _jump_unless_less(self, given: Instruction) -> None:
        """Jumps unless `left < right`. Operands: left, right, label."""
        with self.code.when((given[0] < given[1]).equals(0)):
            self.next.set(given.target(2))

    def _step(self, given: Instruction) -> None:
        """Advances a counter, and jumps at its bound. Operands: counter, step, bound, label."""
        with self.code.when(given[1].is_below(given[2] - given[0]).equals(0)):
            self.next.set(given.target(3))
        given[0] = given[0] + given[1]

    def _repeat(self, given: Instruction) -> None:
        """Takes a loop's back edge, and now and then polls for signals. Operand: label.

        No worker is busy here, so the child of a signal handler that forks can carry on.
        """
        code, state, watch = self.code, self.state, self.state.at(State.WATCH)
        self.next.set(given.target(0))
        count_work(code, state, WORK_PER_STEP)
        with code.when(
            (state[State.WORK] > state[State.NEXT_POLL]) & watch[Watch.DEADLINE].differs(0)
        ):
            state[State.NEXT_POLL] = state[State.WORK] + WORK_BETWEEN_POLLS
            self._end_if(emit_poll(code, watch).equals(RAISED), RAISED)

    def _return(self, given: Instruction) -> None:
        """Ends the plan. Operand: its status."""
        self.code.return_(given[0])

    def _argument(self, position: Word) -> Word:
        return self.arguments.at(position * len(Argument))

    def _match_types(self, given: Instruction) -> None:
        """Ends with MISMATCH unless the arguments have these types and ranks.

        Operands, for each argument: a result for its address, its type, its rank.
        """
        self._end_if((self.count * 3).differs(given.operand_count), MISMATCH)
        with self.code.count(self.count) as i:
            argument = self._argument(i)
            is_other = argument[Argument.TYPE].differs(given[i * 3 + 1])
            self._end_if(is_other | argument[Argument.RANK].differs(given[i * 3 + 2]), MISMATCH)
            given[i * 3] = argument[Argument.DATA]

    def _read_extent(self, given: Instruction) -> None:
        """Reads a size from an argument's shape. Operands: result, argument, axis."""
        given[0] = self._argument(given[1])[Argument.SHAPE][given[2]]

    def _read_stride(self, given: Instruction) -> None:
        """Reads one of an argument's strides. Operands: result, argument, axis."""
        given[0] = self._argument(given[1])[Argument.STRIDES][given[2]]

    @contextmanager
    def _each_argument(self, leading: int) -> Iterator[tuple[Word, Word]]:
        """Yields an argument and its first operand, given `leading` ones and one per axis."""
        first = Variable(self.code, 0)
        with self.code.count(self.count) as i:
            yield (argument := self._argument(i)), first.get()
            first.set(first.get() + argument[Argument.RANK] + leading)

    def _match_shapes(self, given: Instruction) -> None:
        """Ends with MISMATCH unless the operands are the arguments' shapes, in order."""
        with (
            self._each_argument(0) as (argument, first),
            self.code.count(argument[Argument.RANK]) as axis,
        ):
            self._end_if(argument[Argument.SHAPE][axis].differs(given[first + axis]), MISMATCH)

    def _match_layouts(self, given: Instruction) -> None:
        """Ends with MISMATCH unless the arguments have these flags and strides.

        Operands, for each argument: the flags that it needs, then its strides. The stride of an
        axis of one element does not matter, nor does any of an empty array.
        """
        with self._each_argument(1) as (argument, first):
            flags = argument[Argument.FLAGS] & (given[first] | Flag.SWAPPED)
            self._end_if(flags.differs(given[first]), MISMATCH)
            differs, is_empty = Variable(self.code, 0), Variable(self.code, 0)
            with self.code.count(argument[Argument.RANK]) as axis:
                extent, stride = argument[Argument.SHAPE][axis], argument[Argument.STRIDES][axis]
                differs.set(differs.get() | (extent > 1) & stride.differs(given[first + axis + 1]))
                is_empty.set(is_empty.get() | extent.equals(0))
            self._end_if(differs.get() > is_empty.get(), MISMATCH)

    def _match_bounds(self, given: Instruction) -> None:
        """Ends with MISMATCH if a value is out of range. Operands, for each: value, least, most."""
        with self.code.count(given.operand_count, step=3) as i:
            self._end_if((given[i] < given[i + 1]) | (given[i] > given[i + 2]), MISMATCH)

    def _test_overlap(self, given: Instruction) -> None:
        """Finds whether an argument that is written may overlap another.

        Operands: result, the first of some free registers, a record, the number of arguments that
        are written, and then for each argument, those first: its position, and its span from its
        address.

        The test sorts, so it is skipped for the spans that passed it last, which the record
        holds after a lock. A thread that finds it locked does without: a mixture of two calls'
        spans has passed no test.
        """
        code, spans, lock = self.code, self.frame.at(given.operands[1]), given[2]
        count = given.operand_count // 3 - 1
        with code.count(count) as i:
            argument = self._argument(given[i * 3 + 4])
            start = (argument[Argument.FLAGS] & Flag.SCALAR).choose(0, argument[Argument.DATA])
            spans[i * 2] = start + given[i * 3 + 5]
            spans[i * 2 + 1] = (start + given[i * 3 + 6]) * 2 + (i < given[3])
        has_lock, size = lock.update_atomic("xchg", 1).equals(0), count * 2 * WORD_BYTES
        is_new, overlaps = Variable(code, 1), Variable(code, 0)
        with code.when(has_lock):
            is_new.set(code.call("memcmp", spans, lock.at(1), size) & 0xFFFFFFFF)
        with code.when(is_new.get()):
            with code.when(has_lock):
                code.call("memcpy", lock.at(1), spans, size)
            overlaps.set(any_written_span_meets(code, spans, count))
            with code.when(has_lock & overlaps.get()):
                lock[1] = OVERFLOWED
        with code.when(has_lock):
            lock.write_atomic(0)
        given[0] = overlaps.get()

    def _take_block(self, size: Word, refusal: Word) -> Word:
        block = blocks.take_block(self.code, self.state, size, refusal)
        self._end_if(block.equals(0), RAISED)
        return block

    def _allocate(self, given: Instruction) -> None:
        """Allocates a block.

        Operands: result, bytes, and a Python function of the frame that raises if there is no room.
        """
        block = self._take_block(given[1], given[2])
        blocks.push(self.state.at(State.USED_BLOCKS), block)
        given[0] = block[Block.ADDRESS]

    def _adopt(self, given: Instruction) -> None:
        """Makes a block of an array that the latest CALL_PYTHON gave. Operands: result, array."""
        block = blocks.adopt(self.code, self.state, given[1])
        self._end_if(block.equals(0), RAISED)
        given[0] = block[Block.ADDRESS]

    def _mark(self, given: Instruction) -> None:
        """Notes which blocks are in use, for a later COLLECT. Operand: result."""
        given[0] = self.state[State.USED_BLOCKS]

    def _collect(self, given: Instruction) -> None:
        """Frees the dead blocks above a mark. Operands: the mark, then the live addresses."""
        blocks.emit_collection(self.code, self.state, given)

    def _reserve_scratch(self, given: Instruction) -> None:
        """Grows the scratch. Operands: bytes for each thread, bytes in all, ALLOCATE's function."""
        code, state = self.code, self.state
        with code.when(state[Job.SCRATCH_PER_THREAD].is_below(given[0])):
            with code.when(state[State.SCRATCH_BLOCK]):
                blocks.push(state.at(State.IDLE_BLOCKS), state[State.SCRATCH_BLOCK])
                state[State.SCRATCH_BLOCK] = 0
            block = self._take_block(given[1], given[2])
            blocks.push(state.at(State.SCRATCH_BLOCK), block)
            state[Job.SCRATCH], state[Job.SCRATCH_PER_THREAD] = block[Block.ADDRESS], given[0]

    def _new_result(self, given: Instruction) -> None:
        """Makes a result's Python object. `blocks.Result` lists the operands."""
        self._end_if(blocks.new_result(self.code, self.state, given.address).equals(0), RAISED)

    def _clear(self, given: Instruction) -> None:
        """Fills memory with zeros. Operands: address, bytes."""
        count_work(self.code, self.state, given[1])
        self.code.call("memset", given[0], 0, given[1])

    def _copy(self, given: Instruction) -> None:
        """Copies memory. Operands: destination, source, bytes."""
        self.code.call("memcpy", given[0], given[1], given[2])

    def _count_threads(self, given: Instruction) -> None:
        """Finds how many threads the call may use. Operand: result."""
        code, count = self.code, Variable(self.code, self.table[Table.THREADS])
        with code.when(function := self.table[Table.COUNT_THREADS]):
            count.set(integer_in(code, code.call("PyObject_CallNoArgs", function)))
            self._end_if(count.get().equals(-1), RAISED)
        given[0] = self.state[State.THREADS] = count.get()

    def _launch(self, given: Instruction) -> None:
        """Runs kernels. The operands are a `launch.Limits`, and then the calls."""
        status = emit_launch(self.code, self.state, given)
        self._end_if(status, status)

    def _launch_on_gpu(self, given: Instruction) -> None:
        """Queues a kernel, unless it has no blocks. The driver may wait, so the GIL is released.

        Operands: a C function like cuLaunchKernel, a Python function that raises the error for its
        status, the kernel, its blocks, its threads, the stream, and then the parameters.
        """
        code = self.code
        with code.when(given[3] > 0):
            count_work(code, self.state, WORK_TO_RELEASE_GIL)
            with code.when(status := _queue_kernel(code, given.address, self.frame)):
                call_python(code, self.state, given[1], status)
                code.return_(RAISED)

    def _observe(self, given: Instruction) -> None:
        """Tells any observers that a launch begins or has ended.

        Operands: an `observing.Sites`, the launch's number in that, and whether it has ended.
        """
        with self.code.when(self.state[State.OBSERVED_AT]):
            self._end_if(_call_observers(self.code, self.state, given.address), RAISED)

    def _begin_writes(self, given: Instruction) -> None:
        """Marks the first write to an argument. Operand: whether a later launch may be parallel.

        If so the workers are started now, because that runs Python, and with it any signal
        handlers.
        """
        with self.code.when(self.state[State.HAS_WRITTEN].equals(0) & given[0].differs(0)):
            self._end_if(start_workers(self.code, self.state), RAISED)
        self.state[State.HAS_WRITTEN] = 1

    def _call_python(self, given: Instruction) -> None:
        """Calls its operand on the frame, and keeps the result alive until the next such call."""
        code, state = self.code, self.state
        # The arrays of earlier calls are freed first, so that this one finds their memory.
        take_gil(code, state)
        code.call("Py_DecRef", state[State.HELD])
        blocks.free_smaller(code, state, state.at(State.IDLE_BLOCKS), 1)
        state[State.HELD] = result = call_python(code, state, given[0], self.frame)
        self._end_if(result.equals(0), RAISED)

    def _call_method(self, given: Instruction) -> None:
        """Calls a Python function on some objects and integers, for an integer or None.

        Operands: result, the function, the number of objects, the objects, and then the integers.
        """
        take_gil(self.code, self.state)
        self._end_if(_call_method(self.code, given.address, self.frame).equals(0), RAISED)

    def _call_on_words(self, given: Instruction) -> None:
        """Calls a Python function on an object, and the address and bytes of an array of words.

        Operands: result, the function, the object, and then the words.
        """
        take_gil(self.code, self.state)
        self._end_if(_call_on_words(self.code, given.address, self.frame).equals(0), RAISED)

    def _call_driver(self, given: Instruction) -> None:
        """Calls a C function for its status.

        Operands: result, whether it may wait and so needs the GIL released, the function, and four
        arguments, of which it may ignore some.
        """
        count_work(self.code, self.state, given[1] * WORK_TO_RELEASE_GIL)
        given[0] = self.code.call(*(given[n] for n in range(2, 7))) & 0xFFFFFFFF

    def _call_native(self, given: Instruction) -> None:
        """Calls its first operand on the frame and the address of the other operands."""
        self.code.call(given[0], self.frame, given.operands.at(1))


@subroutine
def _execute(code: Code, state: Word, arguments: Word, count: Word) -> None:
    """Returns 0 if the plan has run to its end, and else RAISED, NOT_RUN or MISMATCH."""
    _Interpreter(code, state, arguments, count).emit()


def _pack(code: Code, table: Word, results: Word) -> Word:
    """Moves the results into a tuple. A single NumPy array is returned as it is."""
    packed, count = Variable(code, 0), table[Table.RESULT_COUNT]
    with code.either(count.equals(1) & table[Table.ADDRESS_OF].equals(0)) as (then, otherwise):
        with then:
            packed.set(results[0])
            results[0] = 0
        with otherwise:
            packed.set(code.call("PyTuple_New", count))
            with code.when(packed.get()), code.count(count) as i:
                code.call("PyTuple_SetItem", packed.get(), i, results[i])
                results[i] = 0
    return packed.get()


def _emit_interpreter(module: ir.Module, symbol: str) -> None:
    """Emits the function that runs a plan.

    That function returns the results, or 0 after an error, or NOT_RUN or MISMATCH.
    """
    code = Code(module, symbol, 3)
    table, arguments, count = code.arguments
    state, on_stack = code.stack_words(State.END), code.stack_words(LARGEST_FRAME_ON_STACK)
    for word in range(State.END):
        state[word] = 0
    constant_count = table[Table.CONSTANT_COUNT]
    memory, words = Variable(code, on_stack), constant_count + table[Table.VARIABLE_COUNT]
    with code.when(words > LARGEST_FRAME_ON_STACK):
        memory.set(blocks.malloc(code, state, words * WORD_BYTES))
        with code.when(memory.get().equals(0)):
            code.return_(0)
    code.call("memcpy", memory.get(), table[Table.CONSTANTS], constant_count * WORD_BYTES)
    state[State.TABLE], state[Job.FRAME] = table, (frame := memory.get().at(constant_count))
    with code.count(table[Table.RESULT_COUNT]) as i:
        frame[i] = 0
    state[State.OBSERVED_AT] = table[Table.OBSERVERS][0]

    status = _execute(code, state, arguments, count)
    take_gil(code, state)
    with code.when(state[State.DEFERRED_ERROR]):
        code.call("PyErr_Restore", *(state[State.DEFERRED_ERROR + n] for n in range(3)))
    status = state[State.DEFERRED_ERROR].choose(RAISED, status)
    outcome = Variable(code, status.at_least(0))
    with code.when(status.equals(0)):
        outcome.set(_pack(code, table, frame))
        blocks.emit_keep_spares(code, state)
    with code.when(outcome.get() < MISMATCH), code.count(table[Table.RESULT_COUNT]) as i:
        code.call("Py_DecRef", frame[i])
    lists = code.count(code.word(State.SCRATCH_BLOCK + 1), start=State.USED_BLOCKS)
    with lists as field, code.when(state[field]):
        blocks.free_smaller(code, state, state.at(field), -1)
    with code.when(state[State.HELD]):
        code.call("Py_DecRef", state[State.HELD])
    with code.when(memory.get().differs(on_stack)):
        code.call("free", memory.get())
    code.return_(outcome.get())


def request_interpreter() -> str:
    """Returns the interpreter's symbol, and starts to compile it unless it is cached."""
    return request_function(f"interpreter {HEADER_WORDS}", _emit_interpreter)


@cache
def interpreter_address() -> int:
    return address_of(request_interpreter())
