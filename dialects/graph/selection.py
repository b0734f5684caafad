"""The greatest elements of each row.

The k greatest lie in the k groups of neighbours that have the greatest maxima. So only the maxima
are ordered, and then the elements of those groups, the *candidates*. For very few of a fixed
length, all pairs are compared side by side, which fuses with other ops. Any other case is sorted.
"""

import math
from collections.abc import Callable, Sequence

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates, moved, narrowed, replaced
from fusec.dialects.graph.sorting import (
    LONGEST_ROW,
    WHOLE_VECTOR,
    along_rows,
    ordered_keys,
    sorted_positions,
)
from fusec.dialects.index import Index, floordiv
from fusec.dialects.op import FLAG, INDEX, INTEGER, param
from fusec.dialects.target import target_of
from fusec.dialects.tensors import Spec, normalize_axes

MOST_RANKED = 2
"""The greatest k for which comparing pairs beats a sort, in a row of more than a vector's words."""
MOST_RANKED_ON_A_GPU = 1024
"""The same for a GPU, whose sort takes a launch for each layer."""
LONGEST_RANKED = 32
"""The longest row in which all pairs are compared. So are rows of up to twice k elements."""
LONGEST_GROUP = 64
PAIRS_PER_ELEMENT = 2
"""The limit on comparisons among candidates, for each element of the row."""
FEWEST_GROUPED = 128
"""The elements whose sorting takes as long as the further kernels that groups need."""
GROUPS_FOR_ANY_RATIO = (8, 16)
"""The sizes of groups, and of groups of those, where the length or k is symbolic."""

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


def _best_by_pairs(keys: Tensor, length: int, k: int) -> Tensor:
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
    chosen = _best_by_pairs(groups.max([-1]), count, k).reshape((*rows, k, 1))
    positions = (chosen * size + groups.positions(-1, I32)).reshape((*rows, k * size))
    found = select(positions < length, along_rows(keys, positions), keys.dtype.limits[0])
    return _best_by_rank(found, positions, k)


def _group_sizes(length: Index, k: Index) -> Sequence[int]:
    """Returns the size of the groups, and then that of any groups of their maxima.

    The maxima and the candidates are fewest in all for the square root of `length / k`. A maximum
    costs more than a candidate, so the size is a power of two above that.
    """
    if k == length:
        return ()
    if not isinstance(ratio := floordiv(length, k), int):
        return GROUPS_FOR_ANY_RATIO
    return [1 << math.isqrt(2 * ratio).bit_length()]


def _best_of_groups(x: Tensor, keys_of: Keys, k: Index, sizes: Sequence[int]) -> Tensor:
    """Returns the positions of the k greatest keys, for any length and k.

    They lie in the k whole groups that have the greatest maxima, or after the last whole group.
    """
    (*rows, length), size = x.shape, sizes[0]
    count = floordiv(length, size)
    groups = narrowed(keys_of(x), len(rows), 0, count * size).reshape((*rows, count, size))
    chosen = _best_by_sorting(groups.max([-1]), lambda keys: keys, k, sizes[1:]).pad_last(1, count)
    # Groups are gathered whole, as runs of memory, so padding fills the last.
    padded = narrowed(x.pad_last(size, 0), len(rows), 0, (count + 1) * size)
    table = padded.reshape((*rows, count + 1, size))
    found = table.apply(Gather, *coordinates(chosen, len(rows)), clamp=True)
    positions = chosen.reshape((*rows, k + 1, 1)) * size + found.positions(-1, I32)

    def keys_at(at: Tensor, elements: Tensor | None = None) -> Tensor:
        keys = keys_of(along_rows(x, at) if elements is None else elements)
        return select(at < length, keys, keys.dtype.limits[0])

    candidates = keys_at(positions, found), positions.apply(ew.Minimum, length)
    keys, positions = (each.reshape((*rows, (k + 1) * size)) for each in candidates)
    return sorted_positions(keys, positions, k, keys_at)


def _best_by_sorting(x: Tensor, keys_of: Keys, k: Index, sizes: Sequence[int]) -> Tensor:
    """Returns the positions of the k greatest keys. Groups are used if they halve the row."""
    is_short = isinstance(length := x.shape[-1], int) and length < FEWEST_GROUPED
    margin = length - FEWEST_GROUPED - 2 * sizes[0] * k if sizes and not is_short else -1

    def grouped() -> list[Tensor]:
        return [_best_of_groups(x, keys_of, k, sizes)]

    def whole() -> list[Tensor]:
        positions = x.positions(-1, I32)
        return [sorted_positions(keys_of(x), positions, k, lambda at: keys_of(along_rows(x, at)))]

    if isinstance(margin, int):
        return (grouped() if margin >= 0 else whole())[0]
    return flow.branch(x.builder, margin, grouped, whole)[0]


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
        return self._ranked_sizes() is None  # On a GPU a sort is a loop.

    def _ranked_sizes(self) -> tuple[int, int] | None:
        """Returns the length and k, if comparing pairs is the quicker way for them."""
        length, k = self.operand_specs[0].shape[self.axis], self.k
        if not isinstance(length, int) or not isinstance(k, int):
            return None
        most = MOST_RANKED_ON_A_GPU if target_of(self).is_gpu else MOST_RANKED
        return (length, k) if k <= most or length <= WHOLE_VECTOR else None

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
        keys_of: Keys = ordered_keys if self.largest else lambda y: ~ordered_keys(y)
        if (sizes := self._ranked_sizes()) is None:
            positions = _best_by_sorting(x, keys_of, self.k, _group_sizes(x.shape[-1], self.k))
        else:
            positions = _best_by_pairs(keys_of(x), *sizes)
        return [moved(each, last, axis) for each in (along_rows(x, positions), positions.cast(I64))]


OPS = (TopK,)
