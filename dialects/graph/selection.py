"""The greatest elements of each row.

For a few of a fixed length, comparisons all run side by side. Other cases take loops.
"""

from collections.abc import Callable, Sequence
from functools import partial

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates, moved, narrowed, replaced, swapped
from fusec.dialects.graph.sorting import (
    along_rows,
    best_by_selection,
    best_by_sorting,
    best_by_threshold,
    ordered_keys,
)
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, floordiv, minimum, product
from fusec.dialects.op import FLAG, INDEX, INTEGER, param
from fusec.dialects.tensors import Spec, normalize_axes

LONGEST_ROW = (1 << 30) - 1
FEW = 16
"""The greatest k that a loop finds one by one in a long row. For more it finds a threshold."""
LONGEST_WITHOUT_LOOPS = 128
"""The longest row of a fixed length in which all pairs are compared, for a symbolic k."""
SHORT = 256
"""The longest row of a symbolic length that is not cut into groups."""
MOST_RANKED = 1024
"""The greatest k for which comparing pairs of candidates beats a sort, if the length is fixed."""
LONGEST_RANKED_RESULT = 512
"""The greatest k for which comparing pairs beats a sort, once a threshold has found the best."""
LONGEST_RANKED = 32
"""The longest row in which all pairs are compared. So are rows of up to twice k elements."""
FEWEST_SHORT_ROWS = 8
"""The fewest rows, of up to `SHORT` elements, that are worth transposing to fill a vector."""
LONGEST_GROUP = 64
PAIRS_PER_ELEMENT = 2
"""The limit on comparisons among candidates, for each element of the row."""

Keys = Callable[[Tensor], Tensor]
"""A function from elements to keys. Computing a key again costs less than storing it."""


