"""The part of a call on a GPU that needs Python: streams, memory and copies.

A plan calls these methods with integers that it has computed. Memory comes from the library of the
first argument on the device, and goes back in the stream's order, so it need only live until the
work that uses it is queued.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import Array, DType
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import (
    ANY_LIBRARY,
    DeviceArray,
    Layout,
    Library,
    layout_of,
    stepped_layout,
)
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

    def overlaps(self, call: "Call") -> bool:
        return has_overlap(call.arguments, self.written)

    def begin(self, call: "Call") -> int:
        """Makes the device current and waits for the arguments, and returns the call's stream."""
        arguments, leader = call.arguments, self.leader
        call.like = like = host.nothing_on(self.ordinal) if leader is None else arguments[leader]
        call.stream = stream = self.library.stream(like)
        self.device.__enter__()
        call.residence = self
        if self.followers:
            streams = {each.stream(arguments[n]) for n, each in self.followers.items()}
            call.other_streams = streams - {stream}
            for other in call.other_streams:
                self.device.order(other, stream)
        # Writes are noted before the work, since a call that fails may write too.
        for library, positions in self.written_by_library.items():
            library.note_written([arguments[position].owner for position in positions])
        return stream


class Call:
    """The state of one call. A plan gets it as a last argument, whose address is the object's."""

    layout = layout_of((), np.dtype(object), (), None, host.HOST)
    residence: Residence
    like: DeviceArray
    stream: int
    other_streams: Collection[int] = ()

    def __init__(self, arguments: Sequence[DeviceArray]) -> None:
        self.address, self.arguments = id(self), arguments
        self.results: dict[int, Any] = {}
        self.memory: list[tuple[Any, int]] = []
        """The owner and address of each temporary, in the order of allocation."""
        self.held: dict[object, Any] = {}
        """Other memory, each piece under a key that a later piece may take over."""

    def run(self, runner: Callable[..., Any]) -> Any:
        """Returns the results, or else what the runner gives if it runs no plan."""
        try:
            outcome = runner(*self.arguments, self)
            return self._finish() if outcome == () else outcome
        finally:
            if (residence := vars(self).get("residence")) is not None:
                for other in self.other_streams:
                    residence.device.order(self.stream, other)
                residence.device.__exit__()

    def _finish(self) -> Any:
        residence, results = self.residence, self.results
        if residence.leader is None:
            results = {n: self._download(x.address, x.layout) for n, x in results.items()}
        if residence.uploads:
            for position in residence.written.intersection(residence.uploads):
                (layout, _, owner, _), (_, address) = self.arguments[position], self.held[position]
                owner.given[...] = self._download(address, layout)
        return results[0] if len(results) == 1 else tuple(results[n] for n in range(len(results)))

    def _download(self, address: int, layout: Layout) -> Array:
        return host.download(self.residence.device, address, layout, self.stream)

    def _hold(self, key: object, nbytes: int) -> int:
        self.held[key] = _, address = self.residence.library.scratch(self.like, nbytes, self.stream)
        return address

    def upload_argument(self, position: int) -> int:
        """Copies a NumPy array to the device, and returns its address there."""
        array = self.arguments[position].owner.dense
        address = self._hold(position, array.nbytes)
        host.upload(self.residence.device, address, array, self.stream)
        return address

    def wait(self) -> None:
        self.residence.device.synchronize(self.stream)

    def new_result(self, position: int, *axes: int, dtype: np.dtype[Any]) -> int:
        """Makes a result, and returns its address. `axes` has its shape, then its strides."""
        residence, rank = self.residence, len(axes) // 2
        shape, steps = axes[:rank], axes[rank:]
        if residence.leader is None:
            layout = stepped_layout(dtype, shape, steps, None, host.HOST)
            address = self._hold(("result", position), layout.nbytes)
            self.results[position] = DeviceArray(layout, address, None)
        else:
            made = residence.library.empty(self.like, dtype, shape, steps, self.stream)
            self.results[position], address = made
        return address

    def allocate(self, nbytes: int) -> int:
        self.memory.append(made := self.residence.library.scratch(self.like, nbytes, self.stream))
        return made[1]

    def mark(self) -> int:
        return len(self.memory)

    def collect(self, mark: int, *kept: int) -> None:
        self.memory[mark:] = [each for each in self.memory[mark:] if each[1] in kept]

    def clear(self, address: int, nbytes: int) -> None:
        self.residence.device.clear(address, nbytes, self.stream)

    def upload(self, address: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.residence.device.upload(address, source, nbytes, self.stream)

    def upload_tables(self, *words: int) -> int:
        """Puts the words on the device, in place of the last such, and returns their address."""
        table = np.frombuffer(struct.pack(f"{len(words)}q", *words), np.uint8)
        address = self._hold("tables", table.size)
        for start in range(0, table.size, QUEUED_BYTES):
            piece = table[start : start + QUEUED_BYTES]
            host.upload(self.residence.device, address + start, piece, self.stream)
        return address

    def download(self, address: int, nbytes: int, *, key: object) -> int:
        """Waits for a copy of device memory, and returns its address on the host."""
        self.held[key] = copy = np.empty(max(nbytes, 1), np.uint8)
        if nbytes:
            self.residence.device.download(copy.ctypes.data, address, nbytes, self.stream)
        return copy.ctypes.data

    def spill(self, bits: int, *, key: object) -> int:
        """Returns an address on the host that holds an argument that was passed by value."""
        self.held[key] = copy = np.array(bits, np.int64)
        return copy.ctypes.data

    def multiply(self, *numbers: int, dtype: DType) -> None:
        """Queues a product. The numbers are its shape, and then each operand's `Matrices`."""
        operands = numbers[4:8], numbers[8:12], numbers[12:]
        self.residence.device.multiply(dtype, numbers[:4], operands, self.stream)
