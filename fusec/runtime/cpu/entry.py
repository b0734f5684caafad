"""The native function behind every call: it describes the arguments and tries each plan."""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from fusec._private.cpython import HEADER_WORDS, METH_FASTCALL, TYPE_WORD
from fusec._private.numpy import BYTE_ORDER_OFFSET, NumpyArray
from fusec.dialects.errors import FusecError
from fusec.extras import install_command
from fusec.runtime.cpu import tensors
from fusec.runtime.cpu.interpreter import request_interpreter
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word, subroutine
from fusec.runtime.cpu.signals import NOT_RUN
from fusec.runtime.cpu.state import MISMATCH, Argument, Table
from fusec.runtime.cpu.threads import python_api
from fusec.runtime.matching import Flag
from fusec.targets.cpu.engine import function_address

MAX_ARGUMENTS = 1 << 15
_MOST_ON_STACK = 256
_SWAPPED = ord(np.dtype(np.int64).newbyteorder().byteorder)
_SAME_TYPES = {
    float: np.float64,
    int: np.int64,
    bool: np.bool_,
    complex: np.complex128,
    np.longlong: np.int64,
    np.ulonglong: np.uint64,
}


class Reading(IntEnum):
    """What the arguments of an entry are."""

    ARRAYS = auto()
    TENSORS = auto()
    """torch's tensors, whose strides are in elements."""
    FOR_GPU = auto()
    """Tensors, scalars, whose bits stand in for their address, and last an object for the rest.

    That object's `read(position)` gives None, or the argument's `packed_layout` and its address.
    """


def packed_layout(kind: int, flags: int, shape: Sequence[int], steps: Sequence[int]) -> bytes:
    return np.array([kind, flags, len(shape), *shape, *steps], np.int64).tobytes()


class _Context(Fields):
    """What the function needs, mostly Python objects. The pairs of _SAME_TYPES follow."""

    PLANS = auto()
    """A list whose one item is the tuple of plans, each a tuple that starts with its `Table`."""
    MISMATCH = auto()
    NOT_RUN = auto()
    READ = auto()
    SCALAR_TYPE = auto()
    ARRAY_TYPE = auto()
    FLOAT_TYPE = auto()
    INT_TYPE = auto()
    BOOL_TYPE = auto()
    READING = auto()
    TORCH = auto()
    FALLBACK = auto()
    """A Python function that makes the calls that no plan has run, or None."""


@subroutine
def _describe_array(code: Code, context: Word, value: Word, record: Word) -> None:
    """Fills in an `Argument`. Any non-array counts as a scalar, read only if its type matches."""
    array, type_ = value.at(HEADER_WORDS), Variable(code, value[TYPE_WORD])
    with code.either(type_.get().equals(context[_Context.ARRAY_TYPE])) as (then, otherwise):
        with then:
            dtype = array[NumpyArray.DTYPE].at(HEADER_WORDS)
            is_swapped = (dtype.at(1) + BYTE_ORDER_OFFSET).read_narrow(8).equals(_SWAPPED)
            writeable = array.at(NumpyArray.FLAGS).read_narrow(32) & Flag.WRITEABLE
            type_.set(dtype[0])
            record[Argument.DATA] = array[NumpyArray.DATA]
            record[Argument.RANK] = array.at(NumpyArray.RANK).read_narrow(32)
            record[Argument.SHAPE] = array[NumpyArray.SHAPE]
            record[Argument.STRIDES] = array[NumpyArray.STRIDES]
            record[Argument.FLAGS] = writeable | is_swapped * Flag.SWAPPED
        with otherwise:
            record[Argument.DATA], record[Argument.RANK] = array, 0
            record[Argument.FLAGS] = Flag.SCALAR
            is_int, is_bool = (
                type_.get().equals(context[x]) for x in (_Context.INT_TYPE, _Context.BOOL_TYPE)
            )
            with code.when(is_int | is_bool):
                overflow = record.at(Argument.SHAPE)
                record[Argument.NUMBER] = code.call("PyLong_AsLongLongAndOverflow", value, overflow)
                record[Argument.DATA] = record.at(Argument.NUMBER)
                type_.set(overflow.read_narrow(32).choose(0, type_.get()))
    for position in range(len(_Context), len(_Context) + 2 * len(_SAME_TYPES), 2):
        type_.set(type_.get().equals(context[position]).choose(context[position + 1], type_.get()))
    record[Argument.TYPE] = type_.get()


