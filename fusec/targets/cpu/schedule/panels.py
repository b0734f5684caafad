"""The panels of a contraction's second operand: how wide they are, and how they lie in memory."""

import math
from collections.abc import Sequence

from fusec.costs import costs_of
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.moves import replaced
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import ceildiv
from fusec.dialects.target import VECTOR_BITS
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height, widest_tile
from fusec.transforms.constants import folded, is_constant


def panel_width(op: Contract) -> int:
    """Returns the widest panel that the registers hold and the columns fill."""
    costs = costs_of(op)
    each = costs.target.lanes(max(op.spec.dtype.bits, 32))
    most, columns = widest_tile(costs, each), op.size_along(op.long_axes[-1:])
    if isinstance(columns, int):
        if 2 * columns <= each and costs.target.vector_bits > min(VECTOR_BITS):
            return each // 2  # Half a register does the same work, with half the padding.

        vectors = math.ceil(columns / each)
        is_busy = vectors * tile_height(costs, max(vectors, 1)) >= costs.chains
        if vectors == most + 1 and is_busy and each * vectors <= WIDEST_VECTOR:
            return each * vectors  # A last panel of one vector would leave units idle.
        # A last panel that is narrower doubles the code, so one a vector short may be better.
        widths = [n for n in range(most, most // 2, -1) if vectors % n == 0]
        return each * min(next(iter(widths), most), vectors)
    sizes = Sizes(function_around(op))
    return each * next((n for n in range(1, most) if sizes.at_most(columns, n * each)), most)


def in_panels(b: Tensor, axis: int, terms: Sequence[int], lanes: int, group: int = 1) -> Tensor:
    """Returns a view of a packed copy, with the operand's shape and values.

    The columns are along `axis`. A `group` of terms along the last of `terms` stays together.
    """
    if group > 1:
        last, shape = terms[-1], b.shape
        b = b.reshape(replaced(shape, last, shape[last] // group, group))
        return _in_panels(b, axis + (axis > last), terms, lanes, [last + 1]).reshape(shape)
    return _in_panels(b, axis, terms, lanes, [])


def _in_panels(b: Tensor, axis: int, terms: Sequence[int], lanes: int, inner: list[int]) -> Tensor:
    """Packs in the order: other axes, panels, terms, a panel's columns, `inner` axes."""
    columns, panels = b.shape[axis], ceildiv(b.shape[axis], lanes)
    outer = [each for each in range(b.rank) if each not in (axis, *terms, *inner)]
    order = [*outer, *terms, *inner, axis]
    rows = b.transpose(order).pad_last(panels * lanes - columns, 0)
    start, stop = len(outer), len(outer) + len(terms)
    permutation = [*range(start), b.rank - 1, *range(start, stop), b.rank, *range(stop, b.rank - 1)]
    packed = rows.reshape((*rows.shape[:-1], panels, lanes)).transpose(permutation)
    if is_constant(packed.value):
        packed = folded(packed)
    else:
        packed = packed.apply(Copy, order=tuple(range(packed.rank)))
    rows = packed.transpose(_inverse(permutation)).reshape(rows.shape)
    return rows.slice([0] * b.rank, (*rows.shape[:-1], columns)).transpose(_inverse(order))


def _inverse(permutation: list[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]
