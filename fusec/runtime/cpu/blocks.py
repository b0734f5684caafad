"""Allocates the memory that a call needs as it runs: its temporaries, and its results.

Blocks in use form a stack. A collection moves those that are no longer reachable to a list of idle
ones, so the steps of a loop take turns with a few blocks and do not go to the system for more.
Small blocks come from malloc, and large ones are leased through Python (`recycling.py`). A call's
arena and scratch stay as *spares* for the next call, unless that lease is negligible beside them.
"""

from enum import auto

from fusec._private.cpython import HEADER_WORDS
from fusec._private.numpy import NumpyArray
from fusec.costs import NEGLIGIBLE
from fusec.dialects.limits import MAX_RANK, MAX_TENSOR_BYTES
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word, subroutine
from fusec.runtime.cpu.state import (
    Instruction,
    State,
    Table,
    call_python,
    integer_in,
    take_gil,
)
from fusec.runtime.cpu.threads import Job, python_api
from fusec.runtime.matching import Flag
from fusec.targets.cpu.description import CACHE_LINE

_SPARED_LISTS = State.USED_BLOCKS, State.SCRATCH_BLOCK
SPARES_ADDRESS = python_api("PyMem_RawCalloc", len(_SPARED_LISTS), WORD_BYTES)
"""The words that each hold the spare from one of those lists, or 0. They are never freed."""


class Block(Fields):
    NEXT = auto()
    ADDRESS = auto()
    CAPACITY = auto()
    LEASE = auto()
    """The array that owns a large block's memory, or 0 if the memory follows this record."""


def push(head: Word, block: Word) -> None:
    block[Block.NEXT] = head[0]
    head[0] = block


@subroutine
def free_smaller(code: Code, state: Word, head: Word, limit: Word) -> None:
    """Frees the blocks of a list whose capacity is below the limit, which is unsigned."""
    link = Variable(code, head)
    with code.while_(lambda: link.get()[0]):
        block = link.get()[0]
        with code.either(block[Block.CAPACITY].is_below(limit)) as (then, otherwise):
            with then:
                link.get()[0] = block[Block.NEXT]
                with code.when(block[Block.LEASE]):
                    take_gil(code, state)
                    code.call("Py_DecRef", block[Block.LEASE])
                code.call("free", block)
            with otherwise:
                link.set(block.at(Block.NEXT))


@subroutine
def malloc(code: Code, state: Word, size: Word) -> Word:
    """Returns the memory, or 0 with MemoryError set."""
    memory = code.call("malloc", size)
    with code.when(memory.equals(0)):
        take_gil(code, state)
        code.call("PyErr_NoMemory")
    return memory


def _is_small(state: Word, size: Word) -> Word:
    """Returns whether malloc serves this size. Python reports one that has overflowed."""
    return size.is_below(state[State.TABLE][Table.SMALLEST_LEASED])


def _is_spared(state: Word, size: Word) -> Word:
    """Returns whether a block of this size would be leased, at a cost that would be noticed."""
    least = state[State.TABLE][Table.SMALLEST_LEASED]
    return (size > least - 1) & (size < least * NEGLIGIBLE)


def emit_keep_spares(code: Code, state: Word) -> None:
    """Exchanges the call's latest block and its scratch for the spares, if they are worth it."""
    for position, field in enumerate(_SPARED_LISTS):
        block = state[field]
        with code.when(block), code.when(_is_spared(state, block[Block.CAPACITY])):
            state[field] = block[Block.NEXT]
            old = state[State.TABLE][Table.SPARES].at(position).update_atomic("xchg", block)
            with code.when(old):
                push(state.at(State.IDLE_BLOCKS), old)


def _take_spares(code: Code, state: Word) -> None:
    for position in range(len(_SPARED_LISTS)):
        spare = state[State.TABLE][Table.SPARES].at(position).update_atomic("xchg", 0)
        with code.when(spare):
            push(state.at(State.IDLE_BLOCKS), spare)


def _is_possible(code: Code, size: Word) -> Word:
    return size.is_below(code.word(MAX_TENSOR_BYTES + 1))