def _describe_scalar(code: Code, context: Word, value: Word, record: Word) -> Word:
    """Describes a number that is passed by value, and returns whether this is one."""
    type_, is_scalar = value[TYPE_WORD], Variable(code, 0)
    with code.count(code.word(_Context.BOOL_TYPE + 1), start=_Context.FLOAT_TYPE) as field:
        is_scalar.set(is_scalar.get() | type_.equals(context[field]))
    is_numpy = code.call("PyType_IsSubtype", type_, context[_Context.SCALAR_TYPE]) & 0xFFFFFFFF
    with code.when(is_scalar.get() | is_numpy):
        _describe_array(code, context, value, record)
        record[Argument.DATA] = record[Argument.DATA][0]
    return is_scalar.get() | is_numpy


def _describe_in_python(code: Code, context: Word, call: Word, i: Word, record: Word) -> None:
    record[Argument.TYPE] = record[Argument.RANK] = 0
    code.call("PyErr_Clear")  # Python gives a better error than torch's reader has.
    with code.when(position := code.call("PyLong_FromLongLong", i)):
        pair = code.call("PyObject_CallMethodObjArgs", call, context[_Context.READ], position, 0)
        with code.when(pair), code.when(pair.differs(context[_Context.NOT_RUN])):
            words = code.call("PyBytes_AsString", code.call("PyTuple_GetItem", pair, 0))
            address = code.call("PyLong_AsLongLong", code.call("PyTuple_GetItem", pair, 1))
            record[Argument.DATA], record[Argument.TYPE] = address, words[0]
            record[Argument.FLAGS], record[Argument.RANK] = words[1], words[2]
            record[Argument.SHAPE], record[Argument.STRIDES] = words.at(3), words.at(words[2] + 3)
        code.call("Py_DecRef", pair)
        code.call("Py_DecRef", position)


def _describe_for_gpu(code: Code, context: Word, values: Word, count: Word, records: Word) -> Word:
    torch, call, error = context[_Context.TORCH], values[count - 1], Variable(code, 0)
    has_grad = tensors.is_grad_enabled(code, torch)
    with code.count(count - 1) as i, code.when(error.get().equals(0)):
        value, record = values[i], records.at(i * len(Argument))
        is_plain = tensors.describe_if_plain(code, torch, value, record, has_grad)
        with (
            code.when(is_plain.equals(0)),
            code.when(_describe_scalar(code, context, value, record).equals(0)),
        ):
            _describe_in_python(code, context, call, i, record)
            error.set(code.call("PyErr_Occurred"))
    last = records.at((count - 1) * len(Argument))
    last[Argument.DATA], last[Argument.TYPE] = call, call[TYPE_WORD]
    last[Argument.RANK] = last[Argument.FLAGS] = 0
    return error.get()


def _describe(code: Code, context: Word, values: Word, count: Word, records: Word) -> Word:
    """Fills in an `Argument` for each value, and returns whether an error has been raised."""
    error = Variable(code, 0)
    with code.switch(context[_Context.READING]) as case:
        with case(Reading.ARRAYS), code.count(count) as i:
            _describe_array(code, context, values[i], records.at(i * len(Argument)))
        with case(Reading.TENSORS), code.count(count) as i, code.when(error.get().equals(0)):
            record = records.at(i * len(Argument))
            error.set(tensors.describe(code, context[_Context.TORCH], values[i], record).equals(0))
        with case(Reading.FOR_GPU):
            error.set(_describe_for_gpu(code, context, values, count, records))
    return error.get()


