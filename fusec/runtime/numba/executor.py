"""Runs a program of the numba target on NumPy arrays, one op at a time.

It needs no native runtime: it works out each size as it goes, and lets go of an array after its
last use.

Kernels release the GIL, so Python's threads share a long launch. They live only as long as that
launch, which keeps it sound under concurrent calls and after a fork, as numba's own pools are not.
"""

import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.dtypes import Array
from fusec.dialects.function import return_op
from fusec.dialects.graph.sources import Data
from fusec.dialects.limits import MAX_TENSOR_BYTES
from fusec.dialects.ports import passed_in, passed_out
from fusec.dialects.tensors import spec_of
from fusec.runtime import observing
from fusec.runtime.cpu.threads import thread_count
from fusec.runtime.numba.program import NumbaProgram
from fusec.stopwatch import wall_seconds
from fusec.transforms.interpreter import Interpreter

WORK_PER_RANGE = 1 << 22
"""This many scalar ops take about a millisecond, which is worth the start of a thread."""
MOST_RANGES = 1 << 12


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Makes Ctrl-C wait until the end of the block."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


def _with_room(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Returns an empty array with the memory that `host.Buffer.capacity` promises to kernels."""
    return np.ndarray(shape, dtype, np.zeros(math.prod(max(size, 1) for size in shape), dtype))


def _share(ranges: Sequence[Callable[[], None]]) -> None:
    """Runs the ranges on threads. It exits only when none is running, as they use its memory."""
    pool = ThreadPoolExecutor(min(thread_count(), len(ranges)), "fusec-numba")
    try:
        with interrupts_deferred():
            futures = [*map(pool.submit, ranges)]
        for future in futures:
            future.result()
    finally:
        with interrupts_deferred():
            pool.shutdown(cancel_futures=True)


class NumbaExecutor(Interpreter):
    def __init__(self, program: NumbaProgram, sizes: Mapping[str, int]) -> None:
        super().__init__({}, sizes)
        self.program, self.function = program, program.function

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        """Runs the program. An interrupted call has updated all the written arguments, or none."""
        arguments = passed_in(self.function, arguments)
        self.values.update(zip(self.function.args, arguments, strict=True))
        self.run(self.program.before_writes)
        if self.program.from_writes:
            with interrupts_deferred():
                self.run(self.program.from_writes)
        return passed_out(
            self.function, [self.values[x] for x in return_op(self.function).operands]
        )

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.values.update(zip(op.results, self._results(op), strict=True))
            for value in self.program.last_uses[op]:
                del self.values[value]

    def _results(self, op: Operation) -> Sequence[Any]:
        match op:
            case host.Launch():
                self._observed(self.launch, op)
            case host.Alloc():
                return [self._allocate(op)]
            case Data():
                return [self.program.constants[op]]
            case host.Gemm():
                if all(map(self.size, op.sizes)):
                    self._observed(self._multiply, op)
            case host.Check():
                if self.values[op.operands[0]]:
                    raise op.failure()
            case _:
                return self.run_control(op, [self.values[x] for x in op.operands])
        return ()

    def _observed(self, run: Callable[[Any], None], op: Operation) -> None:
        if not observing.COUNT.value:
            return run(op)
        observing.begin(site := self.program.site_of(op))
        seconds = wall_seconds(partial(run, op))
        observing.end(site, self.sizes, seconds)

    def _allocate(self, op: host.Alloc) -> Array:
        spec = spec_of(op.result)
        shape, dtype = [*map(self.size, spec.shape)], spec.dtype.numpy
        if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_TENSOR_BYTES:
            raise op.too_large(self.sizes)
        try:
            if 0 in shape:
                return _with_room(shape, dtype)
            strides = [self.size(step) * dtype.itemsize for step in op.strides]
            array: Array = np.ndarray(shape, dtype, strides=strides)
        except MemoryError:
            raise op.too_large(self.sizes, "the memory that is left") from None
        if op.zeroed:
            array.fill(0)
        return array

    def adopt(self, array: Array) -> Array:
        return array if array.size else _with_room(array.shape, array.dtype)

    def launch(self, op: host.Launch) -> None:
        ranges: list[Callable[[], None]] = []
        total = 0
        for each in op.calls:
            function, tasks, work = self.program.calls[each]
            addresses = (self.values[operand].ctypes.data for operand in each.operands)
            whole = partial(function, *addresses, *map(self.size, each.sizes))
            total += (work := self.size(work))
            if tasks is None:
                ranges.append(whole)
            elif (tasks := self.size(tasks)) > 0:
                count = min(max(work // WORK_PER_RANGE, 1), tasks, MOST_RANGES)
                bounds = (tasks * number // count for number in range(count + 1))
                ranges += (partial(whole, *pair) for pair in pairwise(bounds))
        if len(ranges) > 1 and total > WORK_PER_RANGE and thread_count() > 1:
            return _share(ranges)
        for run in ranges:
            run()

    def _multiply(self, op: host.Gemm) -> None:
        *batch, rows, columns, depth = map(self.size, op.sizes)
        *operands, result = (self.values[x] for x in op.operands)
        shapes = (*batch, rows, depth), (*batch, depth, columns)
        a, b = (
            _view(x, self.size(offset), shape, [*map(self.size, strides)])
            for x, offset, shape, strides in zip(
                operands, op.offsets, shapes, op.strides, strict=True
            )
        )
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=result.reshape(*batch, rows, columns))


def _view(array: Array, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Returns a view whose offset and strides count elements from the array's first."""
    start = as_strided(array, (2,), (offset * array.itemsize,))[1:]
    return as_strided(start, shape, [stride * array.itemsize for stride in strides])