def _best_by_rank(keys: Tensor, positions: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, ranking each by the keys that precede it."""
    *rows, count = keys.shape
    rival, rival_at = (x.reshape((*x.shape[:-1], count, 1)) for x in (keys, positions))
    own, own_at = (x.reshape((*x.shape[:-1], 1, count)) for x in (keys, positions))
    comes_first = (rival > own) | (rival.equals(own) & (rival_at < own_at))
    ranks = comes_first.cast(I32).sum([-2]).reshape((*rows, 1, count))
    wanted = keys.builder.fill(0, I32, (k, 1)).positions(0, I32)
    return select(ranks.equals(wanted), own_at, 0).sum([-1])


def _best_without_loops(keys: Tensor, length: int, k: int) -> Tensor:
    """Returns the positions of the k greatest keys.

    They lie in the k groups of neighbours that have the greatest maxima.
    """
    rows = keys.shape[:-1]
    if length <= max(LONGEST_RANKED, 2 * k):
        return _best_by_rank(keys, keys.positions(-1, I32), k)
    # A larger group leaves fewer maxima, but more candidates, whose pairs are all compared.
    size = 2
    while (
        size < LONGEST_GROUP
        and 4 * size * k <= length
        and (2 * size * k) ** 2 <= PAIRS_PER_ELEMENT * length
    ):
        size *= 2
    count = -(-length // size)
    groups = keys.pad_last(-length % size, keys.dtype.limits[0]).reshape((*rows, count, size))
    chosen = _best_without_loops(groups.max([-1]), count, k).reshape((*rows, k, 1))
    positions = (chosen * size + groups.positions(-1, I32)).reshape((*rows, k * size))
    found = select(positions < length, along_rows(keys, positions), keys.dtype.limits[0])
    return _best_by_rank(found, positions, k)


def _either(
    x: Tensor, margin: Index, then: Callable[[], Tensor], other: Callable[[], Tensor]
) -> Tensor:
    """Returns `then()` where the margin is at least 0, and else `other()`."""
    if isinstance(margin, int):
        return then() if margin >= 0 else other()
    return flow.branch(x.builder, margin, lambda: [then()], lambda: [other()])[0]


def _places_of_best(keys: Tensor, k: Index) -> Tensor:
    """Returns the places of the k greatest keys, in some order."""
    return _either(
        keys,
        FEW - k,
        lambda: best_by_selection(keys, keys.positions(-1, I32), k),
        lambda: best_by_threshold(keys, k),
    )


def _best_in_order(keys: Tensor, positions: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys. Those must increase, if k is more than few."""

    def of_many() -> Tensor:
        places = best_by_threshold(keys, k)
        best = along_rows(keys, places), along_rows(positions, places)
        ways = (partial(order, *best, k) for order in (_best_by_rank, best_by_sorting))
        return _either(keys, LONGEST_RANKED_RESULT - k, *ways)

    return _either(keys, FEW - k, lambda: best_by_selection(keys, positions, k), of_many)


def _best_of_groups(x: Tensor, keys_of: Keys, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, for any length and k.

    They lie in the k whole groups that have the greatest maxima, or after the last whole group.
    """
    *rows, length = x.shape
    # The maxima and the candidates are fewest in all for the square root of the ratio. Two lines
    # run somewhat above that, since a maximum costs more than a candidate. The size is at most the
    # ratio, so there are at least k groups.
    ratio = floordiv(length, k)
    size = minimum(minimum(ratio // 4 + 1, ratio // 22 + 12), LONGEST_GROUP)
    count = floordiv(length, size)
    groups = narrowed(keys_of(x), len(rows), 0, count * size).reshape((*rows, count, size))
    maxima = groups.max([-1])
    chosen = _places_of_best(maxima, k).pad_last(1, count)
    # Groups are gathered whole, as runs of memory, so padding fills the last.
    padded = narrowed(x.pad_last(size, 0), len(rows), 0, (count + 1) * size)
    table = padded.reshape((*rows, count + 1, size))
    found = keys_of(table.apply(Gather, *coordinates(chosen, len(rows)), clamp=True))
    positions = chosen.reshape((*rows, k + 1, 1)) * size + found.positions(-1, I32)
    found = select(positions < length, found, found.dtype.limits[0])
    flat = (*rows, (k + 1) * size)
    return _best_in_order(found.reshape(flat), positions.reshape(flat), k)


def _best_of_short_rows(keys: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, with a row in each lane of a vector."""
    *rows, length = keys.shape
    columns = swapped(keys.reshape((product(rows), length))).apply(Copy, order=(0, 1))
    return swapped(best_by_selection(columns, columns.positions(0, I32), k, 0)).reshape((*rows, k))


def _needs_loops(length: Index, k: Index) -> bool:
    if not isinstance(length, int):
        return True
    return k > MOST_RANKED if isinstance(k, int) else length > LONGEST_WITHOUT_LOOPS


def _best(x: Tensor, keys_of: Keys, k: Index) -> Tensor:
    length, rows, positions = x.shape[-1], product(x.shape[:-1]), x.positions(-1, I32)
    if not _needs_loops(length, k):
        if isinstance(length, int) and isinstance(k, int):
            return _best_without_loops(keys_of(x), length, k)
        return _best_by_rank(keys_of(x), positions, k)
    if k == length or (isinstance(ratio := floordiv(length, k), int) and ratio < 4):
        return best_by_sorting(keys_of(x), positions, k)

    def ranked() -> Tensor:
        return _best_by_rank(keys_of(x), positions, k)

    def of_short_rows() -> Tensor:
        many = rows - FEWEST_SHORT_ROWS
        return _either(x, many, lambda: _best_of_short_rows(keys_of(x), k), ranked)

    if isinstance(k, int) and k > SHORT // 2:
        return _best_of_groups(x, keys_of, k)
    return _either(x, SHORT - length, of_short_rows, lambda: _best_of_groups(x, keys_of, k))


class TopK(Composite):
    """The `k` greatest elements along `axis`, greatest first, and their `i64` positions.

    Equal elements come in the order of their positions, and NaN is the greatest. With `largest`
    false it is the least ones, least first. The axis is shorter than 2^30. The work is linear in
    its length, apart from sorting the results.
    """

    name = "graph.top_k"
    k = param(INDEX)
    axis = param(INTEGER, -1)
    largest = param(FLAG, True)

    @property
    def holds_control_flow(self) -> bool:
        return _needs_loops(self.operand_specs[0].shape[self.axis], self.k)

    def requirements(self) -> list[tuple[Index, str]]:
        length = self.operand_specs[0].shape[self.axis]
        return [
            (self.k, "k cannot be negative"),
            (length - self.k, "k is more than the length of the axis"),
            (LONGEST_ROW - length, "the axis must be shorter than 2^30"),
        ]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,) = operands
        require_kind(ew.NUMBERS, x)
        (axis,) = normalize_axes([self.axis], x.rank)
        if isinstance(self.k, int) and self.k < 0:
            raise FusecError(f"k must be from 0 to {x.shape[axis]}, not {self.k}")
        shape = replaced(x.shape, axis, self.k)
        return [Spec(shape, x.dtype), Spec(shape, I64)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        if x.spec.size == 0 or self.k == 0:
            return [x.builder.fill(0, each.dtype, each.shape) for each in self.infer(x.spec)]
        axis, last = self.axis % x.rank, x.rank - 1
        x = moved(x, axis, last)
        positions = _best(x, ordered_keys if self.largest else lambda y: ~ordered_keys(y), self.k)
        return [moved(each, last, axis) for each in (along_rows(x, positions), positions.cast(I64))]


OPS = (TopK,)
