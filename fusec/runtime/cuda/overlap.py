"""Whether an argument that is written to shares memory with another."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.runtime.arguments import byte_span, overlaps_itself
from fusec.runtime.cuda.arrays import DeviceArray

_MOST_WORK = 100_000


def _geometry(argument: DeviceArray) -> Array:
    """An array at the same addresses, for NumPy to compare. One on a device must never be read."""
    layout = argument.layout
    if layout.library is None:
        return np.asarray(argument.owner.given)
    interface = {"version": 3, "shape": layout.shape, "strides": layout.strides}
    interface |= {"typestr": f"|V{layout.dtype.itemsize}", "data": (argument.address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_memory(first: DeviceArray, second: DeviceArray) -> bool:
    try:
        return np.shares_memory(_geometry(first), _geometry(second), _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def has_overlap(arguments: Sequence[DeviceArray], written: Collection[int]) -> bool:
    spans = []
    for position, (layout, address, owner, _) in enumerate(arguments):
        if layout.nbytes and owner is not None:
            if not layout.library and position in written and overlaps_itself(owner.given):
                return True
            low, high = byte_span(layout if layout.library else owner.given)
            first = address if layout.library else owner.given.ctypes.data
            spans.append((first + low, first + high, position))
    reaching: list[tuple[int, int]] = []
    for low, high, position in sorted(spans):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            is_written = position in written or other in written
            if is_written and _share_memory(arguments[position], arguments[other]):
                return True
        reaching.append((high, position))
    return False
