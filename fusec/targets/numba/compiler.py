"""Compiles a kernel's Python source with `numba.njit`, or finds it in the kernel cache.

numba's own cache needs the source in a file, trusts whatever it finds there, and is never trimmed.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

from fusec._private.numba import load_jitted, njit_processor, save_jitted
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.targets import cache as disk
from fusec.targets.llvm_types import call_by_name, element_type
from fusec.targets.python.intrinsics import as_intrinsic, emit_instruction
from fusec.targets.python.primitives import Primitive
from fusec.targets.python.source import Source, python_function, type_name
from fusec.targets.shield import shielded

_loaded: dict[str, Callable[..., None]] = {}


def _numba_type(dtype: DType) -> Any:
    return getattr(types, type_name(dtype))


def _emit_primitive(builder: ir.IRBuilder, primitive: Primitive, operands: list[Any]) -> ir.Value:
    result, given = element_type(primitive.dtype), [x.type for x in operands]
    name, overloads = f"llvm.{primitive.kind}", [result]
    match primitive.kind:
        case "pointer":
            return builder.inttoptr(operands[0], result.as_pointer())
        case "quotient" | "remainder" | "bitcast" | "select" | "fmod":
            return emit_instruction(builder, primitive, operands)
        case "truncate":
            name = f"llvm.fpto{'s' if primitive.dtype.kind == 'i' else 'u'}i.sat"
            overloads += given
    name = ".".join([name, *(each.intrinsic_name for each in overloads)])
    return call_by_name(builder, name, result, operands)


@cache
def _primitive(primitive: Primitive) -> Any:
    def emit(context: Any, builder: Any, _: Any, operands: list[Any]) -> Any:
        return _emit_primitive(builder, primitive, operands)

    element = _numba_type(primitive.dtype)
    result = types.CPointer(element) if primitive.kind == "pointer" else element
    return as_intrinsic(types, extending, primitive.name, result, emit)


def _jit(source: Source, symbol: str, **options: bool) -> Any:
    """Compiles the source with NumPy's error model, in which an index divided by 0 gives 0."""
    function = python_function(source, _primitive, _math_function, {"np": np})
    function.__qualname__ = symbol
    result = types.void if source.result is None else _numba_type(source.result)
    signature = result(*map(_numba_type, source.parameters))
    options |= {"boundscheck": False, "no_cfunc_wrapper": True}
    return numba.njit(signature, error_model="numpy", **options)(function)


@cache
def _math_function(source: Source) -> Any:
    return _jit(source, disk.key_of(str(source)), forceinline=True, no_cpython_wrapper=True)


@shielded
def compiled(source: Source) -> Callable[..., None]:
    """Returns a function that runs the kernel without the GIL.

    Its symbol is its key, so that code from different processes cannot clash once it is loaded.
    """
    if numba.config.DISABLE_JIT:
        raise FusecError("the numba target needs numba's compiler; unset NUMBA_DISABLE_JIT")
    versions = sys.version, np.__version__, numba.__version__, llvmlite.__version__
    key = disk.key_of(versions, njit_processor(), str(source))
    if key not in _loaded:
        if (stored := disk.read(key)) is not None:
            _loaded[key] = load_jitted(stored)
        else:
            _loaded[key] = dispatcher = _jit(source, key, nogil=True)
            disk.write(key, save_jitted(dispatcher))
    return _loaded[key]
