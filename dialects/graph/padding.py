"""Padding with a tensor's own elements.

edge        a a | a b c d | d d
wrap        c d | a b c d | a b
reflect     c b | a b c d | c b
symmetric   b a | a b c d | d c
"""

from collections.abc import Callable

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, replaced, taken
from fusec.dialects.index import Index

MODES = ("edge", "wrap", "reflect", "symmetric")


def _sliced_margin(x: Tensor, axis: int, width: Index, mode: str, is_after: bool) -> Tensor:
    """Returns a margin that takes no element of x twice, or that repeats an edge."""
    length = x.shape[axis]
    if mode == "edge":
        edge = narrowed(x, axis, length - 1 if is_after else 0, 1)
        return edge.broadcast_to(replaced(x.shape, axis, width))
    if mode == "wrap":
        return narrowed(x, axis, 0 if is_after else length - width, width)
    skip = int(mode == "reflect")
    start = length - width - skip if is_after else skip
    return narrowed(x, axis, start, width).apply(Flip, axes=(axis,))


def _gathered_margin(x: Tensor, axis: int, width: Index, mode: str, is_after: bool) -> Tensor:
    """Returns a margin of any width."""
    return continued(x, axis, x.shape[axis] if is_after else -width, width, mode)


def continued(x: Tensor, axis: int, start: Index, count: Index, mode: str) -> Tensor:
    """Returns `count` elements from `start` along the axis, continued without end both ways."""
    length = x.shape[axis]
    at = x.builder.iota(count) + start
    if mode == "wrap":
        at = at.apply(ew.Remainder, length)
    elif mode == "reflect":
        period = at.like(2 * length - 2).apply(ew.Maximum, 1)
        at = at.like(length - 1) - abs(at.apply(ew.Remainder, period) - (length - 1))
    elif mode == "symmetric":
        at = at.apply(ew.Remainder, 2 * length)
        at = at.apply(ew.Minimum, at.like(2 * length - 1) - at)
    return taken(x, axis, at, clamp=True)


def extended(
    x: Tensor,
    axis: int,
    before: Index,
    after: Index,
    mode: str,
    holds: Callable[[Index], bool] | None = None,
) -> Tensor:
    """Returns x with a margin at each end of the axis, in one of the `MODES`.

    `holds` says whether an expression may be taken to be at least 0. A margin that is thus known to
    fit in x is a slice of it, and any other is a gather.
    """

    def margin(width: Index, is_after: bool) -> list[Tensor]:
        if width == 0:
            return []
        needed = 1 if mode == "edge" else width + int(mode == "reflect")
        fits = holds and holds(width - 1) and holds(x.shape[axis] - needed)
        return [(_sliced_margin if fits else _gathered_margin)(x, axis, width, mode, is_after)]

    parts = [*margin(before, is_after=False), x, *margin(after, is_after=True)]
    return x.builder.op(Concat, *parts, axis=axis) if len(parts) > 1 else x


def folded(dy: Tensor, axis: int, before: Index, after: Index, mode: str) -> Tensor:
    """Returns the gradient of `extended`, in the mode "edge" or "reflect", for margins that fit."""
    length = dy.shape[axis] - before - after
    dx, none = narrowed(dy, axis, before, length), (0,) * dy.rank
    for width, is_after in (before, False), (after, True):
        if width == 0:
            continue
        margin = narrowed(dy, axis, before + length if is_after else 0, width)
        if mode == "edge":
            margin, near = margin.sum([axis]).reshape(replaced(dy.shape, axis, 1)), 0
        else:
            margin, near = margin.apply(Flip, axes=(axis,)), 1
        far = length - near - margin.shape[axis]
        low, high = (replaced(none, axis, n) for n in ((far, near) if is_after else (near, far)))
        dx = dx + margin.apply(Pad, 0, before=low, after=high)
    return dx
