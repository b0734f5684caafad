"""What a program queues on a stream, worked out so that a call has only to fill in its addresses.

Every parameter of every launch is a word of one array, which the driver is given pointers into:
first the arguments, the results and the temporaries, and after those what never changes.
"""

import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects import host
from fusec.dialects.function import return_op
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, substitute
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import size_arguments
from fusec.runtime.arena import pack, temporaries
from fusec.runtime.cuda.device import Device
from fusec.runtime.cuda.host import upload
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.gemm import gemm_of, operands_of, split_batch

ALIGNMENT = 256
FLAG_ALIGNMENT = 16
QUEUED_WORDS = 1 << 13
"""The driver may wait for the stream before it copies more than 64 KiB from ordinary memory."""

Step = Callable[[int], None]
"""It takes the stream."""


class Steps:
    """A call gives the addresses of its arguments, its results, and `offsets` in its scratch."""

    def __init__(self, program: CudaProgram, size: Callable[[Index], int], device: Device) -> None:
        self.program = program
        self.size = size
        self.device = device
        self.offsets: list[int] = []
        self.scratch_bytes = 0
        function = program.function
        given = [*function.args, *return_op(function).operands]
        self._given = len(given)
        self._word_of: dict[SSAValue, int] = {value: n for n, value in enumerate(given)}
        self._steps: list[Step] = []
        self._kept: list[object] = []
        self._table: list[int] = []
        """The word that goes in each place of the launches' tables."""

        groups = [
            (op, self._by_kernel(op) if isinstance(op, host.Launch) else {})
            for op in function.body.ops
        ]
        self._place_temporaries()
        tabled = [c for _, each in groups for s, c in each.items() if program.lowered[s].tabled]
        self._tables = iter([self._reserve(8 * _table_words(calls), 8) for calls in tabled])
        changing = self._given + len(self.offsets)
        if tabled:
            self._steps.append(partial(self._upload_tables, changing - len(tabled)))

        self._count = changing
        calls = [call for _, each in groups for calls in each.values() for call in calls]
        self._words = np.zeros(
            changing + len(groups) + sum(2 + len(c.sizes) for c in calls), np.int64
        )
        self._fill = partial(struct.Struct(f"{changing}q").pack_into, self._words.data, 0)
        self._lock = threading.Lock()
        for op, by_kernel in groups:
            self._add(op, by_kernel)
        self._table_places = np.array(self._table, np.intp)

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        with self._lock:
            self._fill(*addresses)
            for step in self._steps:
                step(stream)

    def _by_kernel(self, launch: host.Launch) -> dict[str, list[host.Call]]:
        found = defaultdict(list)
        for call in launch.calls:
            found[call.kernel].append(call)
        return found

    def _word_at(self, offset: int) -> int:
        self.offsets.append(offset)
        return self._given + len(self.offsets) - 1

    def _reserve(self, nbytes: int, alignment: int) -> int:
        """The word for a new stretch of the scratch."""
        start = self.scratch_bytes + -self.scratch_bytes % alignment
        self.scratch_bytes = start + nbytes
        return self._word_at(start)

    def _place_temporaries(self) -> None:
        """Those that start as zeros lie together, so that one step clears them all."""
        spans = temporaries(self.program.function, self.size)
        for value in [x for x in spans if isinstance(x.owner, host.Alloc) and x.owner.zeroed]:
            self._word_of[value] = self._reserve(spans.pop(value).size, FLAG_ALIGNMENT)
        if cleared := self.scratch_bytes:
            self._steps.append(partial(self._clear, self._given, cleared))
        start = cleared + -cleared % ALIGNMENT
        offsets, self.scratch_bytes = pack(list(spans.values()), start, ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, 1)
        self._word_of.update(zip(spans, map(self._word_at, offsets), strict=True))

    def _constant(self, value: int) -> int:
        self._words[self._count] = value
        self._count += 1
        return self._count - 1

    def _add(self, op: object, by_kernel: dict[str, list[host.Call]]) -> None:
        for calls in by_kernel.values():
            self._add_launch(calls)
        if isinstance(op, Data):
            self._word_of[op.result] = self._constant(self.program.address_of(op, self.device))
        elif isinstance(op, host.Alloc) and op.zeroed and self._word_of[op.result] < self._given:
            nbytes = self.size(spec_of(op.result).nbytes)
            self._steps.append(partial(self._clear, self._word_of[op.result], nbytes))
        elif isinstance(op, host.Check):
            self._steps.append(partial(self._check, op))
        elif isinstance(op, host.Gemm):
            self._add_gemm(op)

    def _add_gemm(self, op: host.Gemm) -> None:
        gemm, starts = split_batch(gemm_of(op, self.size))
        places = [(self._word_of[x], at) for x, at in operands_of(op, self.size)]

        def multiply(stream: int) -> None:
            first, second, result = (int(self._words[word]) + at for word, at in places)
            for i, j, k in starts:
                self.device.multiply(gemm, first + i, second + j, result + k, stream)

        self._steps.append(multiply)

    def _add_launch(self, calls: Sequence[host.Call]) -> None:
        kernel = self.program.lowered[calls[0].kernel]
        assert kernel.threads is not None
        blocks, words = 0, []
        for call in calls:
            words = [self._word_of[operand] for operand in call.operands]
            words += [self._constant(self.size(size)) for size in call.sizes]
            if kernel.tabled:
                self._table += [self._constant(blocks), *words]
            blocks += self.size(substitute(kernel.grid[0][1], size_arguments(kernel, call)))
        if kernel.tabled:
            words = [next(self._tables), self._constant(len(calls))]
        self._kept.append(pointers := self._words.ctypes.data + 8 * np.array(words, np.int64))
        loaded = self.device.load(self.program.sources[kernel.symbol], kernel.threads)
        launch = self.device.launch
        self._steps.append(partial(launch, loaded, blocks, kernel.threads, pointers.ctypes.data))

    def _clear(self, word: int, nbytes: int, stream: int) -> None:
        self.device.clear(int(self._words[word]), nbytes, stream)

    def _upload_tables(self, first: int, stream: int) -> None:
        table, address = self._words[self._table_places], int(self._words[first])
        for start in range(0, table.size, QUEUED_WORDS):
            upload(self.device, address + 8 * start, table[start : start + QUEUED_WORDS], stream)

    def _check(self, op: host.Check, stream: int) -> None:
        flag = np.zeros((), bool)
        self.device.download(
            flag.ctypes.data, int(self._words[self._word_of[op.operands[0]]]), 1, stream
        )
        if flag:
            raise op.failure()


def _table_words(calls: Sequence[host.Call]) -> int:
    return sum(1 + len(call.operands) + len(call.sizes) for call in calls)