@subroutine
def _refuse(code: Code, state: Word, refusal: Word) -> Word:
    """Has `refusal` raise the op's memory error, unless another kind has been raised. Returns 0."""
    take_gil(code, state)
    with code.when(code.call("PyErr_Occurred")):
        is_full = code.call("PyErr_ExceptionMatches", state[State.TABLE][Table.MEMORY_ERROR])
        with code.when((is_full & 0xFFFFFFFF).equals(0)):
            code.return_(0)
        code.call("PyErr_Clear")
    return call_python(code, state, refusal, state[Job.FRAME])


@subroutine
def _lease(code: Code, state: Word, size: Word, refusal: Word) -> Word:
    """Returns an array of bytes, or 0 after an error."""
    with code.when(_is_possible(code, size)):
        array = call_python(code, state, state[State.TABLE][Table.LEASE], size)
        with code.when(array):
            code.return_(array)
    return _refuse(code, state, refusal)


def _new_block(code: Code, state: Word, size: Word, refusal: Word) -> Word:
    capacity, is_small = Variable(code, 0), _is_small(state, size)
    with code.when(is_small):
        capacity.set(CACHE_LINE)
        with code.while_(lambda: capacity.get() < size):
            capacity.set(capacity.get() * 2)
    block = malloc(code, state, capacity.get() + len(Block) * WORD_BYTES + CACHE_LINE)
    with code.when(block.equals(0)):
        code.return_(0)
    block[Block.ADDRESS] = (block.at(len(Block)) + CACHE_LINE - 1) & -CACHE_LINE
    block[Block.CAPACITY], block[Block.LEASE] = capacity.get(), 0
    with code.when(is_small.equals(0)):
        block[Block.LEASE] = array = _lease(code, state, size, refusal)
        with code.when(array.equals(0)):
            code.call("free", block)
            code.return_(0)
        block[Block.ADDRESS] = array[HEADER_WORDS + NumpyArray.DATA]
        block[Block.CAPACITY] = array[HEADER_WORDS + NumpyArray.SHAPE][0]
    return block


@subroutine
def take_block(code: Code, state: Word, size: Word, refusal: Word) -> Word:
    """Returns the smallest idle block that fits or a new one, on no list, or 0 after an error."""
    idle = state.at(State.IDLE_BLOCKS)
    with code.when(_is_spared(state, size)):
        _take_spares(code, state)
    link, best, least = Variable(code, idle), Variable(code, 0), Variable(code, -1)
    largest = Variable(code, 0)
    with code.while_(lambda: link.get()[0]):
        capacity = link.get()[0][Block.CAPACITY]
        largest.set(largest.get().at_least(capacity))
        with code.when(capacity.is_below(size).equals(0) & capacity.is_below(least.get())):
            best.set(link.get())
            least.set(capacity)
        link.set(link.get()[0].at(Block.NEXT))
    with code.when(best.get()):
        block = best.get()[0]
        best.get()[0] = block[Block.NEXT]
        code.return_(block)
    # All idle blocks are too small. A tensor that grows would leave ever more of those behind, so
    # they are freed, and one that has only just outgrown a block gets room for some more steps.
    has_grown = (largest.get() > size >> 1) & (size > 0)
    free_smaller(code, state, idle, size)
    return _new_block(code, state, has_grown.choose(size + (size >> 2), size), refusal)


@subroutine
def adopt(code: Code, state: Word, array: Word) -> Word:
    """Returns a block in use for an array's memory, or 0. It has no capacity, so is not reused."""
    block = malloc(code, state, len(Block) * WORD_BYTES)
    with code.when(block):
        code.call("Py_IncRef", array)
        block[Block.ADDRESS] = array[HEADER_WORDS + NumpyArray.DATA]
        block[Block.CAPACITY], block[Block.LEASE] = 0, array
        push(state.at(State.USED_BLOCKS), block)
    return block


def emit_collection(code: Code, state: Word, instruction: Instruction) -> None:
    """Makes idle the blocks above the mark, which is operand 0, that no other operand points to."""
    link = Variable(code, state.at(State.USED_BLOCKS))
    with code.while_(lambda: link.get()[0].differs(instruction[0])):
        block, is_live = link.get()[0], Variable(code, 0)
        with code.count(instruction.operand_count, start=1) as position:
            is_live.set(is_live.get() | instruction[position].equals(block[Block.ADDRESS]))
        with code.either(is_live.get()) as (then, otherwise):
            with then:
                link.set(block.at(Block.NEXT))
            with otherwise:
                link.get()[0] = block[Block.NEXT]
                push(state.at(State.IDLE_BLOCKS), block)


