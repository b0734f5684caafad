"""Lays buffers out in one arena, with offsets that are right at any size.

First fit is run at example sizes, but only the order that it finds is kept: which buffers lie
directly beneath which. Each buffer then starts where the highest of those beneath it ends.

    ^ offset   +-------c-------+        c starts at max(a, b), whichever is larger in a call,
               +--a--+ +---b---+        and b reuses the space of a
               ---------------------> time
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from fusec.dialects.index import Index, evaluate, maximum, names, terms

SizeT = TypeVar("SizeT", int, Index)
EXAMPLE_SIZES = (8, 64, 512, 4096)
LONGEST_SUM = 4
"""An offset with more terms gets a name, so that no formula grows with the number of buffers."""


class Lifetime(NamedTuple):
    """The positions of a buffer's first and last ops, and its positive size in bytes."""

    first: int
    last: int
    size: Index


Stacking = dict[int, list[int]]
"""For each buffer, from the bottom up, the buffers that lie directly beneath it at some time."""


def first_fit(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> Stacking:
    """Puts each buffer, as it is allocated, in the lowest gap that holds it at these sizes."""
    beneath: Stacking = {}
    offsets = [0] * len(sizes)
    live: list[int] = []
    now = -1
    for new in sorted(range(len(sizes)), key=lambda n: (lifetimes[n].first, -sizes[n])):
        if now < (now := lifetimes[new].first):
            live = [n for n in live if lifetimes[n].last >= now]
        position = 0
        for above in live:
            if offsets[new] + sizes[new] <= offsets[above]:
                beneath[above].append(new)
                break
            position, offsets[new] = position + 1, offsets[above] + sizes[above]
        beneath[new] = live[position - 1 : position] if position else []
        live.insert(position, new)
    return {n: beneath[n] for n in sorted(beneath, key=offsets.__getitem__)}


def offsets_in(
    stacking: Stacking, sizes: Sequence[SizeT], highest: Callable[[list[SizeT]], SizeT]
) -> tuple[dict[int, SizeT], SizeT]:
    """Returns each buffer's offset, and the arena's size. `highest` is a maximum."""
    offsets: dict[int, SizeT] = {}
    for buffer, lower in stacking.items():
        offsets[buffer] = highest([offsets[n] + sizes[n] for n in lower] or [0])
    covered = {n for lower in stacking.values() for n in lower}
    return offsets, highest([offsets[n] + sizes[n] for n in stacking if n not in covered])


def choose_stacking(lifetimes: Sequence[Lifetime], hints: dict[str, int]) -> Stacking:
    """Returns the order, of those that suit some example, that wastes least at its worst one."""
    distinct = {each.size for each in lifetimes}
    symbols = {name for size in distinct for name in names(size)}
    examples = [dict.fromkeys(symbols, n) for n in EXAMPLE_SIZES[: None if symbols else 1]]
    if symbols and hints:
        examples.insert(0, examples[1] | hints)
    samples = []
    for example in examples:
        values = {size: evaluate(size, example) for size in distinct}
        samples.append([values[each.size] for each in lifetimes])
    candidates: list[Stacking] = []
    for sizes in samples:
        if (stacking := first_fit(lifetimes, sizes)) not in candidates:
            candidates.append(stacking)
    if len(candidates) == 1:
        return candidates[0]
    peaks = [[offsets_in(each, sizes, max)[1] for sizes in samples] for each in candidates]
    least = [*map(min, *peaks)]
    waste = [max(peak / best for peak, best in zip(row, least, strict=True)) for row in peaks]
    return candidates[waste.index(min(waste))]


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
