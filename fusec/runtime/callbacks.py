"""The Python functions that a plan calls. Each takes the address of the call's frame last."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fusec.dialects import host
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.control import CallHost, Require, pattern_of
from fusec.dialects.index import Index, evaluate, names
from fusec.dialects.limits import MAX_TENSOR_BYTES
from fusec.dialects.op import Op
from fusec.dialects.tensors import spec_of
from fusec.runtime.bytecode import OVERFLOWED, WORD_BYTES, Evaluator, Number, Register

memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
READ_ONLY, WRITABLE = 0x100, 0x200
Names = Mapping[str, Number]


def _word(frame: int, register: Register) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(frame + register.number * WORD_BYTES)


def read(frame: int, value: Number) -> int:
    return value if isinstance(value, int) else _word(frame, value).value


def _sizes(frame: int, known: Names, wanted: Sequence[Index]) -> dict[str, int]:
    return {name: read(frame, known[name]) for size in wanted for name in sorted(names(size))}


def fail(error: Callable[[], FusecError], frame: int) -> NoReturn:
    raise error()


def polling(address_of: Callable[[str], int], symbol: str, frame: int) -> int:
    return address_of(symbol)


def overflow(op: Op, known: Names, frame: int) -> NoReturn:
    sizes = _sizes(frame, known, op.expressions())
    detail = "".join(f", with {name} = {value}" for name, value in sizes.items())
    raise FusecError(f"a size is past the limit of 64 bits{detail}", op.location)


def unmet(op: Require, value: Number, known: Names, frame: int) -> NoReturn:
    sizes = _sizes(frame, known, [op.constraint])
    if read(frame, value) == OVERFLOWED and evaluate(op.constraint, sizes) >= 0:
        overflow(op, known, frame)
    raise op.failure(sizes)


def reported(op: host.Report, record: Number, frame: int) -> NoReturn:
    words = ctypes.c_int64 * spec_of(op.operands[0]).size  # type: ignore[operator]
    number, *values = words.from_address(read(frame, record))
    raise op.failures[number - 1].failure(values)


def refuse(op: host.Alloc, size: Number, known: Names, frame: int) -> NoReturn:
    """Raises the error for memory that cannot be had."""
    room = "the memory that is left" if 0 <= read(frame, size) <= MAX_TENSOR_BYTES else "any memory"
    shapes = [n for member in op.members for n in spec_of(member.result).shape]
    raise op.too_large(_sizes(frame, known, shapes), room)


def call_host(
    op: CallHost,
    operands: Sequence[Number],
    results: Sequence[Sequence[Register]],
    known: Names,
    frame: int,
) -> list[Array]:
    """Leaves each result's address and shape in its registers, and returns the results."""
    specs = [*map(spec_of, op.operands)]
    declared = [
        n for x in (*op.operands, *op.results) for n in pattern_of(x.type)[0] if n is not None
    ]
    sizes, arrays = _sizes(frame, known, declared), []
    size = Evaluator({**sizes})
    for spec, address in zip(specs, operands, strict=True):
        memory = memory_at(read(frame, address), size(spec.nbytes), READ_ONLY)
        shape: Any = [*map(size, spec.shape)]
        arrays.append(np.ndarray(shape, spec.dtype.numpy, memory))
    returned = op.call(arrays, sizes)
    for array, registers in zip(returned, results, strict=True):
        for register, value in zip(registers, (array.ctypes.data, *array.shape), strict=True):
            _word(frame, register).value = value
    return returned
