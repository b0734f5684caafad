"""Records what a program without control flow queues on a stream, once for given sizes.

A call then has only to fill in its addresses. Every parameter of every launch is a word of one
array, which the driver is given pointers into: first the arguments, the results and the
temporaries, and at the far end, counted backwards, what never changes.
"""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.dtypes import Array
from fusec.dialects.function import return_op
from fusec.dialects.graph.sources import Data
from fusec.dialects.tensors import spec_of
from fusec.runtime.cuda.device import Device
from fusec.runtime.cuda.executor import DeviceExecutor, KernelLaunch
from fusec.runtime.cuda.host import upload
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.executor import Storage

ALIGNMENT = 256
QUEUED_WORDS = 1 << 13
"""The most words in one upload. The driver may wait before it copies over 64 KiB unpinned."""

Step = Callable[[int], None]
"""A function that queues one piece of work on the stream that it is given."""


class Steps(DeviceExecutor):
    """The recorded steps. A call gives the addresses of its arguments, results and `offsets`.

    While it records, a tensor is the number of the word that will hold its address.
    """

    def __init__(self, program: CudaProgram, sizes: Mapping[str, int], device: Device) -> None:
        super().__init__(program, sizes, device)
        arguments, results = program.function.args, return_op(program.function).operands
        self._given = {value: n for n, value in enumerate([*arguments, *results])}
        self.results: dict[int, Storage] = {}
        self.offsets: list[int] = []
        self.scratch_bytes = 0
        self._constants: list[int] = []
        self._pointers: list[Array] = []
        self._tables: dict[int, list[int]] = {}
        """For the word of each launch's table, the word that goes in each place of it."""
        self._steps: list[Step] = []
        self.call(range(len(arguments)))
        self._place_tables()

        changing = len(self._given) + len(self.offsets)
        self._words = np.array([0] * changing + self._constants[::-1], np.int64)
        for pointers in self._pointers:
            pointers[:] = self._words.ctypes.data + 8 * (pointers % self._words.size)
        self._fill = partial(struct.Struct(f"{changing}q").pack_into, self._words.data, 0)
        self._lock = threading.Lock()

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        with self._lock:
            self._fill(*addresses)
            for step in self._steps:
                step(stream)

    def _scratch_word(self, offset: int = 0) -> int:
        self.offsets.append(offset)
        return len(self._given) + len(self.offsets) - 1

    def _reserve(self, word: int, nbytes: int, alignment: int) -> None:
        """Points the word at a new stretch of the scratch."""
        start = self.scratch_bytes + -self.scratch_bytes % alignment
        self.offsets[word - len(self._given)], self.scratch_bytes = start, start + nbytes

    def _place_tables(self) -> None:
        """Reserves the launches' tables side by side in the scratch, so one step fills them."""
        for word, table in self._tables.items():
            self._reserve(word, 8 * len(table), 8)
        if self._tables:
            places = np.concatenate([*self._tables.values()])
            self._steps.insert(0, partial(self._upload_tables, min(self._tables), places))
        self.scratch_bytes = max(self.scratch_bytes, 1)

    def _results(self, op: Operation) -> Sequence[Any]:
        if isinstance(op, host.Define):
            self.sizes[op.size.text] = self.size(op.value)
        elif isinstance(op, host.View):
            arena = self.offsets[self.values[op.operands[0]] - len(self._given)]
            return [self._scratch_word(arena + self.size(op.offset))]
        elif not isinstance(op, host.Collect):
            return super()._results(op)
        return ()

    def _constant_word(self, value: int) -> int:
        self._constants.append(value)
        return -len(self._constants)

    def allocate(self, op: host.Alloc, storage: Storage) -> int:
        nbytes = self.size(spec_of(op.result).nbytes)
        if (word := self._given.get(op.result)) is None:
            self._reserve(word := self._scratch_word(), nbytes, ALIGNMENT)
        else:
            self.results[word] = storage
        if op.zeroed and nbytes:
            self._steps.append(partial(self._clear, word, nbytes))
        return word

    def constant(self, op: Data) -> int:
        return self._constant_word(self.program.address_of(op, self.device))

    def launch(self, op: host.Launch) -> None:
        for each in self.launches(op, int, self._constant_word):
            self._add_launch(each)

    def _add_launch(self, launch: KernelLaunch) -> None:
        words = launch.words
        if launch.rows is not None:
            self._tables[table := self._scratch_word()] = words
            words = [table, self._constant_word(launch.rows)]
        self._pointers.append(pointers := np.array(words, np.int64))
        shape = launch.blocks, launch.threads
        self._steps.append(partial(self.device.launch, launch.kernel, *shape, pointers.ctypes.data))

    def multiply(self, op: host.Gemm) -> None:
        run, words = self.product(op), [self.values[x] for x in op.operands]
        self._steps.append(lambda stream: run(self._words[words].tolist(), stream))

    def check(self, op: host.Check) -> None:
        self._steps.append(partial(self._check, op, self.values[op.operands[0]]))

    def _clear(self, word: int, nbytes: int, stream: int) -> None:
        self.device.clear(int(self._words[word]), nbytes, stream)

    def _upload_tables(self, first: int, places: Array, stream: int) -> None:
        table, address = self._words[places], int(self._words[first])
        for start in range(0, table.size, QUEUED_WORDS):
            upload(self.device, address + 8 * start, table[start : start + QUEUED_WORDS], stream)

    def _check(self, op: host.Check, word: int, stream: int) -> None:
        flag = np.zeros((), bool)
        self.device.download(flag.ctypes.data, int(self._words[word]), 1, stream)
        if flag:
            raise op.failure()
