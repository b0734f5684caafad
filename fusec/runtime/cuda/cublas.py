"""cuBLAS, through its C interface. It is loaded when a product first needs it."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

from fusec.dialects.dtypes import BF16, F16, F32, F64, DType
from fusec.dialects.errors import FusecError
from fusec.extras import install_command
from fusec.runtime.cuda.device import Matrices
from fusec.targets.cuda import toolkit

MOST_HANDLES = 32
"""The most cuBLAS handles. Each has a workspace, and a program may make streams without end."""

_DATA_TYPES = {F32: 0, F64: 1, F16: 2, BF16: 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_GEMM_DEFAULT = -1
_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
"""The flag that keeps every sum in the type of computation. The default math has no TF32."""

_MATRIX = c_void_p, c_int, c_int64, c_int64
"""The parameters for a matrix: its address, type, leading dimension and batch stride."""
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasGetStatusName": (c_int,),
    "cublasGemmStridedBatchedEx_64": (
        *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64),
        *(c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX),
        *(c_int64, c_int, c_int),
    ),
}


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

    def __init__(self, library: Any = None) -> None:
        self._library = library or _library()
        self._handles: dict[int, c_void_p] = {}
        self._lock = threading.Lock()

    def _check(self, status: int) -> None:
        if status:
            name = self._library.cublasGetStatusName(status).decode()
            raise FusecError(f"cuBLAS reported {name}")

    def _new_handle(self) -> c_void_p:
        handle, math = c_void_p(), _MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
        self._check(self._library.cublasCreate_v2(byref(handle)))
        self._check(self._library.cublasSetMathMode(handle, math))
        return handle

    def _handle(self, stream: int) -> c_void_p:
        """Returns the stream's handle. Results may not repeat on streams that have to share one."""
        handles = self._handles
        if stream not in handles:
            is_full = len(handles) == MOST_HANDLES
            handle = handles.pop(next(iter(handles))) if is_full else self._new_handle()
            self._check(self._library.cublasSetStream_v2(handle, stream))
            handles[stream] = handle
        return handles[stream]

    def multiply(
        self, dtype: DType, shape: Sequence[int], operands: Sequence[Matrices], stream: int
    ) -> None:
        (count, *sizes), (a, b, c), kind = shape, operands, _DATA_TYPES[dtype]
        scalar, compute = (c_double, _COMPUTE_64F) if dtype is F64 else (c_float, _COMPUTE_32F)
        with self._lock:
            status = self._library.cublasGemmStridedBatchedEx_64(
                *(self._handle(stream), a[1], b[1], *sizes),
                *(byref(scalar(1)), a[0], kind, *a[2:], b[0], kind, *b[2:]),
                *(byref(scalar(0)), c[0], kind, *c[2:]),
                *(count, compute, _GEMM_DEFAULT),
            )
        self._check(status)
