"""The correlation of a signal with a vector of taps, whose length may be symbolic."""

from fusec.dialects.dtypes import BOOL
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, picked, sliding
from fusec.dialects.index import Index
from fusec.dialects.nn.windowed import MOST_UNROLLED_TAPS
from fusec.dialects.solver import Solver


def _inside(x: Tensor, taps: Tensor, sizes: Solver) -> Tensor:
    """Returns the correlation where all taps lie inside x. A few taps are unrolled as a stencil."""
    (length,), (count,) = x.shape, taps.shape
    if not sizes.holds(MOST_UNROLLED_TAPS - count):
        return (sliding(x, [0], [count]) * taps).sum([1])
    positions = range(sizes.fix(count))
    terms = (narrowed(x, 0, at, length - count + 1) * picked(taps, 0, at) for at in positions)
    return sum(terms, x.like(0))


def _overhanging(x: Tensor, taps: Tensor, before: Index, after: Index) -> Tensor:
    """Returns the correlation where taps hang over an end of x.

    Such a tap is left out, and not multiplied by 0, as it may be infinite.
    """
    values, is_inside = (
        sliding(each.apply(Pad, 0, before=(before,), after=(after,)), [0], taps.shape)
        for each in (x, x.builder.fill(True, BOOL, x.shape))
    )
    return select(is_inside, values * taps, 0).sum([1])


def correlated(x: Tensor, taps: Tensor, before: Index, after: Index, sizes: Solver) -> Tensor:
    """Returns the correlation of x with taps that are no longer than it.

    Up to `before` taps hang over the start of x, and up to `after` over its end.
    """
    (length,), (count,) = x.shape, taps.shape
    parts = [_inside(x, taps, sizes)]
    if before != 0:
        parts.insert(0, _overhanging(narrowed(x, 0, 0, count - 1), taps, before, 0))
    if after != 0:
        parts.append(_overhanging(narrowed(x, 0, length - count + 1, count - 1), taps, 0, after))
    return x.builder.op(Concat, *parts)
