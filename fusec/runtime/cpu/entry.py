"""The native function behind every call: it describes the arguments and tries each plan."""

import ctypes
from collections.abc import Callable
from enum import auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fusec._private.cpython import HEADER_WORDS, METH_FASTCALL, TYPE_WORD
from fusec._private.numpy import BYTE_ORDER_OFFSET, NumpyArray
from fusec.runtime.cpu.interpreter import request_interpreter
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word, subroutine
from fusec.runtime.cpu.signals import NOT_RUN
from fusec.runtime.cpu.state import (
    MISMATCH,
    Argument,
    Table,
    integer_in,
)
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
    np.longlong: np.int64,
    np.ulonglong: np.uint64,
}


class Readers(NamedTuple):
    """The functions that describe a tensor of another library. Its strides are in elements."""

    address: Callable[[Any], int]
    dtype: Callable[[Any], object]
    shape: Callable[[Any], tuple[int, ...]]
    strides: Callable[[Any], tuple[int, ...]]


class _Context(Fields):
    """The Python objects that the function needs. The pairs of _SAME_TYPES follow."""

    PLANS = auto()
    """A list whose one item is the tuple of plans, each a tuple that starts with its `Table`."""
    MISMATCH = auto()
    NOT_RUN = auto()
    ADDRESS = auto()
    DTYPE = auto()
    SHAPE = auto()
    STRIDES = auto()
    ARRAY_TYPE = auto()
    INT_TYPE = auto()
    BOOL_TYPE = auto()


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


@subroutine
def _unpack(code: Code, integers: Word, words: Word, count: Word) -> None:
    """Copies the ints of a tuple to the words."""
    with code.count(count) as i:
        words[i] = code.call("PyLong_AsLongLong", code.call("PyTuple_GetItem", integers, i))
    code.call("Py_DecRef", integers)


def _describe_tensor(code: Code, context: Word, value: Word, record: Word) -> None:
    def read(reader: _Context) -> Word:
        return code.call("PyObject_CallOneArg", context[reader], value)

    record[Argument.TYPE] = dtype = read(_Context.DTYPE)
    code.call("Py_DecRef", dtype)  # Only its address is needed.
    record[Argument.FLAGS] = Flag.WRITEABLE
    integers = Variable(code, dtype)
    for reader, field in (_Context.SHAPE, Argument.SHAPE), (_Context.STRIDES, Argument.STRIDES):
        with code.when(integers.get()):
            integers.set(read(reader))
        with code.when(integers.get()):
            record[Argument.RANK] = rank = code.call("PyTuple_Size", integers.get())
            record[field] = words = code.stack_words(rank.at_least(0))
            _unpack(code, integers.get(), words, rank)
    with code.when(integers.get()):
        record[Argument.DATA] = integer_in(code, read(_Context.ADDRESS))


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
    error, result = Variable(code, 0), Variable(code, 0)
    with code.count(count) as i, code.when(error.get().equals(0)):
        record = records.get().at(i * len(Argument))
        with code.either(context[_Context.ADDRESS]) as (then, otherwise):
            with then:
                _describe_tensor(code, context, values[i], record)
                error.set(code.call("PyErr_Occurred"))
            with otherwise:
                _describe_array(code, context, values[i], record)
    with code.when(error.get().equals(0)):
        result.set(_try_plans(code, context, records.get(), count))
    with code.when(records.get().differs(on_stack)):
        code.call("free", records.get())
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
    plans: list[tuple[Any, ...]], readers: Readers | None = None, mismatch: object = None
) -> Callable[..., Any]:
    """Returns a function that runs the first plan in `plans[0]` that matches its arguments.

    That function returns `mismatch` if none does. It returns None, having done nothing, if an
    argument that would be written may overlap another, or a signal handler has forked.
    """
    pairs = (each for pair in _SAME_TYPES.items() for each in pair)
    objects = plans, mismatch, None, *(readers or Readers._fields), np.ndarray, int, bool, *pairs
    context = np.array([*map(id, objects)], np.int64)
    context[_Context.ADDRESS] *= readers is not None
    return _new_function(_method(), (context, objects), None)  # type: ignore[no-any-return]
