"""The greatest elements of each row, found by comparisons that all run side by side."""

from collections.abc import Sequence

from fusec.dialects import dtypes
from fusec.dialects.dtypes import I32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.index import Index
from fusec.dialects.op import FLAG, INTEGER, param
from fusec.dialects.tensors import Spec, normalize_axes

LONGEST_RANKED = 32
"""The longest row in which all pairs are compared. So are rows of up to twice k elements."""
LONGEST_GROUP = 64
PAIRS_PER_ELEMENT = 2
"""The limit on comparisons among candidates, for each element of the row."""


def ordered_keys(x: Tensor) -> Tensor:
    """Returns integers that compare as the elements do.

    Zeros are equal, and NaN is the greatest.
    """
    if not x.dtype.is_float:
        return x
    signed = dtypes.BY_NAME[f"i{x.dtype.working.bits}"]
    bits, greatest = (x.widen() + 0.0).bitcast(signed), signed.limits[1]
    return select(x.apply(ew.IsNan), greatest, select(bits < 0, bits ^ greatest, bits))


def _along_rows(table: Tensor, positions: Tensor) -> Tensor:
    rows = [positions.positions(axis, I64) for axis in range(table.rank - 1)]
    return table.apply(Gather, *rows, positions, clamp=True)


def _best_by_rank(keys: Tensor, positions: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, ranking each by the keys that precede it."""
    *rows, count = keys.shape
    rival, rival_at = (x.reshape((*x.shape[:-1], count, 1)) for x in (keys, positions))
    own, own_at = (x.reshape((*x.shape[:-1], 1, count)) for x in (keys, positions))
    comes_first = (rival > own) | (rival.equals(own) & (rival_at < own_at))
    ranks = comes_first.cast(I32).sum([-2]).reshape((*rows, 1, count))
    wanted = keys.builder.fill(0, I32, (k, 1)).positions(0, I32)
    return select(ranks.equals(wanted), own_at, 0).sum([-1])


def _best(keys: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys.

    They lie in the k groups of neighbours that have the greatest maxima.
    """
    *rows, length = keys.shape
    if (
        not isinstance(length, int)
        or not isinstance(k, int)
        or length <= max(LONGEST_RANKED, 2 * k)
    ):
        return _best_by_rank(keys, keys.positions(-1, I32), k)
    # A larger group leaves fewer maxima, but more candidates, whose pairs are all compared.
    size = 2
    while (
        size < LONGEST_GROUP
        and 4 * size * k <= length
        and (2 * size * k) ** 2 <= PAIRS_PER_ELEMENT * length
    ):
        size *= 2
    padded = keys.pad_last(-length % size, keys.dtype.limits[0])
    groups = padded.reshape((*rows, padded.shape[-1] // size, size))
    chosen = _best(groups.max([-1]), k).reshape((*rows, k, 1))
    positions = (chosen * size + groups.positions(-1, I32)).reshape((*rows, k * size))
    found = select(positions < length, _along_rows(keys, positions), keys.dtype.limits[0])
    return _best_by_rank(found, positions, k)


def top_k(x: Tensor, k: Index, axis: int, largest: bool) -> list[Tensor]:
    """Returns what `TopK` does. If k or the axis is symbolic, it compares every pair in a row."""
    order = [each for each in range(x.rank) if each != axis % x.rank]
    order.append(axis % x.rank)
    x = x.transpose(order)
    keys = ordered_keys(x)
    positions = _best(keys if largest else ~keys, k)
    back = [order.index(each) for each in range(x.rank)]
    values = _along_rows(x if isinstance(x.shape[-1], int) else x.pad_last(1, 0), positions)
    return [each.transpose(back) for each in (values, positions.cast(I64))]


class TopK(Composite):
    """The `k` greatest elements along `axis`, greatest first, and their `i64` positions.

    Equal elements come in the order of their positions, and NaN is the greatest. With `largest`
    false it is the least ones, least first. The axis has a fixed length, below 2^30. The work
    grows with the square of `k`.
    """

    name = "graph.top_k"
    k = param(INTEGER)
    axis = param(INTEGER, -1)
    largest = param(FLAG, True)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,) = operands
        require_kind(ew.NUMBERS, x)
        (axis,) = normalize_axes([self.axis], x.rank)
        if not isinstance(length := x.shape[axis], int) or length >= 1 << 30:
            raise FusecError(f"the length of axis {axis} of {x} must be a number below 2^30")
        if not 1 <= self.k <= length:
            raise FusecError(f"k must be from 1 to {length}, not {self.k}")
        shape = (*x.shape[:axis], self.k, *x.shape[axis + 1 :])
        return [Spec(shape, x.dtype), Spec(shape, I64)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        if x.spec.size == 0:
            return [x.builder.fill(0, each.dtype, each.shape) for each in self.infer(x.spec)]
        return top_k(x, self.k, self.axis, self.largest)


OPS = (TopK,)
