"""Finds the axes along which a scatter is many independent ones, which threads can share.

In `x[iota, j] = v`, updates from different rows of `v` never meet. So only the other axes of `v`
have to be visited in order.
"""

from collections.abc import Sequence

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.sources import Iota
from fusec.dialects.index import Index, Indices, variable
from fusec.dialects.ranges import is_nonnegative, simplify
from fusec.dialects.tensors import broadcast_index
from fusec.transforms.patterns import producer


def counted(positions: Tensor, index: Indices, extents: dict[str, Index]) -> Index | None:
    """Returns the position at this index as an expression, if the positions view an iota."""
    value, index = positions.value, broadcast_index(index, positions.shape)
    while (view := producer(value, View)) is not None:
        value, index = view.operands[0], view.source(index)
    iota = producer(value, Iota)
    return simplify(index[iota.axis], extents) if iota and iota.spec.dtype is I64 else None


def independent_axes(shape: Indices, outer: Indices, positions: Sequence[Tensor]) -> dict[int, int]:
    """Returns the tensor's axis for each axis of `outer` along which its positions only count.

    `outer` is the shape that the positions broadcast to. One tensor of positions is always left.
    """
    extents = {f"i.{axis}": size for axis, size in enumerate(outer)}
    index = tuple(0 if size == 1 else variable(name) for name, size in extents.items())
    found: dict[int, int] = {}
    for axis, each in enumerate(positions):
        at = counted(each, index, extents)
        if at != 0 and at in index and len(found) + 1 < len(positions):
            along = index.index(at)
            if is_nonnegative(shape[axis] - outer[along], {}):
                found.setdefault(along, axis)
    return found
