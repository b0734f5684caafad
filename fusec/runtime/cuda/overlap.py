"""Detects an argument that is written to and shares memory with another."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.runtime.arguments import byte_span, overlaps_itself
from fusec.runtime.cuda.arrays import DeviceArray
from fusec.runtime.overlap import any_overlap


def _geometry(argument: DeviceArray) -> Array:
    """Returns an array at the same addresses, for NumPy to compare. It must never be read."""
    layout = argument.layout
    if layout.library is None:
        return np.asarray(argument.owner.given)
    interface = {"version": 3, "shape": layout.shape, "strides": layout.strides}
    interface |= {"typestr": f"|V{layout.dtype.itemsize}", "data": (argument.address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def has_overlap(arguments: Sequence[DeviceArray], written: Collection[int]) -> bool:
    spans = []
    for position, (layout, address, owner, _) in enumerate(arguments):
        if layout.nbytes:
            if not layout.library and position in written and overlaps_itself(owner.given):
                return True
            low, high = byte_span(layout if layout.library else owner.given)
            first = address if layout.library else owner.given.ctypes.data
            spans.append((first + low, first + high, position))
    return any_overlap(spans, written, lambda position: _geometry(arguments[position]))