def _try_plans(code: Code, context: Word, records: Word, count: Word) -> Word:
    # This gives a new reference. Another thread could free the plans behind a borrowed one.
    plans = code.call("PySequence_GetItem", context[_Context.PLANS], 0)
    outcome = Variable(code, MISMATCH)
    with (
        code.count(code.call("PyTuple_Size", plans)) as i,
        code.when(outcome.get().equals(MISMATCH)),
    ):
        plan = code.call("PyTuple_GetItem", plans, i)
        table = code.call("PyTuple_GetItem", plan, 0)[HEADER_WORDS + NumpyArray.DATA]
        outcome.set(code.call(table[Table.INTERPRETER], table, records, count))
    code.call("Py_DecRef", plans)
    for status, field in (MISMATCH, _Context.MISMATCH), (NOT_RUN, _Context.NOT_RUN):
        with code.when(outcome.get().equals(status)):
            outcome.set(context[field])
            code.call("Py_IncRef", context[field])
    return outcome.get()


def _emit_entry(module: ir.Module, symbol: str) -> None:
    """Emits a METH_FASTCALL function, whose `self` is a tuple that starts with the context."""
    code = Code(module, symbol, 3)
    owner, values, count = code.arguments
    records = Variable(code, on_stack := code.stack_words(_MOST_ON_STACK * len(Argument)))
    context = code.call("PyTuple_GetItem", owner, 0)[HEADER_WORDS + NumpyArray.DATA]
    with code.when(count > _MOST_ON_STACK):
        records.set(code.call("malloc", count * len(Argument) * WORD_BYTES))
        with code.when(records.get().equals(0)):
            code.return_(code.call("PyErr_NoMemory"))
    result = Variable(code, 0)
    with code.when(_describe(code, context, values, count, records.get()).equals(0)):
        result.set(_try_plans(code, context, records.get(), count))
    with code.when(records.get().differs(on_stack)):
        code.call("free", records.get())
    none, fallback = context[_Context.NOT_RUN], context[_Context.FALLBACK]
    with code.when(result.get().equals(none) & fallback.differs(none)):
        code.call("Py_DecRef", none)
        result.set(code.call("PyObject_VectorcallDict", fallback, values, count, 0))
    code.return_(result.get())


_NAME = ctypes.create_string_buffer(b"fusec")
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _method() -> ctypes.Array[ctypes.c_int64]:
    """Returns a PyMethodDef. It is never freed: threads that race here each use their own."""
    address = function_address(f"entry {HEADER_WORDS}", _emit_entry)
    request_interpreter()  # It is compiled while the first function goes through the passes.
    method = (ctypes.c_int64 * 4).from_address(python_api("PyMem_RawCalloc", 4, WORD_BYTES))
    method[:3] = [ctypes.addressof(_NAME), address, METH_FASTCALL]
    return method


def runner(
    plans: list[tuple[Any, ...]],
    reading: Reading = Reading.ARRAYS,
    mismatch: object = None,
    fallback: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns a function that runs the first plan in `plans[0]` that matches its arguments.

    That function returns `mismatch` if none does. It returns None, having done nothing, if an
    argument that would be written may overlap another, or a signal handler has forked. With a
    `fallback`, it calls that in place of returning None.
    """
    if reading is Reading.TENSORS and not tensors.enable():
        raise FusecError(f"this version of torch is not supported; run: {install_command('torch')}")
    objects = plans, mismatch, None, "read", np.generic, np.ndarray, float, int, bool
    pairs = (id(each) for pair in _SAME_TYPES.items() for each in pair)
    words = *map(id, objects), reading, tensors.TORCH.ctypes.data, id(fallback), *pairs
    return _new_function(_method(), (np.array(words, np.int64), objects, fallback), None)  # type: ignore[no-any-return]
