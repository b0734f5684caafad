"""cuBLAS, through its C interface. It is loaded when a product first needs it."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import (
    CFUNCTYPE,
    POINTER,
    addressof,
    byref,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_void_p,
    cast,
    sizeof,
)
from functools import cache
from typing import Any

from llvmlite import ir

from fusec.dialects.dtypes import BF16, F16, F32, F64, DType
from fusec.dialects.errors import FusecError
from fusec.extras import install_command
from fusec.runtime.cpu.ir_builder import Code
from fusec.runtime.cuda.device import Matrices
from fusec.targets.cpu.engine import function_address
from fusec.targets.cuda import toolkit

MOST_HANDLES = 32
"""The most cuBLAS handles. Each has a workspace, and a program may make streams without end."""

_DATA_TYPES = {F32: 0, F64: 1, F16: 2, BF16: 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_GEMM_DEFAULT = -1
_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
"""The flag that keeps every sum in the type of computation. The default math has no TF32."""

_FLOATS, _DOUBLES = (c_float * 2)(1, 0), (c_double * 2)(1, 0)
_IN_FLOAT = _COMPUTE_32F, addressof(_FLOATS), addressof(_FLOATS) + sizeof(c_float)
_IN_DOUBLE = _COMPUTE_64F, addressof(_DOUBLES), addressof(_DOUBLES) + sizeof(c_double)
"""The type of computation, and the addresses of its 1 and its 0."""
_NO_CONTEXT = nullcontext()
_GEMM_ARITY = 23
_pack = struct.Struct(f"{1 + _GEMM_ARITY}q").pack

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasGetStatusName": (c_int,),
    "cublasGemmStridedBatchedEx_64": (),
}


def _emit_trampoline(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 1)
    code.return_(code.call(*(code.arguments[0][n] for n in range(1 + _GEMM_ARITY))))


@cache
def _trampoline() -> Callable[[bytes], int]:
    """Returns a function that calls the first of some words on the rest.

    ctypes would take longer to convert a product's arguments than cuBLAS takes to queue it.
    """
    return CFUNCTYPE(c_int, c_char_p)(function_address("trampoline", _emit_trampoline))


def declare(library: Any) -> Any:
    for name, parameters in _SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    library.cublasGetStatusName.restype = c_char_p
    return library


@cache
def _library() -> Any:
    """Returns cuBLAS, or None if it is missing. A copy that torch or CuPy has loaded is shared."""
    try:
        found = toolkit.load("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        return declare(ctypes.CDLL(found.abs_path))
    except (FusecError, RuntimeError, OSError, AttributeError):
        return None


def why_missing() -> str | None:
    return f"cuBLAS was not found; run: {install_command('cublas')}" if _library() is None else None


class Cublas:
    """The cuBLAS handles of one device, which must be the calling thread's."""

    def __init__(
        self, library: Any = None, within: AbstractContextManager[Any] | None = None
    ) -> None:
        """Takes a context for each stream's first product, which may allocate during a capture."""
        self._library, self._within = library or _library(), within or _NO_CONTEXT
        self._gemm = cast(self._library.cublasGemmStridedBatchedEx_64, c_void_p).value
        self._call = _trampoline()
        self._handles: dict[int, int] = {}
        self._lock = threading.Lock()

    def _check(self, status: int) -> None:
        if status:
            name = self._library.cublasGetStatusName(status).decode()
            raise FusecError(f"cuBLAS reported {name}")

    def _new_handle(self) -> int:
        handle, math = c_void_p(), _MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
        self._check(self._library.cublasCreate_v2(byref(handle)))
        self._check(self._library.cublasSetMathMode(handle, math))
        return handle.value or 0

    def _assign_handle(self, stream: int) -> int:
        """Gives the stream a handle. Results may not repeat on streams that have to share one."""
        handles = self._handles
        is_full = len(handles) == MOST_HANDLES
        handle = handles.pop(next(iter(handles))) if is_full else self._new_handle()
        self._check(self._library.cublasSetStream_v2(handle, stream))
        return handles.setdefault(stream, handle)

    def multiply(
        self, dtype: DType, shape: Sequence[int], operands: Sequence[Matrices], stream: int
    ) -> None:
        count, rows, columns, depth = shape
        (a, a_is_turned, lda, a_step), (b, b_is_turned, ldb, b_step), (c, _, ldc, c_step) = operands
        kind, (compute, one, zero) = _DATA_TYPES[dtype], _IN_DOUBLE if dtype is F64 else _IN_FLOAT
        with self._lock, _NO_CONTEXT if stream in self._handles else self._within:
            handle = self._handles.get(stream) or self._assign_handle(stream)
            words = _pack(
                self._gemm, handle, a_is_turned, b_is_turned, rows, columns, depth,
                one, a, kind, lda, a_step, b, kind, ldb, b_step,
                zero, c, kind, ldc, c_step, count, compute, _GEMM_DEFAULT,
            )  # fmt: skip
            if status := self._call(words):
                self._check(status)
