"""The native function behind every call: it finds the plan for the arguments and carries it out.

It is the same for all programs. A plan is a table, made in Python once for each combination of
argument types, shapes and strides, so a later call runs no Python but the allocation of results.

Nothing here counts on the GIL to keep other threads out, since a free-threaded Python has none. A
call owns a reference to its plan, and the one part of a table that changes has a lock.
"""

import ctypes
from collections.abc import Callable
from enum import auto
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir

from fusec.runtime.ir_builder import WORD_BYTES, Code, Fields, Variable, Word
from fusec.runtime.signals import NOT_RUN, Watch, emit_start
from fusec.runtime.threads import LINE_WORDS, POOL_ADDRESS, Job, Pool, emit_launch, python_api
from fusec.targets.cpu.description import CACHE_LINE
from fusec.targets.cpu.engine import Emit, function_address

MAX_ARGUMENTS = 1 << 15


class Table(Fields):
    """A plan. Its bases are the arguments, then what the allocators return, then address 0."""

    ALLOCATORS = auto()
    """Python callables that return arrays: the results, and then any scratch."""
    ALLOCATOR_COUNT = auto()
    RESULT_COUNT = auto()
    STEPS = auto()
    STEP_COUNT = auto()
    SPANS = auto()
    """For each argument, the offsets at which its memory starts and ends."""
    DISJOINT_BASES = auto()
    """A lock, and then the arguments' addresses when they last passed the test of overlap."""
    WRITTEN = auto()
    WRITTEN_COUNT = auto()
    SCRATCH_PER_THREAD = auto()
    """The threads' parts lie at the start of the scratch."""
    RELEASES_GIL = auto()
    NEEDS_WORKERS = auto()
    WATCHED_STEPS = auto()
    """The number of steps, from the first, during which signals are handled."""
    MAIN_THREAD = auto()
    """The address of the identifier of the one thread that can handle them."""
    POLL = auto()


class Step(Fields):
    """Zeroes CLEAR_BYTES at a place, runs the items, and calls FAILURE if the place is set."""

    BASE = auto()
    OFFSET = auto()
    CLEAR_BYTES = auto()
    ITEMS = auto()
    ITEM_COUNT = auto()
    IS_PARALLEL = auto()
    FAILURE = auto()


class _Context(Fields):
    """Addresses that differ between processes, and so cannot be part of cached code."""

    POOL = auto()
    NONE = auto()
    ARRAY_TYPE = auto()
    INT_TYPE = auto()


class _Array(Fields):
    """NumPy's PyArrayObject, after the object's header."""

    DATA = auto()
    RANK = auto()
    SHAPE = auto()
    STRIDES = auto()
    BASE = auto()
    DTYPE = auto()
    FLAGS = auto()


_HEADER_WORDS = object.__basicsize__ // WORD_BYTES
_TYPE = _HEADER_WORDS - 1
_PAYLOAD = _HEADER_WORDS
_WRITEABLE = 0x400
_METH_FASTCALL = 0x80


def emit_overlap_test(code: Code, table: Word, bases: Word, count: Word) -> Word:
    """Whether an argument that is written may overlap another.

    The test is quadratic, so it is skipped for the addresses that passed it last. A thread that
    finds those locked does without them: a mixture of two calls' addresses has passed no test.
    """
    overlaps = Variable(code, 0)
    with code.when(table[Table.WRITTEN_COUNT]):
        spans, lock, size = table[Table.SPANS], table[Table.DISJOINT_BASES], count * WORD_BYTES
        has_lock, is_new = lock.update_atomic("xchg", 1).equals(0), Variable(code, 1)
        with code.when(has_lock):
            is_new.set(code.call("memcmp", bases, lock.at(1), size) & 0xFFFFFFFF)
        with code.when(is_new.get()):
            with code.count(table[Table.WRITTEN_COUNT]) as position:
                i = table[Table.WRITTEN][position]
                start, end = bases[i] + spans[i * 2], bases[i] + spans[i * 2 + 1]
                with code.count(count) as j:
                    meets = (start < bases[j] + spans[j * 2 + 1]) & (bases[j] + spans[j * 2] < end)
                    overlaps.set(overlaps.get() | meets & i.differs(j))
            with code.when(has_lock & overlaps.get().equals(0)):
                code.call("memcpy", lock.at(1), bases, size)
        with code.when(has_lock):
            lock.write_atomic(0)
    return overlaps.get()


