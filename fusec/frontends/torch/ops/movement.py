"""Views, and ops that only rearrange elements. Result shapes are taken from torch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, picked, replaced, swapped, tiled, triangle, updated
from fusec.dialects.graph.padding import continued, folded
from fusec.dialects.index import Index, Indices, maximum, minimum
from fusec.dialects.ranges import is_nonnegative
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.values import value_of


def _position(at: Index, length: Index) -> Index:
    """Returns a position from the front, given one that may count from the end."""
    if isinstance(at, int):
        return at + length if at < 0 else at
    signs = {True} if is_nonnegative(at, {}) else {scale > 0 for scale in at.terms.values()}
    require(len(signs) == 1, f"the sign of {at} is not known")
    return at if True in signs else at + length


def _start(start: Index | None, length: Index) -> Index:
    """Returns the start of a slice, at least 0.

    One past the end makes an empty slice, which stays in torch.
    """
    at = _position(start or 0, length)
    return at if at is start else maximum(at, 0)


@converts("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze.|dim|dims", "alias", "detach")
@converts("view_copy", "unsqueeze_copy", "squeeze_copy.|dim|dims", "alias_copy", "detach_copy")
def reshape(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(site.spec.shape)


@converts("expand", "expand_copy")
def expand(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x.broadcast_to(site.spec.shape)


@converts("permute", "permute_copy")
def permute(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose([axis % x.rank for axis in axes])


@converts("transpose.int", "transpose_copy.int")
def transpose(site: Site, x: Tensor, a: int, b: int) -> Tensor:
    if x.rank < 2:
        return x
    return permute(site, x, replaced(replaced(range(x.rank), a, b), b, a))


@converts("t", "t_copy")
def t(site: Site, x: Tensor) -> Tensor:
    return swapped(x)


@converts("slice.Tensor", "slice_copy.Tensor")
def slice_(site: Site, x: Tensor, axis: int, start: Index | None, end: Any, step: int) -> Tensor:
    return narrowed(x, axis, _start(start, x.shape[axis]), site.spec.shape[axis], step)


@converts("select.int", "select_copy.int")
def select_(site: Site, x: Tensor, axis: int, at: Index) -> Tensor:
    return picked(x, axis, _position(at, x.shape[axis]))


@converts("split.Tensor", "split_with_sizes", "unsafe_split.Tensor")
def split(site: Site, x: Tensor, sizes: Any, axis: int) -> list[Tensor]:
    pieces: list[Tensor] = []
    start: Index = 0
    for spec in filter(None, site.specs):
        pieces.append(narrowed(x, axis, start, spec.shape[axis]))
        start += spec.shape[axis]
    return pieces


@converts("unbind.int")
def unbind(site: Site, x: Tensor, axis: int) -> list[Tensor]:
    return [picked(x, axis, at) for at in range(len(site.specs))]


def _updated(x: Tensor, part: Tensor, axis: int, start: Index, step: Index = 1) -> Tensor:
    part = part.cast(x.dtype)
    return part if part.shape == x.shape else updated(x, axis, start, part, step)


@converts("slice_scatter")
def slice_scatter(
    site: Site, x: Tensor, part: Tensor, axis: int, start: Index | None, end: Any, step: Index
) -> Tensor:
    return _updated(x, part, axis, _start(start, x.shape[axis]), step)


@converts("select_scatter")
def select_scatter(site: Site, x: Tensor, part: Tensor, axis: int, at: Index) -> Tensor:
    row = part.reshape(replaced(x.shape, axis, 1))
    return _updated(x, row, axis, _position(at, x.shape[axis]))


@converts("cat")
def cat(site: Site, parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = (x.cast(site.spec.dtype) for x in parts)
    return first.apply(Concat, *rest, axis=axis % first.rank) if rest else first


@converts("flip")
def flip(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.apply(Flip, axes=tuple(axes)) if x.rank and axes else x


@converts("repeat")
def repeat(site: Site, x: Tensor, counts: Indices) -> Tensor:
    return tiled(x, counts)


@converts("constant_pad_nd")
def pad(site: Site, x: Tensor, widths: Indices, value: Operand) -> Tensor:
    """Converts constant padding. The widths start at the last axis, and negative ones cut."""
    widths = (*widths, *(0,) * (2 * x.rank - len(widths)))
    before, after = widths[-2::-2], widths[::-2]
    low, high = (tuple(maximum(width, 0) for width in side) for side in (before, after))
    padded = x.apply(Pad, site.operand(value, x.dtype), before=low, after=high)
    if (low, high) == (before, after):
        return padded
    return padded.slice([-minimum(width, 0) for width in before], site.spec.shape)


def _margins(x: Tensor, widths: Indices) -> list[tuple[int, Index, Index]]:
    """Returns each padded axis, with its widths. torch has checked that they fit."""
    require(all(isinstance(n, int) and n >= 0 for n in widths), "a width may be negative")
    return [*zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False)]


def _extended(mode: str, site: Site, x: Tensor, widths: Indices) -> Tensor:
    is_returned = any(user.op == "output" for user in site.node.users)
    if is_returned and x.rank == 5:  # torch traces a row-major result, where eager keeps the order.
        require(value_of(site.node.all_input_nodes[0]).is_contiguous(), "it is channels-last")
    for axis, before, after in _margins(x, widths):
        x = continued(x, axis, -before, before + x.shape[axis] + after, mode)
    return x


def _folded(mode: str, site: Site, dy: Tensor, x: Tensor, widths: Indices) -> Tensor:
    dy = dy.widen()
    for margins in _margins(x, widths):
        dy = folded(dy, *margins, mode)
    return dy


for _name, _mode in ("reflection", "reflect"), ("replication", "edge"):
    for _rank in (1, 2, 3):
        converts(f"{_name}_pad{_rank}d")(partial(_extended, _mode))
        converts(f"{_name}_pad{_rank}d_backward")(partial(_folded, _mode))


@converts("tril")
def tril(site: Site, x: Tensor, diagonal: Index) -> Tensor:
    return triangle(x, diagonal, is_upper=False)


@converts("triu")
def triu(site: Site, x: Tensor, diagonal: Index) -> Tensor:
    return triangle(x, diagonal, is_upper=True)
