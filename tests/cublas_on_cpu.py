"""A mock of cuBLAS: C functions with its signatures, which follow its documentation.

It shares no code with fusec, and finds each element by the column-major rule.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_longlong, c_void_p

import ml_dtypes
import numpy as np

SUCCESS, INVALID_VALUE, NOT_SUPPORTED = 0, 7, 15
OP_N, OP_T = 0, 1
ELEMENTS = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
COMPUTED_IN = {68: np.float32, 70: np.float64}
NAMES = {
    status: ctypes.create_string_buffer(f"CUBLAS_STATUS_{name}".encode())
    for status, name in ((INVALID_VALUE, "INVALID_VALUE"), (NOT_SUPPORTED, "NOT_SUPPORTED"))
}
GEMM = CFUNCTYPE(
    c_int,
    *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64, c_void_p),
    *(c_void_p, c_int, c_int64, c_longlong),
    *(c_void_p, c_int, c_int64, c_longlong),
    *(c_void_p, c_void_p, c_int, c_int64, c_longlong),
    *(c_int64, c_int, c_int),
)


def _as_exported(callback):
    """Returns the callback as a shared library would: untyped, until the caller declares it."""
    function = ctypes.CDLL(None)._FuncPtr(ctypes.cast(callback, c_void_p).value)
    function.callback = callback
    return function


class FakeCublas:
    def __init__(self, memory):
        """Takes `memory(address, offset, nbytes)`, which returns bytes of the device or raises."""
        self.memory = memory
        self.handles, self.calls = {}, []
        self.status = SUCCESS
        for name, prototype, work in (
            ("Create_v2", CFUNCTYPE(c_int, POINTER(c_void_p)), self._create),
            ("SetStream_v2", CFUNCTYPE(c_int, c_void_p, c_void_p), self._setter("stream")),
            ("SetMathMode", CFUNCTYPE(c_int, c_void_p, c_int), self._setter("math")),
            ("GetStatusName", CFUNCTYPE(c_void_p, c_int), lambda s: ctypes.addressof(NAMES[s])),
            ("GemmStridedBatchedEx_64", GEMM, self._guarded_gemm),
        ):
            setattr(self, f"cublas{name}", _as_exported(prototype(work)))

    def _create(self, handle):
        handle[0] = (1 << 40) + len(self.handles)
        self.handles[handle[0]] = {"stream": 0, "math": 0}
        return SUCCESS

    def _setter(self, field):
        def set_(handle, value):
            self.handles[handle][field] = value or 0
            return SUCCESS

        return set_

    def _guarded_gemm(self, *arguments):
        try:
            self._gemm(*arguments)
        except (AssertionError, IndexError, KeyError):
            return INVALID_VALUE
        return self.status

    def _stored(self, address, kind, leading, stride, count, rows, columns):
        """Returns the memory, and the position in it of each `[product, row, column]`."""
        assert leading >= max(1, rows) and stride >= 0
        product, row, column = np.ogrid[:count, :rows, :columns]
        positions = product * stride + row + column * leading
        dtype = np.dtype(ELEMENTS[kind])
        assert address % dtype.itemsize == 0
        nbytes = (int(positions.max()) + 1) * dtype.itemsize
        return self.memory(address, 0, nbytes).view(dtype), positions

    def _operand(self, operation, matrices, count, rows, columns):
        shape = {OP_N: (rows, columns), OP_T: (columns, rows)}[operation]
        memory, positions = self._stored(*matrices, count, *shape)
        return memory[positions] if operation == OP_N else memory[positions].swapaxes(1, 2)

    def _gemm(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        wide = np.dtype(COMPUTED_IN[compute])
        assert a[1] == b[1] == c[1] and (wide == np.float64) == (c[1] == 1) and algorithm == -1
        alpha, beta = (
            np.frombuffer(ctypes.string_at(x, wide.itemsize), wide) for x in (alpha, beta)
        )
        left, right = self._operand(op_a, a, count, m, k), self._operand(op_b, b, count, k, n)
        memory, positions = self._stored(*c, count, m, n)
        assert np.unique(positions).size == positions.size
        total = alpha * (left.astype(np.float64) @ right.astype(np.float64)).astype(wide)
        memory[positions] = total + beta * memory[positions] if beta else total
        self.calls.append(self.handles[handle] | {"shape": (count, m, n, k)})
