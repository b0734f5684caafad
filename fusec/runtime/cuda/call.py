"""The part of a call on a GPU that needs Python: streams, memory and copies.

A plan calls just those methods that it needs, with integers that it has computed. Memory comes from
the library of the first argument on the device, and goes back in the stream's order, so it need
only live until the work that uses it is queued.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from xdsl.ir import Operation

from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.host import Check
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import (
    ANY_LIBRARY,
    DeviceArray,
    Layout,
    Library,
    Site,
    stepped_layout,
)
from fusec.runtime.cuda.device import not_capturable, upload_for_any_stream
from fusec.runtime.cuda.overlap import has_overlap

QUEUED_BYTES = 1 << 16
"""The most bytes in one upload. The driver may wait before it copies more that are not pinned."""


class Residence:
    """Where a plan's arguments lie, and whose they are. It is the same at any size."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        ordinal: int,
        by_value: Collection[int],
        written: Collection[int],
        result_count: int,
    ) -> None:
        self.ordinal, self.device = ordinal, devices.device(ordinal)
        on_device = {n: each.library for n, each in enumerate(layouts) if each.library is not None}
        self.leader = next(iter(on_device), None)
        """The first argument on the device. Without one, the results are NumPy's arrays."""
        self.library = next(iter(on_device.values()), ANY_LIBRARY)
        is_uniform = self.library is not ANY_LIBRARY and len(set(on_device.values())) == 1
        self.followers = {} if is_uniform else on_device
        """The arguments that may be in use on other streams."""
        self.uploads = [n for n in range(len(layouts)) if n not in on_device and n not in by_value]
        self.written = frozenset(written)
        self.written_by_library: dict[Library, list[int]] = defaultdict(list)
        for position in sorted(self.written & on_device.keys()):
            self.written_by_library[on_device[position]].append(position)
        self.pack: Any = itemgetter(*range(result_count)) if result_count else tuple


