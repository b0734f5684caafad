"""Lays buffers out in one arena, with offsets that are right at any size.

Buffers are packed at example sizes, but only the order that this finds is kept: which buffers lie
directly beneath which. Each buffer then starts where the highest of those beneath it ends.

    ^ offset   +-------c-------+        c starts at max(a, b), whichever is larger in a call,
               +--a--+ +---b---+        and b reuses the space of a
               ---------------------> time
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from fusec.dialects.index import Index, evaluate, maximum, names, terms

SizeT = TypeVar("SizeT", int, Index)
EXAMPLE_SIZES = (256, 4096, 16)
MOST_EXAMPLES = 8
MOST_PAIRS = 50_000
"""Packing looks at each pair of buffers that live together, so many pairs get few examples."""
LONGEST_SUM = 4
"""An offset with more terms gets a name, so that no formula grows with the number of buffers."""


class Lifetime(NamedTuple):
    """The positions of a buffer's first and last ops, and its positive size in bytes."""

    first: int
    last: int
    size: Index


Stacking = dict[int, list[int]]
"""For each buffer, from the bottom up, the buffers that lie directly beneath it at some time."""


def _sweep(lifetimes: Sequence[Lifetime]) -> Iterator[tuple[int, list[int]]]:
    """Yields each buffer as it is allocated, with a list of the live ones, to add it to."""
    live: list[int] = []
    now = -1
    for new in sorted(range(len(lifetimes)), key=lambda n: lifetimes[n].first):
        if now < (now := lifetimes[new].first):
            live = [n for n in live if lifetimes[n].last >= now]
        yield new, live


def conflicts_of(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    """Returns, for each buffer, those that are live at some time when it is."""
    conflicts: list[list[int]] = [[] for _ in lifetimes]
    for new, live in _sweep(lifetimes):
        conflicts[new] += live
        for other in live:
            conflicts[other].append(new)
        live.append(new)
    return conflicts


def first_fit(
    conflicts: Sequence[list[int]], sizes: Sequence[int], order: Iterable[int]
) -> list[int]:
    """Returns the offsets when each buffer in turn takes the lowest gap that holds it."""
    offsets = [-1] * len(sizes)
    for new in order:
        offset, size = 0, sizes[new]
        for other in sorted(conflicts[new], key=offsets.__getitem__):
            if (start := offsets[other]) >= offset + size:
                break
            if start >= 0 and start + sizes[other] > offset:
                offset = start + sizes[other]
        offsets[new] = offset
    return offsets


def stacking_of(lifetimes: Sequence[Lifetime], offsets: Sequence[int]) -> Stacking:
    """Returns the stacking of these offsets. It notes each new buffer's two live neighbours."""
    beneath: Stacking = {n: [] for n in sorted(range(len(offsets)), key=offsets.__getitem__)}
    for new, live in _sweep(lifetimes):
        position = bisect(live, offsets[new], key=offsets.__getitem__)
        if position:
            beneath[new].append(live[position - 1])
        if position < len(live):
            beneath[live[position]].append(new)
        live.insert(position, new)
    return beneath


def offsets_in(
    stacking: Stacking, sizes: Sequence[SizeT], highest: Callable[[list[SizeT]], SizeT]
) -> tuple[dict[int, SizeT], SizeT]:
    """Returns each buffer's offset, and the arena's size. `highest` is a maximum."""
    offsets: dict[int, SizeT] = {}
    for buffer, lower in stacking.items():
        offsets[buffer] = highest([offsets[n] + sizes[n] for n in lower] or [0])
    covered = {n for lower in stacking.values() for n in lower}
    return offsets, highest([offsets[n] + sizes[n] for n in stacking if n not in covered])


def _examples(symbols: list[str], hints: dict[str, int]) -> list[dict[str, int]]:
    """Returns values for the symbols, the likeliest first. Any one, such as a batch, may be 1."""
    usual, *others = (dict.fromkeys(symbols, n) for n in EXAMPLE_SIZES)
    singles = [usual | {name: 1} for name in symbols if len(symbols) > 1]
    return [*[usual | hints] * bool(hints), usual, *others, *singles] if symbols else [usual]


def choose_stacking(lifetimes: Sequence[Lifetime], hints: dict[str, int]) -> Stacking:
    """Returns the stacking that wastes least at the example that suits it worst.

    Each example is packed in the order of allocation, and largest first.
    """
    conflicts, distinct = conflicts_of(lifetimes), {each.size for each in lifetimes}
    symbols = sorted({name for size in distinct for name in names(size)})
    count = min(MOST_PAIRS // (1 + sum(map(len, conflicts))), MOST_EXAMPLES)
    samples, candidates = [], []
    for example in _examples(symbols, hints)[: max(count, 1)]:
        values = {size: evaluate(size, example) for size in distinct}
        samples.append(sizes := [values[each.size] for each in lifetimes])
        largest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        for order in [range(len(sizes)), *[largest_first] * bool(count)]:
            stacking = stacking_of(lifetimes, first_fit(conflicts, sizes, order))
            if stacking not in candidates:
                candidates.append(stacking)
    if len(candidates) == 1:
        return candidates[0]
    peaks = [[offsets_in(each, sizes, max)[1] for sizes in samples] for each in candidates]
    least = [*map(min, *peaks)]
    waste = [[peak / best for peak, best in zip(row, least, strict=True)] for row in peaks]
    return candidates[min(range(len(waste)), key=lambda n: (max(waste[n]), sum(waste[n])))]


def _covers(high: Index, low: Index) -> bool:
    """Returns whether `high` is never the smaller, given that no factor of either is negative."""
    scales = terms(high)
    return all(scales.get(monomial, 0) >= scale for monomial, scale in terms(low).items())


def symbolic_maximum(values: list[Index], define: Callable[[Index], Index]) -> Index:
    """Returns the largest as a short formula. `define` gives a formula a name."""
    kept: list[Index] = []
    for value in dict.fromkeys(values):
        if not any(_covers(other, value) for other in kept):
            kept = [*(other for other in kept if not _covers(value, other)), value]
    result, *others = sorted(kept, key=str)
    for other in others:
        result = define(maximum(result, other))
    return define(result) if len(terms(result)) > LONGEST_SUM else result