def emit_steps(
    code: Code, table: Word, bases: Word, count: Word, launch: Callable[[Word, Word], None]
) -> Word:
    """Gives the FAILURE of the first check that fails, what `emit_poll` ended the call with, or 0.

    It releases the GIL unless the work is tiny.
    """
    job = code.stack_words(LINE_WORDS + len(Watch))
    job[Job.BASES] = bases
    job[Job.SCRATCH] = bases[count + table[Table.RESULT_COUNT]]
    job[Job.SCRATCH_PER_THREAD] = table[Table.SCRATCH_PER_THREAD]
    job[Job.POLL] = table[Table.POLL]
    job[Job.WATCH] = job[Job.ENDING] = job[Job.WORKING] = 0
    thread_state = Variable(code, 0)
    with code.when(table[Table.RELEASES_GIL]):
        thread_state.set(code.call("PyEval_SaveThread"))
        with (
            code.when(table[Table.WATCHED_STEPS]),
            code.when(code.call("PyThread_get_thread_ident").equals(table[Table.MAIN_THREAD][0])),
        ):
            job[Job.WATCH] = job.at(LINE_WORDS)
            emit_start(code, job[Job.WATCH], thread_state.get())
    failure = Variable(code, 0)
    with code.count(table[Table.STEP_COUNT]) as number, code.when(failure.get().equals(0)):
        step = table[Table.STEPS].at(number * len(Step))
        with code.when(number.equals(table[Table.WATCHED_STEPS])):
            job[Job.WATCH] = 0
        place = bases[step[Step.BASE]] + step[Step.OFFSET]
        with code.when(step[Step.CLEAR_BYTES]):
            code.call("memset", place, 0, step[Step.CLEAR_BYTES])
        job[Job.ITEMS], job[Job.COUNT] = step[Step.ITEMS], step[Step.ITEM_COUNT]
        launch(job, step[Step.IS_PARALLEL])
        failure.set(job[Job.ENDING])
        with code.when(step[Step.FAILURE]), code.when(place.read_narrow(8)):
            failure.set(step[Step.FAILURE])
    with code.when(thread_state.get()):
        code.call("PyEval_RestoreThread", thread_state.get())
    return failure.get()


