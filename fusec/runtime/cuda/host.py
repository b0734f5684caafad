"""Arrays and numbers on the host, as arguments and results of a program on a GPU."""

import struct
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.runtime.arguments import byte_span
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.arrays import ANY_LIBRARY, DeviceArray, Layout, describe, layout_of
from fusec.runtime.cuda.device import DEFAULT_STREAM, Device

HOST = -1


def _dense(array: Array) -> Array:
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    return array.astype(array.dtype.newbyteorder("="), copy=not is_dense)


class Staged(NamedTuple):
    given: Any
    dense: Any
    """The contiguous array that is copied to the device."""


_FLOAT, _AS_INTEGER = struct.Struct("d"), struct.Struct("q")
_FLOAT_LAYOUT = layout_of((), np.dtype(float), (), None, HOST, False)


def stage(value: Any) -> DeviceArray:
    """Describes a host value by the layout of its dense copy. A scalar's address is its bits."""
    if type(value) is float:
        (bits,) = _AS_INTEGER.unpack(_FLOAT.pack(value))
        return DeviceArray(_FLOAT_LAYOUT, bits, None)
    array = np.asarray(value)
    dense = _dense(array)
    is_writeable = array is value and array.flags.writeable
    layout = layout_of(dense.shape, dense.dtype, dense.strides, None, HOST, is_writeable)
    bits = 0 if array.ndim else int.from_bytes(dense.tobytes()[:8], "little", signed=True)
    return DeviceArray(layout, bits, Staged(array, dense))


def nothing_on(ordinal: int) -> DeviceArray:
    """Returns an array that only names a device, for allocations that follow no argument."""
    return DeviceArray(layout_of((0,), np.dtype(np.uint8), (1,), ANY_LIBRARY, ordinal), 0, None)


def upload(device: Device, address: int, array: Array, stream: int) -> None:
    if array.nbytes:
        device.upload(address, array.ctypes.data, array.nbytes, stream)


def download(device: Device, address: int, layout: Layout, stream: int) -> Array:
    """Returns a copy with the same strides. It waits for the stream."""
    low, high = byte_span(layout) if layout.nbytes else (0, 0)
    memory = np.empty(high - low, np.uint8)
    if layout.nbytes:
        device.download(memory.ctypes.data, address + low, high - low, stream)
    return np.ndarray(layout.shape, layout.dtype, memory, -low, layout.strides)


def to_device(array: Array) -> Any:
    """Returns a copy on the current device, as a numba array."""
    staged, ordinal = stage(array), devices.ordinal_of()
    given = staged.layout
    with (device := devices.device(ordinal)):
        copy, address = ANY_LIBRARY.empty(
            nothing_on(ordinal), given.dtype, given.shape, given.steps, DEFAULT_STREAM
        )
        upload(device, address, staged.owner.dense, DEFAULT_STREAM)
    return copy


def to_host(array: Any) -> Array:
    """Returns a NumPy copy of an array that is on a device."""
    source = describe(array)
    assert source.layout.library is not None
    with (device := devices.device(source.layout.device)):
        return download(device, source.address, source.layout, source.layout.library.stream(source))
