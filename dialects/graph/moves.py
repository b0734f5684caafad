"""Movements along one axis, built from the primitives."""

from collections.abc import Sequence
from typing import TypeVar

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import Concat, Gather
from fusec.dialects.index import Index

T = TypeVar("T")


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    axis += len(items) if axis < 0 else 0
    return (*items[:axis], *new, *items[axis + 1 :])


def narrowed(x: Tensor, axis: int, start: Index, length: Index, step: int = 1) -> Tensor:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return x.slice(starts, replaced(x.shape, axis, length), steps)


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