class _Call:
    """A METH_FASTCALL function whose `self` is the pair (plans, context)."""

    def __init__(self, module: ir.Module, symbol: str) -> None:
        self.code = code = Code(module, symbol, 3)
        self.owner, self.arguments, self.count = code.arguments
        self.context = code.call("PyTuple_GetItem", self.owner, 1)[_PAYLOAD + _Array.DATA]

    def give_up(self, plan: Word | int) -> None:
        self.code.call("Py_DecRef", plan)
        self.code.call("Py_IncRef", self.context[_Context.NONE])
        self.code.return_(self.context[_Context.NONE])

    def has_type(self, argument: Word, type_: _Context) -> Word:
        return argument[_TYPE].equals(self.context[type_])

    def key(self) -> Word:
        """Bytes with every argument's type and, for an array, all but its address."""
        code = self.code
        size = Variable(code, self.count)
        with (
            code.count(self.count) as i,
            code.when(self.has_type(self.arguments[i], _Context.ARRAY_TYPE)),
        ):
            size.set(
                size.get() + self.arguments[i].at(_PAYLOAD + _Array.RANK).read_narrow(32) * 2 + 2
            )
        key = code.call("PyBytes_FromStringAndSize", 0, size.get() * WORD_BYTES)
        with code.when(key.equals(0)):
            code.return_(0)
        cursor = Variable(code, code.call("PyBytes_AsString", key))

        def append(word: Word) -> None:
            cursor.get()[0] = word
            cursor.set(cursor.get().at(1))

        with code.count(self.count) as i:
            append(self.arguments[i][_TYPE])
            with code.when(self.has_type(self.arguments[i], _Context.ARRAY_TYPE)):
                array = self.arguments[i].at(_PAYLOAD)
                rank = array.at(_Array.RANK).read_narrow(32)
                append(array[_Array.DTYPE])
                append(array.at(_Array.FLAGS).read_narrow(32) & _WRITEABLE | rank)
                with code.count(rank) as axis:
                    append(array[_Array.SHAPE][axis])
                    append(array[_Array.STRIDES][axis])
        return key

    def run(self) -> None:
        code = self.code
        key = self.key()
        # This gives a new reference. Another thread could free the plan behind a borrowed one.
        plan = code.call("PyObject_GetItem", code.call("PyTuple_GetItem", self.owner, 0), key)
        code.call("Py_DecRef", key)
        with code.when(plan.equals(0)):
            code.call("PyErr_Clear")
            self.give_up(0)
        table = code.call("PyTuple_GetItem", plan, 0)[_PAYLOAD + _Array.DATA]
        with code.when(
            table[Table.NEEDS_WORKERS] & self.context[_Context.POOL][Pool.THREADS].equals(0)
        ):
            self.give_up(plan)
        bases = code.stack_words(self.count + table[Table.ALLOCATOR_COUNT] + 1)
        self._find_arguments(plan, bases)
        with code.when(emit_overlap_test(code, table, bases, self.count)):
            self.give_up(plan)

        arrays = code.stack_words(table[Table.ALLOCATOR_COUNT])
        allocated = self._allocate(table, bases, arrays)
        result = Variable(code, 0)
        with code.when(allocated.equals(table[Table.ALLOCATOR_COUNT])):
            launch = partial(emit_launch, code, self.context[_Context.POOL])
            failure = emit_steps(code, table, bases, self.count, launch)
            with code.when(failure.equals(NOT_RUN)):
                result.set(self.context[_Context.NONE])
                code.call("Py_IncRef", result.get())
            with code.when(failure > NOT_RUN):
                code.call("PyObject_CallNoArgs", failure)
            with code.when(failure.equals(0)):
                result.set(self._pack(arrays, table[Table.RESULT_COUNT]))
        with code.count(allocated) as i:
            code.call("Py_DecRef", arrays[i])
        code.call("Py_DecRef", plan)
        code.return_(result.get())

    def _find_arguments(self, plan: Word, bases: Word) -> None:
        """A Python float or int is passed as an f64 or i64 tensor of rank 0."""
        code = self.code
        numbers = code.stack_words(self.count)
        overflowed = code.stack_words(1)
        with code.count(self.count) as i:
            argument = self.arguments[i]
            numbers[i] = argument[_PAYLOAD]
            bases[i] = numbers.at(i)
            with code.when(self.has_type(argument, _Context.ARRAY_TYPE)):
                bases[i] = argument[_PAYLOAD + _Array.DATA]
            with code.when(self.has_type(argument, _Context.INT_TYPE)):
                numbers[i] = code.call("PyLong_AsLongLongAndOverflow", argument, overflowed)
                with code.when(overflowed.read_narrow(32)):
                    self.give_up(plan)

    def _allocate(self, table: Word, bases: Word, arrays: Word) -> Word:
        """Calls the allocators until one fails. Gives the number that did not."""
        code, wanted = self.code, table[Table.ALLOCATOR_COUNT]
        done, failed = Variable(code, 0), Variable(code, 0)
        with code.while_(lambda: (done.get() < wanted) & failed.get().equals(0)):
            i = done.get()
            arrays[i] = code.call("PyObject_CallNoArgs", table[Table.ALLOCATORS][i])
            failed.set(arrays[i].equals(0))
            with code.when(arrays[i]):
                data = arrays[i][_PAYLOAD + _Array.DATA]
                bases[self.count + i] = data
                with code.when(i.equals(table[Table.RESULT_COUNT])):
                    bases[self.count + i] = (data + (CACHE_LINE - 1)) & -CACHE_LINE
                done.set(i + 1)
        bases[self.count + wanted] = 0
        return done.get()

    def _pack(self, arrays: Word, count: Word) -> Word:
        """A new reference to the one result, or to a tuple of them."""
        code = self.code
        packed = Variable(code, 0)
        with code.when(count.equals(1)):
            packed.set(arrays[0])
            code.call("Py_IncRef", arrays[0])
        with code.when(count.differs(1)):
            packed.set(code.call("PyTuple_New", count))
            with code.when(packed.get()), code.count(count) as i:
                code.call("Py_IncRef", arrays[i])
                code.call("PyTuple_SetItem", packed.get(), i, arrays[i])
        return packed.get()


def _emit_run(module: ir.Module, symbol: str) -> None:
    _Call(module, symbol).run()


def _emit_key(module: ir.Module, symbol: str) -> None:
    call = _Call(module, symbol)
    call.code.return_(call.key())


_CONTEXT = np.array([POOL_ADDRESS, id(None), id(np.ndarray), id(int)], np.int64)
_NAME = ctypes.create_string_buffer(b"fusec")


@cache
def _method(emit: Emit) -> ctypes.Array[ctypes.c_int64]:
    """A PyMethodDef. It is never freed: threads that get here at once each use their own."""
    address = function_address(f"{emit.__name__} {_HEADER_WORDS}", emit)
    method = (ctypes.c_int64 * 4).from_address(python_api("PyMem_RawCalloc", 4, WORD_BYTES))
    method[:3] = [ctypes.addressof(_NAME), address, _METH_FASTCALL]
    return method


def _bind(emit: Emit, plans: dict[bytes, Any]) -> Callable[..., Any]:
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(_method(emit), (plans, _CONTEXT), None)  # type: ignore[no-any-return]


def runner(plans: dict[bytes, Any]) -> Callable[..., Any]:
    """A function that runs the plan for its arguments.

    It returns None, having done nothing, if there is no plan, the workers have not been started,
    an argument that would be written may overlap another, or a signal handler has forked.
    """
    return _bind(_emit_run, plans)


@cache
def _key_function() -> Callable[..., bytes]:
    return _bind(_emit_key, {})


def key_of(*arguments: object) -> bytes:
    return _key_function()(*arguments)
