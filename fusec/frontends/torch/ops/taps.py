"""Small sliding windows, one tap at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fusec.dialects.dtypes import I32
from fusec.dialects.function import estimate
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.movement import UpdateSlice
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index
from fusec.dialects.nn.windowed import Axis, padded
from fusec.frontends.torch.ops.registry import require

Tap = Sequence[int]


def each_axis(values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """torch lets one value stand for all."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def geometry(axes: Sequence[Axis]) -> dict[str, Any]:
    fields = "stride", "dilation", "before", "after"
    return {field: tuple(getattr(axis, field) for axis in axes) for field in fields}


def all_taps(axes: Sequence[Axis]) -> list[Tap]:
    require(all(isinstance(axis.size, int) for axis in axes), "its window is symbolic")
    return list(itertools.product(*(range(estimate(axis.size)) for axis in axes)))


def _start(axes: Sequence[Axis], tap: Tap) -> tuple[int, ...]:
    return (0, 0, *(at * axis.dilation for at, axis in zip(tap, axes, strict=True)))


def _steps(axes: Sequence[Axis]) -> tuple[int, ...]:
    return (1, 1, *(axis.stride for axis in axes))


def taps_of(x: Tensor, axes: list[Axis], filler: Operand, space: Sequence[Index]) -> list[Tensor]:
    """For each tap, what it reads in every window."""
    whole, shape = padded(x, axes, filler), (*x.shape[:2], *space)
    return [whole.slice(_start(axes, tap), shape, _steps(axes)) for tap in all_taps(axes)]


def spread(axes: list[Axis], share: Callable[[Tap], Tensor]) -> Tensor:
    """The transpose of `taps_of`: each tap's share is added where that tap reads."""
    terms = []
    for tap in all_taps(axes):
        part = share(tap)
        zeros = part.builder.fill(0, part.dtype, (*part.shape[:2], *(a.padded for a in axes)))
        terms.append(zeros.apply(UpdateSlice, part, start=_start(axes, tap), step=_steps(axes)))
    total = sum(terms[1:], terms[0])
    start = (0, 0, *(axis.before for axis in axes))
    total = total.slice(start, (*total.shape[:2], *(axis.length for axis in axes)))
    # It is stored, since each of its readers would otherwise test every tap again.
    return total.apply(Copy)


def positions_in_image(y: Tensor, axes: list[Axis], tap: Tap) -> tuple[Tensor, Tensor]:
    """Where a tap reads for each element of y, row-major, and whether that is inside the image."""
    flat = y.builder.fill(0, I32)
    is_inside = flat.equals(0)
    for number, (axis, at) in enumerate(zip(axes, tap, strict=True)):
        along = y.positions(2 + number, I32) * axis.stride + (at * axis.dilation - axis.before)
        flat = flat * axis.length + along
        is_inside = is_inside & (along > -1) & (along < axis.length)
    return flat, is_inside
