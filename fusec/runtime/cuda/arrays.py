"""Adapts arrays on a GPU: their layouts, and their libraries' streams and allocators."""

from __future__ import annotations

import inspect
import math
import sys
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects import dtypes
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.lazy import cached_property
from fusec.dialects.tensors import dense_strides
from fusec.runtime.cpu import tensors
from fusec.runtime.cpu.entry import packed_layout
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.device import DEFAULT_STREAM, LEGACY_STREAM, Allocation
from fusec.runtime.matching import Flag

_INTERFACE = "__cuda_array_interface__"
KNOWN_LAYOUTS = 1 << 14
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """An array's shape, type, strides and device. Equal ones are one object, for quick look-up."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    library: Library | None
    """The library that owns the array, or None for an array on the host."""
    device: int
    is_writeable: bool = True

    @cached_property
    def kind(self) -> int:
        """The word that plans test, for the type, the library and the device. 0 suits no plan."""
        if (dtype := dtypes.BY_NUMPY_NAME.get(self.dtype.name)) is None:
            return 0
        return self.library.kind(dtype, self.device) if self.library else id(dtype.numpy.type)

    @cached_property
    def record(self) -> bytes:
        return packed_layout(self.kind, Flag.WRITEABLE * self.is_writeable, self.shape, self.steps)

    @cached_property
    def steps(self) -> tuple[int, ...]:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def flags(self) -> SimpleNamespace:
        axes = zip(self.shape, self.steps, dense_strides(self.shape), strict=True)
        is_dense = all(size == 1 or step == dense for size, step, dense in axes)
        return SimpleNamespace(
            c_contiguous=is_dense or not self.nbytes, writeable=self.is_writeable
        )


layout_of = lru_cache(KNOWN_LAYOUTS)(Layout)


def stepped_layout(
    dtype: np.dtype[Any], shape: Shape, steps: Shape, library: Library | None, device: int
) -> Layout:
    """Returns the layout whose strides, counted in elements, are `steps`."""
    return layout_of(shape, dtype, tuple(step * dtype.itemsize for step in steps), library, device)


class DeviceArray(NamedTuple):
    layout: Layout
    address: int
    owner: Any
    stream: int | None = None
    """The stream that the array's interface names, if its library has no current one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def site(self) -> Site:
        """Where memory for an array like this comes from."""
        site, layout = Site(), self.layout
        assert layout.library is not None
        site.like, site.ordinal = self.owner, layout.device
        site.stream = layout.library.stream(layout.device, self)
        return site


class Site:
    """Where to allocate: beside an array if there is one, on a device, and for a stream."""

    like: Any
    ordinal: int
    stream: int


_kinds: dict[object, object] = {}


def _is_numba(array: object) -> bool:
    return hasattr(type(array), "__cuda_ndarray__")


class Library:
    """An adapter for any library with the CUDA array interface. Its results are numba's arrays."""

    def describe(self, array: Any) -> DeviceArray:
        interface = getattr(array, _INTERFACE)
        shape, (address, is_read_only) = tuple(interface["shape"]), interface["data"]
        # The interface has no name for bfloat16.
        dtype = np.dtype(array.dtype if "V" in str(interface["typestr"]) else interface["typestr"])
        dense = (step * dtype.itemsize for step in dense_strides(shape))
        # numba's interface says that a broadcast array is dense.
        strides = tuple(array.strides if _is_numba(array) else interface.get("strides") or dense)
        if interface.get("mask") is not None:
            raise FusecError("a masked array is not supported")
        if not dtype.isnative or any(each % dtype.itemsize for each in (address, *strides)):
            raise FusecError("an array on a GPU must be aligned, and in native byte order")
        layout = layout_of(
            shape, dtype, strides, self, self._ordinal(array, address), not is_read_only
        )
        stream = int(interface.get("stream") or LEGACY_STREAM)
        return DeviceArray(
            layout, address, array, DEFAULT_STREAM if stream == LEGACY_STREAM else stream
        )

    def _ordinal(self, array: Any, address: int) -> int:
        return devices.ordinal_of(address)

    def kind(self, dtype: DType, ordinal: int) -> int:
        return id(_kinds.setdefault(key := (self, dtype, ordinal), key))

    def stream(self, ordinal: int, array: DeviceArray | None) -> int:
        return (array and array.stream) or DEFAULT_STREAM

    def scratch(self, site: Site, nbytes: int) -> tuple[Any, int]:
        """Allocates memory, and returns its owner and its address."""
        kept = getattr(site.like, "stream", None)
        memory = Allocation(devices.device(site.ordinal), nbytes, site.stream, kept)
        return memory, memory.address

    def empty(self, site: Site, dtype: DType, shape: Shape, steps: Shape) -> tuple[Any, int]:
        """Allocates a dense array, and returns it and its address."""
        layout = stepped_layout(dtype.numpy, shape, steps, self, site.ordinal)
        memory, address = self.scratch(site, layout.nbytes)
        return self._array(DeviceArray(layout, address, site.like, site.stream), memory), address

    def view(self, whole: DeviceArray, part: DeviceArray) -> Any:
        """Returns an array for a part of the whole's memory, or None if the library cannot."""
        return self._array(part, whole.owner)

    def _array(self, like: DeviceArray, memory: object) -> Any:
        layout, data = like.layout, (like.address, not like.layout.is_writeable)
        interface = {"version": 3, "shape": layout.shape, "strides": layout.strides}
        interface |= {"typestr": layout.dtype, "data": data, "stream": like.stream or LEGACY_STREAM}
        array = devices.device(layout.device).array(interface, memory)
        if _is_numba(like.owner):
            array.stream = like.owner.stream  # This keeps the stream alive.
        return array

    def note_written(self, arrays: list[Any]) -> None:
        """Tells the library that these arrays have been changed."""


