"""Takes views of an array on a GPU.

NumPy takes each view of a placeholder with the same layout, and the array's library repeats it.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, Array
from fusec.dialects.tensors import dense_strides
from fusec.programs.cuda_dispatch import move
from fusec.runtime.arguments import byte_span
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.arrays import DeviceArray, Layout, describe, is_on_device, layout_of
from fusec.runtime.cuda.host import to_host


class _Pages(mmap.mmap):
    """Address space that is never touched, in which `start` stands for the address of `whole`."""

    whole: DeviceArray
    start: int


def placeholder(array: Any) -> Array:
    """Returns a NumPy array of zeros with the same layout, which takes no memory."""
    whole = describe(array)
    layout = whole.layout
    low, high = byte_span(layout) if layout.nbytes else (0, 1)
    pages = _Pages(-1, high - low, mmap.MAP_PRIVATE, mmap.PROT_READ)
    zeros: Array = np.ndarray(layout.shape, layout.dtype, pages, -low, layout.strides)
    pages.whole, pages.start = whole, zeros.ctypes.data
    return zeros


def _like(layout: Layout, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    """Returns a view's layout. It is read-only if an axis repeats elements, as in NumPy."""
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    is_writeable = layout.is_writeable and not repeats
    return layout_of(shape, layout.dtype, strides, layout.library, layout.device, is_writeable)


def _located(view: Array) -> tuple[DeviceArray, DeviceArray]:
    """Returns the device array behind a view of a placeholder, and the same view of that array."""
    pages: Any = view
    while not isinstance(pages, _Pages):
        pages = pages.obj if isinstance(pages, memoryview) else pages.base
    whole, offset = pages.whole, (view.ctypes.data - pages.start) * bool(view.size)
    layout = _like(whole.layout, view.shape, view.strides)
    return whole, whole._replace(layout=layout, address=whole.address + offset)


def _row_major_copy(part: DeviceArray) -> Any:
    given, library = part.layout, part.layout.library
    assert library is not None
    steps: Any = dense_strides(given.shape)
    with devices.device(given.device):
        copy, _ = library.empty(part.site, BY_NUMPY_NAME[given.dtype.name], given.shape, steps)
    move(part, describe(copy))
    return copy


class Reshaping(NamedTuple):
    """Reshapes a view of a placeholder. Where NumPy would copy the zeros, the device copies."""

    view: Array

    def reshape(self, shape: tuple[int, ...]) -> Array:
        try:
            return self.view.reshape(shape, copy=False)
        except ValueError:
            return placeholder(_row_major_copy(_located(self.view)[1])).reshape(shape)


def on_device(view: Array) -> Any:
    """Returns the same view of the device array, or a copy if its library has no such view."""
    whole, part = _located(view)
    assert whole.layout.library is not None
    taken = whole.layout.library.view(whole, part)
    return _row_major_copy(part) if taken is None else taken


def on_host(scalar: Any) -> Any:
    """Returns the value of an array of rank 0, after waiting for its stream."""
    return (to_host(scalar) if is_on_device(scalar) else scalar)[()]
