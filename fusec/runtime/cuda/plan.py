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
from fusec.runtime.cuda.device import DEFAULT_STREAM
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
        by_value = {argument.index for argument in immediate_arguments(function)}
        self.uploads = [n for n in range(len(layouts)) if n not in on_device and n not in by_value]
        self.written = frozenset(program.written_arguments)
        self.written_by_library: dict[Library, list[int]] = defaultdict(list)
        for position in sorted(self.written & on_device.keys()):
            self.written_by_library[on_device[position]].append(position)
        self.disjoint: list[int] = []
        """The addresses at which the arguments were last found not to overlap."""

        def on_this_device(storage: Storage) -> Layout:
            return layout_of(*storage, self.library, ordinal)

        self.copies = [on_this_device(((layouts[n].nbytes,), _BYTE, (1,))) for n in self.uploads]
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
        device, library = self.device, self.library
        if self.leader is None:
            like, stream, make = _NO_ARRAY, DEFAULT_STREAM, library.scratch
        else:
            like, make = arguments[self.leader], library.empty
            stream = library.stream(like)
        others = {each.stream(arguments[n]) for n, each in self.followers.items()} - {stream}
        words = [argument.address for argument in arguments]
        with device:
            for other in others:
                device.order(other, stream)
            kept, results = [], []
            for position, layout in zip(self.uploads, self.copies, strict=True):
                memory, words[position] = library.scratch(like, layout, stream)
                host.upload(device, words[position], arguments[position].owner[1], stream)
                kept.append(memory)
            for layout in self.results:
                result, address = make(like, layout, stream)
                results.append(result)
                words.append(address)
            if self.steps.offsets:
                memory, address = library.scratch(like, self.scratch, stream)
                kept.append(memory)
                words += [address + offset for offset in self.steps.offsets]
            self.steps.queue(words, stream)
            for other in others:
                device.order(stream, other)
            for owner, positions in self.written_by_library.items():
                owner.note_written([arguments[position].owner for position in positions])
            for position in self.written.intersection(self.uploads):
                layout, _, (array, _), _ = arguments[position]
                array[...] = host.download(device, words[position], layout, stream)
            if self.leader is None:
                places = zip(words[len(arguments) :], self.results, strict=False)
                return [host.download(device, at, layout, stream) for at, layout in places]
        return results
