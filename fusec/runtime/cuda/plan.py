"""Plans: what a call allocates, copies and queues, for given layouts of the arguments."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.function import immediate_arguments
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import ANY_LIBRARY, DeviceArray, Layout, Library, layout_of
from fusec.runtime.cuda.executor import StreamExecutor
from fusec.runtime.cuda.overlap import has_overlap
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.cuda.steps import Steps
from fusec.runtime.executor import Storage, capacity_of

_BYTE = np.dtype(np.uint8)
_NO_ARRAY = host.stage(0)


class Plan(ABC):
    """A way to run a program. Results belong to the library of the first argument on the device."""

    def __init__(self, program: CudaProgram, layouts: Sequence[Layout], ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = devices.device(ordinal)
        function = program.function
        on_device = {n: each.library for n, each in enumerate(layouts) if each.library is not None}
        self.leader = next(iter(on_device), None)
        self.library = next(iter(on_device.values()), ANY_LIBRARY)
        is_uniform = self.library is not ANY_LIBRARY and len(set(on_device.values())) == 1
        self.followers = {} if is_uniform else on_device
        """The arguments that may be in use on other streams."""
        self.written = frozenset(program.written_arguments)
        self.written_by_library: dict[Library, list[int]] = defaultdict(list)
        for position in sorted(self.written & on_device.keys()):
            self.written_by_library[on_device[position]].append(position)
        self.disjoint: list[int] = []
        """The addresses at which the arguments were last found not to overlap."""
        self.by_value = {argument.index for argument in immediate_arguments(function)}
        self.uploads = {
            position: self._layout(((layout.nbytes,), _BYTE, (1,)))
            for position, layout in enumerate(layouts)
            if position not in on_device and position not in self.by_value
        }
        self.is_plain = is_uniform and not self.uploads
        self.new_result = self.library.empty if on_device else self.library.scratch

    def _layout(self, storage: Storage) -> Layout:
        return layout_of(*storage, self.library, self.ordinal)

    def overlaps(self, arguments: Sequence[DeviceArray]) -> bool:
        addresses = [x.address if x.layout.library else 0 for x in arguments]
        if addresses != self.disjoint or self.uploads:
            if has_overlap(arguments, self.written):
                return True
            self.disjoint = addresses
        return False

    def run(self, arguments: Sequence[DeviceArray]) -> list[Any]:
        like = _NO_ARRAY if self.leader is None else arguments[self.leader]
        stream = self.library.stream(like)
        words = [argument.address for argument in arguments]
        with self.device:
            if self.is_plain:
                return self._queue(arguments, words, like, stream)
            streams = {each.stream(arguments[n]) for n, each in self.followers.items()}
            for other in streams - {stream}:
                self.device.order(other, stream)
            results = self._queue_with_copies(arguments, words, like, stream)
            for other in streams - {stream}:
                self.device.order(stream, other)
            return results

    @abstractmethod
    def _queue(
        self, arguments: Sequence[DeviceArray], words: list[int], like: DeviceArray, stream: int
    ) -> list[Any]:
        """Queues the program on the arguments' addresses, `words`, and returns its results."""

    def _note_written(self, arguments: Sequence[DeviceArray]) -> None:
        """Marks the written arguments. It precedes the work, since a failed call may write too."""
        for library, positions in self.written_by_library.items():
            library.note_written([arguments[position].owner for position in positions])

    def _queue_with_copies(
        self, arguments: Sequence[DeviceArray], words: list[int], like: DeviceArray, stream: int
    ) -> list[Any]:
        copies = []
        for position, layout in self.uploads.items():
            memory, words[position] = self.library.scratch(like, layout, stream)
            host.upload(self.device, words[position], arguments[position].owner.dense, stream)
            copies.append(memory)
        if copies:
            self.device.synchronize(stream)  # A pinned array is read only when its turn comes.
        results = self._queue(arguments, words, like, stream)
        for position in self.written.intersection(self.uploads):
            layout, _, owner, _ = arguments[position]
            owner.given[...] = host.download(self.device, words[position], layout, stream)
        return results


class RecordedPlan(Plan):
    """Replays the steps of a program without control flow."""

    def __init__(
        self,
        program: CudaProgram,
        sizes: Mapping[str, int],
        layouts: Sequence[Layout],
        ordinal: int,
    ) -> None:
        super().__init__(program, layouts, ordinal)
        with self.device:
            self.steps = Steps(program, sizes, self.device)
        self.results = [self._layout(self.steps.results[n]) for n in sorted(self.steps.results)]
        self.scratch = self._layout(((self.steps.scratch_bytes,), _BYTE, (1,)))

    def _queue(
        self, arguments: Sequence[DeviceArray], words: list[int], like: DeviceArray, stream: int
    ) -> list[Any]:
        results = []
        for layout in self.results:
            result, address = self.new_result(like, layout, stream)
            results.append(result)
            words.append(address)
        if offsets := self.steps.offsets:
            # It is released in the stream's order, so it need only live until the work is queued.
            _scratch, address = self.library.scratch(like, self.scratch, stream)
            words += [address + offset for offset in offsets]
        if self.written_by_library:
            self._note_written(arguments)
        self.steps.queue(words, stream)
        if self.leader is not None:
            return results
        places = zip(words[len(arguments) :], self.results, strict=False)
        return [host.download(self.device, at, layout, stream) for at, layout in places]


class InterpretedPlan(Plan):
    """Runs a program with control flow, whose steps depend on its data."""

    def __init__(
        self,
        program: CudaProgram,
        sizes: Mapping[str, int],
        layouts: Sequence[Layout],
        ordinal: int,
    ) -> None:
        super().__init__(program, layouts, ordinal)
        self.executor = partial(StreamExecutor, program, sizes, self.device)

    def _queue(
        self, arguments: Sequence[DeviceArray], words: list[int], like: DeviceArray, stream: int
    ) -> list[Any]:
        spare: list[Any] = []

        def allocate(storage: Storage, is_result: bool) -> DeviceArray:
            """Allocates a tensor. An empty result has no memory, so kernels get some scratch."""
            layout = self._layout(storage)
            if is_result and layout.nbytes:
                owner, address = self.new_result(like, layout, stream)
                return DeviceArray(layout, address, owner)
            room = self._layout(((capacity_of(storage),), _BYTE, (1,)))
            owner, address = self.library.scratch(like, room, stream)
            if is_result:
                spare.append(owner)
                owner, _ = self.new_result(like, layout, stream)
            return DeviceArray(layout, address, owner)

        tensors = [
            DeviceArray(x.layout, address, None if position in self.by_value else x)
            for position, (x, address) in enumerate(zip(arguments, words, strict=True))
        ]
        self._note_written(arguments)
        results = (executor := self.executor(stream, allocate)).call(tensors)
        return [executor.read(x) if self.leader is None else x.owner for x in results]
