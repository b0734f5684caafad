"""Arrays and numbers on the host, as arguments and results of a program on a GPU."""

from typing import Any, NamedTuple

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, Array
from fusec.dialects.errors import FusecError
from fusec.runtime.arguments import byte_span
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.arrays import (
    ANY_LIBRARY,
    DeviceArray,
    Layout,
    Site,
    describe,
    is_known,
    is_on_device,
    layout_of,
)
from fusec.runtime.cuda.device import DEFAULT_STREAM, Device, not_capturable

HOST = -1


def _dense(array: Array) -> Array:
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    return array.astype(array.dtype.newbyteorder("="), copy=not is_dense)


class Staged(NamedTuple):
    given: Any
    dense: Any
    """The contiguous array that is copied to the device."""


def stage(value: Any) -> DeviceArray:
    """Describes a host value by the layout of its dense copy. A scalar's address is its bits."""
    array = np.asarray(value)
    dense = _dense(array)
    is_writeable = array is value and array.flags.writeable
    layout = layout_of(dense.shape, dense.dtype, dense.strides, None, HOST, is_writeable)
    bits = 0 if array.ndim else int.from_bytes(dense.tobytes()[:8], "little", signed=True)
    return DeviceArray(layout, bits, Staged(array, dense))


def described(value: Any) -> DeviceArray:
    """Describes an argument of a plan, on the device or on the host."""
    if type(value) in (np.ndarray, complex, float, int, bool) or isinstance(value, np.generic):
        return stage(value)
    if is_known(value) or is_on_device(value):
        return describe(value)
    raise FusecError(f"expected an array or a number, got {type(value).__name__}")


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
    staged, site = stage(array), Site()
    given, dtype = staged.layout, BY_NUMPY_NAME[array.dtype.name]
    site.like, site.ordinal, site.stream = None, devices.ordinal_of(), DEFAULT_STREAM
    with (device := devices.device(site.ordinal)):
        copy, address = ANY_LIBRARY.empty(site, dtype, given.shape, given.steps)
        upload(device, address, staged.owner.dense, DEFAULT_STREAM)
    return copy


def to_host(array: Any) -> Array:
    """Returns a NumPy copy of an array that is on a device, after waiting for its stream."""
    source = describe(array)
    with (device := devices.device(source.layout.device)):
        if device.is_capturing(stream := source.site.stream):
            raise not_capturable("Python needs the value of an array")
        return download(device, source.address, source.layout, stream)
