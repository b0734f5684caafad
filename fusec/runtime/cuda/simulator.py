"""numba's simulator as a device, for NUMBA_ENABLE_CUDASIM=1. It runs the source that a GPU gets.

The simulator has a Python thread for each of a block's threads, and a cluster runs as one block. It
lacks shuffles and the primitives, which are supplied here, as is cuBLAS. Device memory is host
memory that starts as garbage, and an access that is misaligned, or outside the array that it
started from, is an error.
"""

import bisect
import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NoReturn

import numpy as np

from fusec._private.numba_cuda import (
    extend_simulator,
    place_in_cluster,
    simulated,
    simulated_barrier,
    simulated_thread_number,
)
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.simt import WARP
from fusec.runtime.cuda.device import Device, Matrices
from fusec.runtime.gemm import Matrix
from fusec.targets.cuda import toolkit
from fusec.targets.python.primitives import Primitive
from fusec.targets.python.source import Source, python_function

_GARBAGE = 0xA5
_ALIGNMENT = 256
_SECONDS_TO_CONVERGE = 60
_POLL_SECONDS = 2e-3
_ONE_LAUNCH, _ONE_ADDITION = threading.Lock(), threading.Lock()
LAUNCHER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int64, *[ctypes.c_uint] * 7, *[ctypes.c_int64] * 3
)
"""The type of `cuLaunchKernel`."""


def _fma(a: Any, b: Any, c: Any) -> Any:
    """Returns a * b + c, rounded once. For float32, an exact product is added, rounding to odd."""
    kind, x, y, z = type(a), float(a), float(b), float(c)
    if not all(map(math.isfinite, (x, y, z))):
        return kind(z if math.isfinite(x) and math.isfinite(y) else x * y + z)
    if kind is np.float32:
        total = x * y + z
        lost = math.fsum((x * y, z, -total))
        is_even = not np.float64(total).view(np.int64) & 1
        return kind(math.nextafter(total, lost * math.inf) if lost and is_even else total)
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return kind(exact or (x * y + z if x * y == 0 else 0.0))
    except OverflowError:
        return kind(math.inf if exact > 0 else -math.inf)


def _arithmetic(primitive: Primitive) -> Callable[..., Any]:
    kind = primitive.dtype.numpy.type
    low, high = primitive.dtype.limits
    own: dict[str, Callable[..., Any]] = {
        "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
        "remainder": np.fmod,
        "truncate": lambda x: kind(0 if x != x else min(max(float(x), low), high)),
        "bitcast": lambda x: x.view(kind),
        "select": lambda condition, a, b: a if condition else b,
        "widen": lambda bits: np.float32(bits.view(np.float16)),
        "narrow": lambda x: np.float16(x).view(np.uint16),
        "fma": _fma,
        "first_set": lambda bits: (int(bits) & -int(bits)).bit_length() - 1,
        "load_shared": lambda array, at: tuple(array[at + n] for n in range(primitive.lanes)),
        "in_block": lambda array, rank: array,
        **dict.fromkeys(("meet", "meet_locals", "meet_all"), simulated_barrier),
    }
    return own.get(primitive.kind.removeprefix("opaque_")) or getattr(np, primitive.kind)


def _is_alive(thread: Any) -> bool:
    """Returns whether a thread is alive, after a pause so that polling does not hog the GIL."""
    if not thread.syncthreads_blocked:
        thread.join(_POLL_SECONDS)
    return threading.Thread.is_alive(thread)


class _Warp:
    """A warp's shuffles. They alternate between two rows, so that each needs only one barrier."""

    def __init__(self) -> None:
        self.rows: list[list[Any]] = [[None] * WARP, [None] * WARP]
        self.turns = [0] * WARP
        self.barrier = threading.Barrier(WARP)

    def exchange(self, lane: int, value: Any) -> list[Any]:
        """Returns the value that each thread gives."""
        self.turns[lane] ^= 1
        row = self.rows[self.turns[lane]]
        row[lane] = value
        self.barrier.wait(_SECONDS_TO_CONVERGE)
        return row


