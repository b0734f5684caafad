"""Sorting along a last axis of any length, by loops whose bodies are compiled once.

The loops bind no size, so a composite's decomposition may use them.
"""

from collections.abc import Sequence

from fusec.dialects import dtypes
from fusec.dialects.dtypes import I32, I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Concat, Gather
from fusec.dialects.graph.moves import narrowed, replaced
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import Index

_POSITION_BITS = 31
_POSITION_MASK = (1 << _POSITION_BITS) - 1


def ordered_keys(x: Tensor) -> Tensor:
    """Returns integers that compare as the elements do.

    Zeros are equal, and NaN is the greatest.
    """
    if not x.dtype.is_float:
        return x
    signed = dtypes.BY_NAME[f"i{x.dtype.working.bits}"]
    bits, greatest = (x.widen() + 0.0).bitcast(signed), signed.limits[1]
    return select(x.apply(ew.IsNan), greatest, select(bits < 0, bits ^ greatest, bits))


def along_rows(table: Tensor, positions: Tensor) -> Tensor:
    """Returns the elements at these positions of the last axis, which must be in range."""
    rows = [table.positions(axis, I64) for axis in range(table.rank - 1)]
    return table.apply(Gather, *rows, positions, clamp=True)


def _words(keys: Tensor, positions: Tensor) -> list[Tensor]:
    """Returns one or two words for each element, whose lexicographic order has no ties.

    Of equal keys, the earlier is the greater. The last word is never the greatest `i64`.
    """
    earliness = (_POSITION_MASK - 1 - positions).cast(I64)
    if keys.dtype.bits > 32:
        return [keys, earliness.broadcast_to(keys.shape)]
    return [(keys.cast(I64) << _POSITION_BITS) | earliness]


def _position(words: Sequence[Tensor]) -> Tensor:
    return _POSITION_MASK - 1 - (words[-1] & _POSITION_MASK).cast(I32)


def _is_less(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    is_less = left[0] < right[0]
    if len(left) == 1:
        return is_less
    return is_less | (left[0].equals(right[0]) & _is_less(left[1:], right[1:]))


def best_by_sorting(keys: Tensor, positions: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, by a bitonic sort in O(n log^2 n).

    Each step is one layer of the network. Every comparator moves the greater element forwards, so
    those that reach past the end are left out, and the length need not be a power of two.
    """
    length, one = keys.shape[-1], keys.builder.fill(1, I32)

    def layer(run: Tensor, distance: Tensor, *words: Tensor) -> list[Tensor]:
        # A merge of two sorted runs first compares mirror images, and then ever closer pairs.
        own = keys.positions(-1, I32)
        partner = own ^ select(distance.equals(run), 2 * run - 1, distance)
        partner = select(partner < length, partner, own)
        rivals = [along_rows(word, partner) for word in words]
        swaps = _is_less(words, rivals).equals(own < partner)
        merged = [select(swaps, *pair) for pair in zip(rivals, words, strict=True)]
        run = select(is_last := distance.equals(1), 2 * run, run)
        return [run, select(is_last, run, distance >> 1), *merged]

    states = [one, one, *_words(keys, positions)]
    last = flow.while_loop(keys.builder, states, lambda run, *_: run < length, layer)
    return narrowed(_position(last), keys.rank - 1, 0, k)


def best_by_selection(keys: Tensor, positions: Tensor, k: Index, axis: int = -1) -> Tensor:
    """Returns the positions of the k greatest keys, by a selection sort that stops after k steps.

    Each step finds the greatest element that is less than the one before, so the work is O(k n).
    """
    builder, words, axis = keys.builder, _words(keys, positions), axis % keys.rank

    def step(found: Tensor, *previous: Tensor) -> list[Tensor]:
        is_eligible, best = _is_less(words, previous), []
        for word in words:
            best.append(select(is_eligible, word, word.dtype.limits[0]).max([axis], keepdims=True))
            is_eligible &= word.equals(best[-1])
        # The new position enters at the end, so the loop needs no counter.
        longer = found.apply(Concat, _position(best), axis=axis)
        return [narrowed(longer, axis, 1, k), *best]

    one_each, k_each = (replaced(keys.shape, axis, count) for count in (1, k))
    above_all = [builder.fill(word.dtype.limits[1], word.dtype, one_each) for word in words]
    return flow.repeat(builder, k, [builder.fill(0, I32, k_each), *above_all], step)[0]


def _kth_greatest(keys: Tensor, k: Index) -> Tensor:
    """Returns the k-th greatest key of each row, which it finds a bit at a time, from the top."""
    builder, dtype = keys.builder, keys.dtype

    def step(bound: Tensor, bit: Tensor) -> list[Tensor]:
        higher = bound + (bit.like(1) << bit)  # A signed type's top bit wraps its least value to 0.
        count = (~(keys < higher)).cast(I32).sum([-1], keepdims=True)
        return [select(count < k, bound, higher), bit - 1]

    least = builder.fill(dtype.limits[0], dtype, (*keys.shape[:-1], 1))
    return flow.repeat(builder, dtype.bits, [least, builder.fill(dtype.bits - 1, dtype)], step)[0]


def best_by_threshold(keys: Tensor, k: Index) -> Tensor:
    """Returns the places of the k greatest keys in increasing order, by a radix selection in O(n).

    Of keys that equal the k-th, the earliest are taken.
    """
    builder, (*rows, length) = keys.builder, keys.shape
    threshold = _kth_greatest(keys, k)
    is_above, is_tied = (keys > threshold).cast(I32), keys.equals(threshold).cast(I32)
    above, tied = (each.apply(CumSum, axis=len(rows)) for each in (is_above, is_tied))
    taken = above + tied.apply(ew.Minimum, above.like(k) - is_above.sum([-1], keepdims=True))

    def halve(place: Tensor, span: Tensor) -> list[Tensor]:
        # This is a binary search for the place at which each count is first exceeded.
        further = place + (half := span >> 1)
        is_exceeded = along_rows(taken, further - 1) > place.positions(-1, I32)
        return [select(is_exceeded, place, further), span - half]

    states = [builder.fill(0, I32, (*rows, k)), builder.fill(length, I32)]
    return flow.while_loop(builder, states, lambda _, span: span > 1, halve)[0]
