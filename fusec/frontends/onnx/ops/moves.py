"""Movements along one axis, for converters to share."""

from collections.abc import Sequence

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import Concat, Gather
from fusec.dialects.index import Index
from fusec.frontends.onnx.ops.registry import replaced


def narrowed(x: Tensor, axis: int, start: Index, length: Index) -> Tensor:
    if start == 0 and length == x.shape[axis]:
        return x
    return x.slice(replaced([0] * x.rank, axis, start), replaced(x.shape, axis, length))


def picked(x: Tensor, axis: int, at: Index) -> Tensor:
    """Without the axis."""
    return narrowed(x, axis, at, 1).reshape(replaced(x.shape, axis))


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = (x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return first.apply(Concat, *rest, axis=axis) if rest else first


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(replaced(range(x.rank), source))
    order.insert(destination, source)
    return x.transpose(order)


def taken(x: Tensor, axis: int, positions: Tensor, clamp: bool = False) -> Tensor:
    """With the axes of `positions` in place of `axis`."""
    rows, count = moved(x, axis, 0).apply(Gather, positions, clamp=clamp), positions.rank
    before = range(count, count + axis)
    return rows.transpose([*before, *range(count), *range(count + axis, rows.rank)])