def with_call(runner: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that gives the results, or what the runner gives if it runs no plan."""

    def run(*arguments: Any) -> Any:
        call = Call()  # An `__init__` would take a tenth of the whole call's time.
        call.arguments, call.described, call.is_entered = [*arguments], {}, False
        try:
            outcome = runner(*arguments, call)
            return call.residence.pack(call.results) if outcome == () else outcome
        finally:
            if call.is_entered:
                call.leave()

    return run


class Call(Site):
    """The state of one call. A plan gets it as a last argument, whose address is the object's."""

    arguments: list[Any]
    described: dict[int, DeviceArray]
    """The arguments that the native entry could not read by itself."""
    is_entered: bool
    residence: Residence
    results: dict[int, Any]
    memory: list[tuple[Any, int]]
    """The owner and address of each temporary, in the order of allocation."""
    held: dict[object, Any]
    """Other memory, each piece under a key that a later piece may take over."""
    other_streams: Collection[int] = ()

    def read(self, position: int) -> tuple[bytes, int] | None:
        """Describes an argument for the native entry. It returns None for an unusable one."""
        try:
            self.described[position] = array = host.described(self.arguments[position])
        except FusecError:
            return None
        self.arguments[position] = array.owner
        return array.layout.record, array.address

    def _described(self, position: int) -> DeviceArray:
        return self.described.get(position) or host.described(self.arguments[position])

    def overlaps(self, written: Collection[int]) -> bool:
        return has_overlap([*map(self._described, range(len(self.arguments)))], written)

    def begin(self, residence: Residence) -> int:
        """Returns the call's stream."""
        self.residence, self.ordinal, leader = residence, residence.ordinal, residence.leader
        self.results, self.memory, self.held = {}, [], {}
        self.like = None if leader is None else self.arguments[leader]
        self.stream = residence.library.stream(self.ordinal, self.described.get(leader))  # type: ignore[arg-type]
        return self.stream

    def enter(self) -> None:
        self.residence.device.__enter__()
        self.is_entered = True

    def leave(self) -> None:
        device = self.residence.device
        try:
            for other in self.other_streams:
                device.order(self.stream, other)
        finally:
            device.__exit__()

    def refuse_capture(self, cause: str, op: Operation) -> None:
        if self.residence.device.is_capturing(self.stream):
            raise not_capturable(cause, op.location)

    def keep_if_captured(self, owner: object) -> None:
        """Keeps memory that a CUDA graph reads, since it may outlive the function."""
        if self.residence.device.is_capturing(self.stream):
            self.residence.device.keep(owner)

    def follow_streams(self) -> None:
        """Orders the call with the arguments' other streams, which a CUDA graph cannot wait for."""
        device, followers = self.residence.device, self.residence.followers.items()
        streams = {each.stream(self.ordinal, self.described.get(n)) for n, each in followers}
        if (others := streams - {self.stream}) and not device.is_capturing(self.stream):
            if any(map(device.is_capturing, others)):
                raise not_capturable("its first array on the GPU belongs to another stream")
            self.other_streams = others
            for other in others:
                device.order(other, self.stream)

    def note_written(self, library: Library, positions: Sequence[int]) -> None:
        arguments = self.arguments
        library.note_written([arguments[position] for position in positions])

    def download_results(self) -> None:
        self.results = {n: self._download(x.address, x.layout) for n, x in self.results.items()}

    def download_argument(self, position: int) -> None:
        (layout, _, owner, _), (_, address) = self.described[position], self.held[position]
        owner.given[...] = self._download(address, layout)

    def _download(self, address: int, layout: Layout) -> Array:
        return host.download(self.residence.device, address, layout, self.stream)

    def _hold(self, key: object, nbytes: int) -> int:
        self.held[key] = _, address = self.residence.library.scratch(self, nbytes)
        return address

    def upload_argument(self, position: int) -> int:
        """Copies a NumPy array to the device, and returns its address there."""
        array = self._described(position).owner.dense
        address = self._hold(position, array.nbytes)
        host.upload(self.residence.device, address, array, self.stream)
        return address

    def wait(self) -> None:
        self.residence.device.synchronize(self.stream)

    def new_result(self, dtype: DType, position: int, rank: int, *axes: int) -> int:
        """Makes a result, and returns its address. `axes` has its shape, then its strides."""
        made = self.residence.library.empty(self, dtype, axes[:rank], axes[rank:])
        self.results[position], address = made
        return address

    def new_host_result(self, dtype: DType, position: int, rank: int, *axes: int) -> int:
        """Makes room on the device for a result that `download_results` gives to NumPy."""
        layout = stepped_layout(dtype.numpy, axes[:rank], axes[rank:], None, host.HOST)
        address = self._hold(("result", position), layout.nbytes)
        self.results[position] = DeviceArray(layout, address, None)
        return address

    def allocate(self, nbytes: int) -> int:
        self.memory.append(made := self.residence.library.scratch(self, nbytes))
        return made[1]

    def mark(self) -> int:
        return len(self.memory)

    def collect(self, mark: int, *kept: int) -> None:
        self.memory[mark:] = [each for each in self.memory[mark:] if each[1] in kept]

    def upload(self, address: int, source: int, nbytes: int) -> None:
        for start in range(0, nbytes, QUEUED_BYTES):
            count = min(nbytes - start, QUEUED_BYTES)
            self.residence.device.upload(address + start, source + start, count, self.stream)

    def upload_tables(self, source: int, nbytes: int) -> int:
        """Puts the words on the device, in place of the last such, and returns their address."""
        if (device := self.residence.device).is_capturing(self.stream):
            # Every replay has the same addresses and sizes, so the graph needs no copy of its own.
            device.keep(memory := upload_for_any_stream(device, source, nbytes))
            return memory.address
        self.upload(address := self._hold("tables", nbytes), source, nbytes)
        return address

    def download(self, key: object, address: int, nbytes: int) -> int:
        """Waits for a copy of device memory, and returns its address on the host."""
        self.held[key] = copy = np.empty(max(nbytes, 1), np.uint8)
        if nbytes:
            self.residence.device.download(copy.ctypes.data, address, nbytes, self.stream)
        return copy.ctypes.data

    def check(self, op: Check, flag: int) -> None:
        """Raises the op's error if the flag is set. In a CUDA graph the device asserts instead."""
        if self.residence.device.is_capturing(self.stream):
            self.residence.device.queue_assertion(flag, str(op.failure()), self.stream)
            return
        self.download(op, flag, 1)
        if self.held[op][0]:
            raise op.failure()

    def spill(self, key: object, bits: int) -> int:
        """Returns an address on the host that holds an argument that was passed by value."""
        self.held[key] = copy = np.array(bits, np.int64)
        return copy.ctypes.data

    def multiply(self, dtype: DType, *numbers: int) -> None:
        """Queues a product. The numbers are its shape, and then each operand's `Matrices`."""
        operands = numbers[4:8], numbers[8:12], numbers[12:]
        self.residence.device.multiply(dtype, numbers[:4], operands, self.stream)