class Result(Fields):
    """The operands of NEW_RESULT. The result's shape and its strides follow."""

    ADDRESS = auto()
    OBJECT = auto()
    SIZE = auto()
    REFUSAL = auto()
    """A Python function of the frame, which raises the op's error if there is too little memory."""
    DTYPE = auto()
    NEW_SMALL = auto()
    """This and the next are the functions of a `ForeignResult`, or 0 for a NumPy array."""
    NEW_LARGE = auto()


@subroutine
def _tuple_of(code: Code, words: Word, count: Word) -> Word:
    """Returns a new tuple of ints, or 0 after an error."""
    result = code.call("PyTuple_New", count)
    with code.when(result), code.count(count) as i:
        item = code.call("PyLong_FromLongLong", words[i])
        with code.when(item.equals(0)):
            code.call("Py_DecRef", result)
            code.return_(0)
        code.call("PyTuple_SetItem", result, i, item)
    return result


def _new_array(code: Code, state: Word, given: Instruction, rank: Word, shape: Word) -> None:
    table, size, dtype = state[State.TABLE], given[Result.SIZE], given[Result.DTYPE]
    lease, data, flags = Variable(code, 0), Variable(code, 0), Variable(code, 0)
    with code.when(_is_small(state, size).equals(0)):
        lease.set(_lease(code, state, size, given[Result.REFUSAL]))
        with code.when(lease.get().equals(0)):
            code.return_(0)
        data.set(lease.get()[HEADER_WORDS + NumpyArray.DATA])
        flags.set(Flag.WRITEABLE)
    code.call("Py_IncRef", dtype)
    layout = rank, shape, size.choose(shape.at(rank), 0), data.get(), flags.get(), 0
    given[Result.OBJECT] = array = code.call(
        table[Table.NEW_ARRAY], table[Table.ARRAY_TYPE], dtype, *layout
    )
    with code.when(array.equals(0)):
        code.call("Py_DecRef", lease.get())
        code.return_(0)
    with code.when(lease.get()):
        code.call(table[Table.SET_BASE], array, lease.get())
    given[Result.ADDRESS] = array[HEADER_WORDS + NumpyArray.DATA]


def _new_foreign(code: Code, state: Word, given: Instruction, rank: Word, shape: Word) -> None:
    size, arguments = given[Result.SIZE], code.stack_words(3)
    is_small = _is_small(state, size)
    arguments[0] = _tuple_of(code, shape, rank)
    arguments[1] = _tuple_of(code, shape.at(rank), rank)
    with code.either(is_small) as (then, otherwise):
        with then:
            arguments[2] = given[Result.DTYPE]
            code.call("Py_IncRef", arguments[2])
        with otherwise:
            arguments[2] = code.call("PyLong_FromLongLong", size)
    with code.when(_is_possible(code, size) & code.call("PyErr_Occurred").equals(0)):
        new = is_small.choose(given[Result.NEW_SMALL], given[Result.NEW_LARGE])
        given[Result.OBJECT] = code.call("PyObject_VectorcallDict", new, arguments, 3, 0)
    with code.count(code.word(3)) as i:
        code.call("Py_DecRef", arguments[i])
    with code.when(given[Result.OBJECT].equals(0)):
        code.return_(_refuse(code, state, given[Result.REFUSAL]))
    address_of = state[State.TABLE][Table.ADDRESS_OF]
    address = integer_in(code, code.call("PyObject_CallOneArg", address_of, given[Result.OBJECT]))
    with code.when(address.equals(-1)):
        code.return_(0)
    given[Result.ADDRESS] = address


@subroutine
def new_result(code: Code, state: Word, address: Word) -> Word:
    """Carries out the NEW_RESULT at the address. Returns 1, or 0 after an error."""
    given = Instruction(address, state[Job.FRAME])
    count = given.operand_count - len(Result)
    shape = code.stack_words(2 * MAX_RANK)
    with code.count(count) as i:
        shape[i] = given[i + len(Result)]
    take_gil(code, state)
    with code.either(state[State.TABLE][Table.ADDRESS_OF]) as (then, otherwise):
        with then:
            _new_foreign(code, state, given, count >> 1, shape)
        with otherwise:
            _new_array(code, state, given, count >> 1, shape)
    return code.word(1)
