"""A program worked out for some arguments' layouts: what a call allocates, copies and queues."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fusec.dialects.function import immediate_arguments, return_op
from fusec.dialects.index import evaluate
from fusec.runtime.arena import Storage, storage_of
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import ANY_LIBRARY, DeviceArray, Layout, Library, layout_of
from fusec.runtime.cuda.overlap import has_overlap
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.cuda.steps import Steps

_BYTE = np.dtype(np.uint8)
_NO_ARRAY = host.stage(0)


class Plan:
    """Results belong to the library of the first argument that is on the device, if any is."""

    def __init__(
        self,
        program: CudaProgram,
        sizes: Mapping[str, int],
        layouts: Sequence[Layout],
        ordinal: int,
    ) -> None:
        size = cache(partial(evaluate, values=sizes))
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

        def on_this_device(storage: Storage) -> Layout:
            return layout_of(*storage, self.library, ordinal)

        by_value = {argument.index for argument in immediate_arguments(function)}
        self.uploads = {
            position: on_this_device(((layout.nbytes,), _BYTE, (1,)))
            for position, layout in enumerate(layouts)
            if position not in on_device and position not in by_value
        }
        self.is_plain = is_uniform and not self.uploads
        self.new_result = self.library.empty if on_device else self.library.scratch
        results = return_op(function).operands
        self.results = [on_this_device(storage_of(result, size)) for result in results]
        with self.device:
            self.steps = Steps(program, size, self.device)
        self.scratch = on_this_device(((self.steps.scratch_bytes,), _BYTE, (1,)))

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

    def _queue(
        self, arguments: Sequence[DeviceArray], words: list[int], like: DeviceArray, stream: int
    ) -> list[Any]:
        """Adds the addresses of the results, and of the temporaries, to `words`."""
        results = []
        for layout in self.results:
            result, address = self.new_result(like, layout, stream)
            results.append(result)
            words.append(address)
        if offsets := self.steps.offsets:
            # It is released in the stream's order, so it need only live until the work is queued.
            _scratch, address = self.library.scratch(like, self.scratch, stream)
            words += [address + offset for offset in offsets]
        # This comes first, since a call that fails a check may have written too.
        for library, positions in self.written_by_library.items():
            library.note_written([arguments[position].owner for position in positions])
        self.steps.queue(words, stream)
        return results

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
        if self.leader is not None:
            return results
        places = zip(words[len(arguments) :], self.results, strict=False)
        return [host.download(self.device, at, layout, stream) for at, layout in places]
