"""Runs a host program on a GPU, op by op.

The host decides every loop and branch. It waits for the device only where it reads a value back:
at a `graph.item`, a `graph.call_host` or a check.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects import host
from fusec.dialects.dtypes import Array
from fusec.dialects.function import return_op
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import substitute
from fusec.dialects.tensors import dense_strides
from fusec.lowering.calls import size_arguments
from fusec.runtime.cuda.arrays import DeviceArray, layout_of
from fusec.runtime.cuda.device import Device
from fusec.runtime.cuda.host import HOST, download, upload
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.executor import HostExecutor, Storage
from fusec.runtime.gemm import gemm_of, operands_of, split_batch

Allocator = Callable[[Storage, bool], DeviceArray]
"""A function that allocates on the device, and is told whether the memory is for a result."""


class KernelLaunch(NamedTuple):
    kernel: Any
    blocks: int
    threads: int
    words: list[int]
    """The parameters, or the contents of the table if the kernel takes one."""
    rows: int | None
    """The number of calls in the table."""


class DeviceExecutor(HostExecutor):
    """Turns launches and products into the device's terms, for running now or for recording."""

    def __init__(self, program: CudaProgram, sizes: Mapping[str, int], device: Device) -> None:
        super().__init__(program.function, program.last_uses, sizes)
        self.program = program
        self.device = device

    def launches(
        self, op: host.Launch, address: Callable[[Any], int], number: Callable[[int], int]
    ) -> Iterator[KernelLaunch]:
        """Yields the op's launches. `address` gives a tensor's word, and `number` an integer's."""
        groups = defaultdict(list)
        for call in op.calls:
            is_tabled = self.program.lowered[call.kernel].tabled
            groups[call.kernel if is_tabled else call].append(call)
        for calls in groups.values():
            kernel = self.program.lowered[calls[0].kernel]
            assert kernel.threads is not None
            blocks, words = 0, list[int]()
            for call in calls:
                words += [number(blocks)] if kernel.tabled else []
                words += (address(self.values[operand]) for operand in call.operands)
                words += (number(self.size(size)) for size in call.sizes)
                blocks += self.size(substitute(kernel.grid[0][1], size_arguments(kernel, call)))
            if blocks > 0:
                loaded = self.program.load(kernel, self.device)
                rows = len(calls) if kernel.tabled else None
                yield KernelLaunch(loaded, blocks, kernel.threads, words, rows)

    def product(self, op: host.Gemm) -> Callable[[Sequence[int], int], None]:
        """Returns a function of the operands' addresses and a stream, which queues the product."""
        gemm, starts = split_batch(gemm_of(op, self.size))
        places = [(op.operands.index(x), at) for x, at in operands_of(op, self.size)]
        multiply = self.device.multiply

        def queue(addresses: Sequence[int], stream: int) -> None:
            first, second, result = (addresses[position] + at for position, at in places)
            for i, j, k in starts:
                multiply(gemm, first + i, second + j, result + k, stream)

        return queue


class StreamExecutor(DeviceExecutor):
    """Queues each op as it comes to it. Memory goes back to its pool in the stream's order."""

    def __init__(
        self,
        program: CudaProgram,
        sizes: Mapping[str, int],
        device: Device,
        stream: int,
        allocator: Allocator,
    ) -> None:
        super().__init__(program, sizes, device)
        self.stream = stream
        self.allocator = allocator
        self._returned = set(return_op(program.function).operands)

    def allocate(self, op: host.Alloc, storage: Storage) -> DeviceArray:
        tensor = self.allocator(storage, op.result in self._returned)
        if op.zeroed and tensor.layout.nbytes:
            self.device.clear(tensor.address, tensor.layout.nbytes, self.stream)
        return tensor

    def constant(self, op: Data) -> DeviceArray:
        layout = layout_of(*self.storage(op.result, dense_strides(op.spec.shape)), None, HOST)
        return DeviceArray(layout, self.program.address_of(op, self.device), op)

    def read(self, tensor: DeviceArray) -> Array:
        if tensor.owner is None:  # It was passed by value, so its address is its bits.
            bits = np.array([tensor.address], np.int64)
            return bits.view(tensor.layout.dtype)[0, ...]
        return download(self.device, tensor.address, tensor.layout, self.stream)

    def adopt(self, array: Array) -> DeviceArray:
        tensor = self.allocator((array.shape, array.dtype, array.strides), False)
        upload(self.device, tensor.address, array, self.stream)
        return tensor

    def launch(self, op: host.Launch) -> None:
        for each in self.launches(op, lambda tensor: tensor.address, int):
            words = np.array(each.words, np.int64)
            if each.rows is not None:
                table = self.adopt(words)
                words = np.array([table.address, each.rows], np.int64)
            pointers = words.ctypes.data + 8 * np.arange(words.size)
            shape = each.blocks, each.threads
            self.device.launch(each.kernel, *shape, pointers.ctypes.data, self.stream)

    def multiply(self, op: host.Gemm) -> None:
        self.product(op)([self.values[x].address for x in op.operands], self.stream)