class _CuPy(Library):
    def __init__(self) -> None:
        self.cupy = import_module("cupy")

    def describe(self, array: Any) -> DeviceArray:
        layout = layout_of(array.shape, array.dtype, array.strides, self, array.device.id)
        return DeviceArray(layout, array.data.ptr, array)

    def stream(self, ordinal: int, array: DeviceArray | None) -> int:
        return int(self.cupy.cuda.get_current_stream(ordinal).ptr)

    def scratch(self, site: Site, nbytes: int) -> tuple[Any, int]:
        memory = self.cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def empty(self, site: Site, dtype: DType, shape: Shape, steps: Shape) -> tuple[Any, int]:
        itemsize = dtype.numpy.itemsize
        memory, address = self.scratch(site, math.prod(shape) * itemsize)
        strides = tuple([step * itemsize for step in steps])
        return self.cupy.ndarray(shape, dtype.numpy, memory, strides), address

    def view(self, whole: DeviceArray, part: DeviceArray) -> Any:
        memory = whole.owner.data + (part.address - whole.address)
        return self.cupy.ndarray(part.shape, part.layout.dtype, memory, part.layout.strides)


class _Torch(Library):
    """The native entry reads a plain tensor by itself. `describe` is for others, and for errors."""

    device_type = tensors.CUDA

    def __init__(self) -> None:
        from fusec._private.torch import cuda_functions

        self.torch = torch = import_module("torch")
        self._current_device, self._current_stream, self._empty = cuda_functions()
        self._plain = torch.Tensor, torch.nn.Parameter
        self._dtypes = {name: getattr(torch, name) for name in dtypes.BY_NUMPY_NAME}
        tensors.enable()
        self._layout = lru_cache(KNOWN_LAYOUTS)(self._new_layout)

    def _new_layout(self, shape: Any, steps: tuple[int, ...], dtype: Any, device: int) -> Layout:
        if device < 0:
            raise FusecError("a tensor is on the CPU; move it to the GPU, or pass a NumPy array")
        if (name := str(dtype).removeprefix("torch.")) not in dtypes.BY_NUMPY_NAME:
            raise FusecError(f"tensors of {name} are not supported")
        return stepped_layout(dtypes.BY_NUMPY_NAME[name].numpy, tuple(shape), steps, self, device)

    def describe(self, array: Any) -> DeviceArray:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise FusecError("a tensor requires a gradient; detach it, or use torch.no_grad()")
        if array.is_neg() or array.is_conj() or array.layout is not self.torch.strided:
            raise FusecError("a sparse, lazily negated or conjugated tensor is not supported")
        layout = self._layout(array.shape, array.stride(), array.dtype, array.get_device())
        if not (address := array.data_ptr()) and layout.nbytes:
            raise FusecError("a tensor has elements but no memory")
        return DeviceArray(layout, address, array)

    def kind(self, dtype: DType, ordinal: int) -> int:
        return tensors.kind_of(dtype, self.device_type, ordinal)

    def stream(self, ordinal: int, array: DeviceArray | None) -> int:
        return self._current_stream(ordinal)

    def scratch(self, site: Site, nbytes: int) -> tuple[Any, int]:
        return self.empty(site, dtypes.U8, (nbytes,), (1,))

    def empty(self, site: Site, dtype: DType, shape: Shape, steps: Shape) -> tuple[Any, int]:
        if type(site.like) in self._plain and site.ordinal == self._current_device():
            tensor = self._empty(shape, steps, self._dtypes[dtype.numpy_name])
        else:
            tensor = site.like.new_empty_strided(shape, steps, dtype=self._dtypes[dtype.numpy_name])
        return tensor, tensor.data_ptr()

    def view(self, whole: DeviceArray, part: DeviceArray) -> Any:
        layout = part.layout
        if any(size > 1 and step < 0 for size, step in zip(part.shape, layout.steps, strict=True)):
            return None
        offset = (
            whole.owner.storage_offset() + (part.address - whole.address) // layout.dtype.itemsize
        )
        return whole.owner.as_strided(part.shape, [*map(abs, layout.steps)], offset)

    def note_written(self, arrays: list[Any]) -> None:
        """Bumps the tensors' versions for autograd, as any in-place op does."""
        self.torch.autograd.graph.increment_version(arrays)


ANY_LIBRARY = Library()
libraries: dict[type, Library] = {}
"""The adapter for each type of array met so far."""


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_on_device(value: Any) -> bool:
    if type(value) is DeviceArray:
        return True
    if isinstance(value, np.ndarray | type):
        return False
    if _is_instance(value, "torch", "Tensor"):
        return bool(value.is_cuda)
    # An object's own __getattr__ is not asked, as it might answer to anything.
    return inspect.getattr_static(value, _INTERFACE, None) is not None and hasattr(
        value, _INTERFACE
    )


def is_known(value: Any) -> bool:
    """Returns whether an array of this type has been on a device. This one may not be."""
    return type(value) is DeviceArray or type(value) in libraries


@lru_cache
def _library(kind: type[Library]) -> Library:
    return kind()


def describe(array: Any) -> DeviceArray:
    if (library := libraries.get(type(array))) is None:
        if type(array) is DeviceArray:
            return array
        library = ANY_LIBRARY
        if _is_instance(array, "torch", "Tensor"):
            library = _library(_Torch)
        elif _is_instance(array, "cupy", "ndarray"):
            library = _library(_CuPy)
        libraries[type(array)] = library
    return library.describe(array)