class SimulatedArray:
    """The simulator's substitute for a numba device array."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__cuda_array_interface__ = interface
        self.shape, self.dtype = interface["shape"], np.dtype(interface["typestr"])
        self.owner = owner


class Simulator(Device):
    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._starts: list[int] = []
        self._warps: list[_Warp] = []
        self._kernels: list[tuple[Any, Source]] = []
        self._errors: list[BaseException] = []
        self._launcher = LAUNCHER(self._launch_from_plan)
        self.launcher = ctypes.c_int64.from_buffer(self._launcher).value
        toolkit.numba_cuda()

    def __enter__(self) -> None:
        """Every thread has this device."""

    def __exit__(self, *exception: object) -> None:
        pass

    def _exchange(self, value: Any) -> list[Any]:
        warp, lane = divmod(simulated_thread_number(), WARP)
        return self._warps[warp].exchange(lane, value)

    def _shuffle(self, mask: int, value: Any, source: Any) -> Any:
        return self._exchange(value)[int(source) % WARP]

    def _ballot(self, condition: Any) -> Any:
        return np.uint32(sum(bool(x) << lane for lane, x in enumerate(self._exchange(condition))))

    def _bytes(self, base: int, offset: int, nbytes: int) -> Array:
        starts = self._starts
        start = starts[bisect.bisect_right(starts, base) - 1]
        memory, at = self._memory[start], base - start + offset
        if not 0 <= at <= memory.size - nbytes:
            raise IndexError(f"{nbytes} bytes at {at} are outside an array of {memory.size}")
        return memory[at : at + nbytes]

    def _elements(self, primitive: Primitive, address: Any, index: Any) -> Array:
        dtype = primitive.dtype.numpy
        base, offset, nbytes = (
            int(address),
            int(index) * dtype.itemsize,
            primitive.lanes * dtype.itemsize,
        )
        if (base + offset) % nbytes:
            raise IndexError(f"{primitive.name} is misaligned")
        return self._bytes(base, offset, nbytes).view(dtype)

    def _load(self, primitive: Primitive, address: Any, index: Any, condition: Any = True) -> Any:
        if condition:
            values = self._elements(primitive, address, index)
        else:
            values = np.zeros(primitive.lanes, primitive.dtype.numpy)
        return values[0] if primitive.lanes == 1 else tuple(values)

    def _store(self, primitive: Primitive, address: Any, index: Any, *values: Any) -> None:
        if all(values[primitive.lanes :]):
            self._elements(primitive, address, index)[:] = values[: primitive.lanes]

    def _add(self, primitive: Primitive, address: Any, index: Any, *values: Any) -> None:
        if all(values[1:]):
            with _ONE_ADDITION:
                self._elements(primitive, address, index)[:] += values[0]

    def _primitive(self, primitive: Primitive) -> Callable[..., Any]:
        accesses: dict[str, Callable[..., Any]] = {"load": self._load, "read": self._load}
        accesses |= {"store": self._store, "atomic_add": self._add}
        if primitive.kind in accesses:
            return partial(accesses[primitive.kind], primitive)
        return self._ballot if primitive.kind == "ballot" else _arithmetic(primitive)

    def _function(self, source: Source) -> Any:
        modules = {"cuda": toolkit.numba_cuda()}
        function = python_function(source, self._primitive, self._function, modules)
        return simulated(function, True) if "cuda." in source.text else function

    def load(self, source: Source, threads: int) -> int:
        kernel = self._function(source)

        def quietly(*words: np.int64) -> None:
            place_in_cluster(threads, source.cluster)
            with np.errstate(all="ignore"):
                kernel(*words)

        self._kernels.append(loaded := (simulated(quietly, False), source))
        return self._kernels.index(loaded)

    def _launch_from_plan(self, kernel: int, *arguments: int) -> int:
        blocks, _, _, threads, _, _, _, _, parameters, _ = arguments
        try:
            with _ONE_LAUNCH:
                self._launch(kernel, blocks, threads, parameters)
        except BaseException as error:  # It cannot pass through the plan's native code.
            self._errors.append(error)
            return 1
        return 0

    def raise_launch_error(self, status: int) -> NoReturn:
        raise self._errors.pop()

    def _launch(self, kernel: int, blocks: int, threads: int, parameters: int) -> None:
        """Runs a kernel. `parameters` points to pointers to its arguments."""
        function, source = self._kernels[kernel]
        pointers = (ctypes.POINTER(ctypes.c_int64) * len(source.parameters)).from_address(
            parameters
        )
        blocks, threads = blocks // source.cluster, threads * source.cluster
        self._warps = [_Warp() for _ in range(threads // WARP)]
        extend_simulator(self._shuffle, _is_alive)
        function[blocks, threads](*(np.int64(pointer[0]) for pointer in pointers))

    def _matrices(self, dtype: DType, matrices: Matrices, *shape: int) -> Array:
        """Returns a view of device memory."""
        address, is_transposed, leading, step = matrices
        itemsize = dtype.numpy.itemsize
        strides = [each * itemsize for each in (step, *Matrix(is_transposed, leading).steps)]
        nbytes = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + itemsize
        return np.ndarray(shape, dtype.numpy, self._bytes(address, 0, nbytes), strides=strides)

    def multiply(
        self, dtype: DType, shape: Sequence[int], operands: Sequence[Matrices], stream: int
    ) -> None:
        (count, rows, columns, depth), (first, second, result) = shape, operands
        a = self._matrices(dtype, first, count, rows, depth).astype(dtype.working.numpy)
        b = self._matrices(dtype, second, count, depth, columns).astype(dtype.working.numpy)
        with np.errstate(all="ignore"):
            self._matrices(dtype, result, count, rows, columns)[...] = a @ b

    def allocate(self, nbytes: int, stream: int) -> int:
        raw = np.full(nbytes + _ALIGNMENT, _GARBAGE, np.uint8)
        memory = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes]
        self._memory[address := memory.ctypes.data] = memory
        self._starts = sorted(self._memory.copy())
        return address

    def free(self, address: int, stream: int) -> None:
        del self._memory[address]

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def upload(self, address: int, host: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(address, host, nbytes)

    def download(self, host: int, address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(host, address, nbytes)

    def synchronize(self, stream: int | None = None) -> None:
        """All work is done as it is queued."""

    def order(self, earlier: int, later: int) -> None:
        """All work is done as it is queued."""

    def start_timer(self, stream: int) -> Callable[[], float]:
        started = time.perf_counter()
        return lambda: time.perf_counter() - started

    def array(self, interface: dict[str, Any], owner: object) -> Any:
        return SimulatedArray(interface, owner)
