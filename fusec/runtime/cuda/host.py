"""Arrays and numbers on the host, as arguments and results of a program on a GPU."""

from typing import Any

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.arrays import ANY_LIBRARY, DeviceArray, Layout, describe, layout_of
from fusec.runtime.cuda.device import DEFAULT_STREAM, Device

HOST = -1


def _dense(array: Array) -> Array:
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    return array.astype(array.dtype.newbyteorder("="), copy=not is_dense)


def stage(value: Any) -> DeviceArray:
    """The layout is that of the copy that the device will get. A scalar's address is its bits."""
    array = np.asarray(value)
    dense = _dense(array)
    layout = layout_of(dense.shape, dense.dtype, dense.strides, None, HOST, array.flags.writeable)
    bits = 0 if array.ndim else int.from_bytes(dense.tobytes()[:8], "little", signed=True)
    return DeviceArray(layout, bits, (array, dense))


def upload(device: Device, address: int, array: Array, stream: int) -> None:
    if array.nbytes:
        device.upload(address, array.ctypes.data, array.nbytes, stream)


def download(device: Device, address: int, layout: Layout, stream: int) -> Array:
    """Of a dense array."""
    memory = np.empty(layout.nbytes, np.uint8)
    if layout.nbytes:
        device.download(memory.ctypes.data, address, layout.nbytes, stream)
    return np.ndarray(layout.shape, layout.dtype, memory, strides=layout.strides)


def to_device(array: Array) -> Any:
    """A copy on the current device, as a numba array."""
    staged, ordinal = stage(array), devices.ordinal_of()
    given = staged.layout
    layout = layout_of(given.shape, given.dtype, given.strides, ANY_LIBRARY, ordinal)
    with (device := devices.device(ordinal)):
        copy, address = ANY_LIBRARY.empty(staged, layout, DEFAULT_STREAM)
        upload(device, address, staged.owner[1], DEFAULT_STREAM)
    return copy


def to_host(array: Any) -> Array:
    """A copy of a dense array that is on a device."""
    source = describe(array)
    assert source.layout.library is not None
    with (device := devices.device(source.layout.device)):
        return download(device, source.address, source.layout, source.layout.library.stream(source))
