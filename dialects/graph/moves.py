"""Common movements, built from the primitives."""

from collections.abc import Sequence
from typing import TypeVar

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.elementwise import GreaterEqual, LessEqual
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Concat, Pad, UpdateSlice
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import Index, Indices, maximum, product

T = TypeVar("T")


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    axis += len(items) if axis < 0 else 0
    return (*items[:axis], *new, *items[axis + 1 :])


def narrowed(x: Tensor, axis: int, start: Index, length: Index, step: Index = 1) -> Tensor:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return x.slice(starts, replaced(x.shape, axis, length), steps)


def resized(x: Tensor, shape: Indices) -> Tensor:
    """Returns x with each axis cut to the shape's, or filled up with zeros."""
    if x.shape == shape:
        return x
    after = tuple(maximum(wanted - size, 0) for size, wanted in zip(x.shape, shape, strict=True))
    return x.apply(Pad, 0, before=(0,) * x.rank, after=after).slice([0] * x.rank, shape)


def picked(x: Tensor, axis: int, at: Index) -> Tensor:
    """Returns the slice of x at one position along the axis, without that axis."""
    return narrowed(x, axis, at, 1).reshape(replaced(x.shape, axis))


def updated(x: Tensor, axis: int, start: Index, part: Tensor, step: Index = 1) -> Tensor:
    """Returns x with `part` in place of its slice from `start` along the axis."""
    steps = None if step == 1 else replaced([1] * x.rank, axis, step)
    return x.apply(UpdateSlice, part, start=replaced([0] * x.rank, axis, start), step=steps)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = (x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return first.apply(Concat, *rest, axis=axis) if rest else first


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(replaced(range(x.rank), source))
    order.insert(destination, source)
    return x.transpose(order)


def taken(x: Tensor, axis: int, positions: Tensor, clamp: bool = False) -> Tensor:
    """Gathers along the axis, which the axes of `positions` replace, as NumPy's `take` does."""
    return Indexed(x, {axis: positions}).gather(clamp=clamp)


def swapped(x: Tensor) -> Tensor:
    """Returns x with its last two axes exchanged, if it has two."""
    return x if x.rank < 2 else moved(x, x.rank - 1, x.rank - 2)


def tiled(x: Tensor, counts: Sequence[Index]) -> Tensor:
    """Returns x repeated `counts` times along its axes, as NumPy's `tile` does."""
    sizes = (*(1,) * (len(counts) - x.rank), *x.shape)
    pairs = list(zip((*(1,) * (x.rank - len(counts)), *counts), sizes, strict=True))
    copies = x.reshape([n for size in sizes for n in (1, size)])
    return copies.broadcast_to([n for pair in pairs for n in pair]).reshape([*map(product, pairs)])


def repeated(x: Tensor, axis: int, count: Index) -> Tensor:
    """Returns x with each element `count` times in a row along the axis, as NumPy's `repeat`."""
    size = x.shape[axis]
    copies = x.reshape(replaced(x.shape, axis, size, 1))
    copies = copies.broadcast_to(replaced(x.shape, axis, size, count))
    return copies.reshape(replaced(x.shape, axis, size * count))


def sliding(x: Tensor, axes: Sequence[int], sizes: Sequence[Index]) -> Tensor:
    """Returns every sliding window of these sizes, with a window's elements as new last axes."""
    ones = (1,) * len(axes)
    return x.apply(Windows, axes=tuple(axes), size=tuple(sizes), step=ones, dilation=ones)


def above_diagonal(x: Tensor) -> Tensor:
    """Returns how far above the main diagonal each element of the last two axes is."""
    return x.positions(-1, I64) - x.positions(-2, I64)


def triangle(x: Tensor, diagonal: Operand, is_upper: bool) -> Tensor:
    """Returns x with zeros below a diagonal of its last two axes, or else with zeros above it."""
    is_kept = above_diagonal(x).apply(GreaterEqual if is_upper else LessEqual, diagonal)
    return select(is_kept, x, 0)


def coordinates(positions: Tensor, axis: int) -> list[Tensor]:
    """Returns the indices for `take_along_axis`: `positions` on the axis, and iotas elsewhere."""
    return [positions if a == axis else positions.positions(a, I64) for a in range(positions.rank)]
