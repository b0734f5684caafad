"""`fusec.onnx.IOBinding`: the inputs of a session's runs, and the buffers for their outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusec.api.onnx.values import OrtValue, array_at, array_of, described, is_ort_value, require_cpu
from fusec.api.onnx.variants import Aliases
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.frontends.onnx.model import Interface


def _require_port(name: str, kind: str, known: Mapping[str, int]) -> None:
    if name not in known:
        raise FusecError(f"there is no {kind} {name!r} (there are: {', '.join(map(repr, known))})")


def _memory_of(x: object) -> object:
    """Returns a key that is equal for arrays that are the same elements, and None for no array."""
    if not isinstance(x, np.ndarray) or not x.size or not x.flags.c_contiguous:
        return None
    return x.__array_interface__["data"], x.shape, x.dtype


class IOBinding:
    """Has the methods of onnxruntime's class of this name. It copies nothing that is bound."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self._inputs = {
            x.name: n for n, x in enumerate((*interface.inputs, *interface.overridable))
        }
        self._outputs = {x.name: n for n, x in enumerate(interface.outputs)}
        self.feeds: dict[str, Any] = {}
        self.buffers: dict[str, Array | None] = {}
        """The bound outputs, in order. Each run allocates those that are None."""
        self._results: Sequence[Array] | None = None
        self._memories: dict[object, str] = {}
        """The output that each buffer was bound to, when the aliases were last worked out."""
        self._aliases: Aliases | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _require_port(name, "input", self._inputs)
        self.feeds[name] = array_of(arr_on_cpu)
        # Working out the aliases takes longer than a small model does.
        if self._memories and (
            _memory_of(self.feeds[name]) in self._memories
            or any(name == each for _, each in self._aliases or ())
        ):
            self._aliases = None

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type))

    def _bind_buffer(self, name: str, buffer: Array | None) -> None:
        _require_port(name, "output", self._outputs)
        if buffer is not None and not buffer.flags.writeable:
            raise FusecError(f"the buffer for the output {name!r} is read-only")
        if buffer is not None or self.buffers.get(name) is not None:
            self._aliases = None
        self.buffers[name] = buffer

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run gives a new array, in the CPU's memory."""
        if buffer_ptr is None:
            return self._bind_buffer(name, None)
        require_cpu(device_type)
        if element_type is None or shape is None:
            raise FusecError(f"the buffer for the output {name!r} needs a type and a shape")
        return self._bind_buffer(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if not is_ort_value(ortvalue):
            raise FusecError(f"expected an OrtValue for {name!r}, got {type(ortvalue).__name__}")
        self._bind_buffer(name, array_of(ortvalue))

    def clear_binding_inputs(self) -> None:
        self.feeds, self._aliases = {}, None

    def clear_binding_outputs(self) -> None:
        self.buffers, self._results, self._aliases = {}, None, None

    def synchronize_inputs(self) -> None:
        """Does nothing, since the CPU's memory has no transfers under way."""

    def synchronize_outputs(self) -> None:
        """Does nothing, since a run returns only once its outputs are stored."""

    def _arrays(self) -> list[Array]:
        if self._results is None and any(x is None for x in self.buffers.values()):
            raise FusecError("the outputs have no values before run_with_iobinding")
        return [
            (self._results or ())[self._outputs[name]] if buffer is None else buffer
            for name, buffer in self.buffers.items()
        ]

    def get_outputs(self) -> list[OrtValue]:
        return [*map(OrtValue, self._arrays())]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [x.copy() for x in self._arrays()]

    def aliases(self) -> Aliases:
        """Returns each output that is bound to the very memory of an input, with that input."""
        if not self.buffers:
            raise FusecError("no output is bound")
        if self._aliases is None:
            self._memories = {_memory_of(x): name for name, x in self.buffers.items()}
            self._memories.pop(None, None)
            outputs = {name: self._memories.get(_memory_of(x)) for name, x in self.feeds.items()}
            self._aliases = frozenset((y, x) for x, y in outputs.items() if y is not None)
        return self._aliases

    def store(self, results: Sequence[Array]) -> None:
        """Takes all of a run's results. One that was stored in an input is that very feed."""
        stored = {y for y, x in self.aliases() if results[self._outputs[y]] is self.feeds[x]}
        copies = [
            (name, buffer, results[self._outputs[name]])
            for name, buffer in self.buffers.items()
            if buffer is not None and name not in stored
        ]
        for name, buffer, result in copies:
            if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
                given = f"its buffer is {described(buffer)}"
                raise FusecError(f"the output {name!r} is {described(result)}, but {given}")
        for _, buffer, result in copies:
            buffer[...] = result
        self._results = results
