"""Finds the stretches of a sequence that repeat back to back, as a model's layers do.

a b [c d e][c d e][c d e] c f        start 2, period 3, stop 12
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from operator import eq
from typing import NamedTuple

_MOST_PERIODS = 8
"""The number of periods that are tried, which keeps the search linear."""


class Repeat(NamedTuple):
    """A stretch in which each item equals the one a period later. It has two periods or more."""

    start: int
    stop: int
    period: int

    @property
    def redundant(self) -> int:
        """The number of items after the first period."""
        return self.stop - self.start - self.period


def _likely_periods(items: Sequence[Hashable]) -> list[int]:
    """Returns the commonest distances from an item to the next equal one."""
    last: dict[Hashable, int] = {}
    distances = Counter[int]()
    for position, item in enumerate(items):
        if item in last:
            distances[position - last[item]] += 1
        last[item] = position
    return [period for period, _ in distances.most_common(_MOST_PERIODS)]


def _with_period(items: Sequence[Hashable], period: int) -> Iterator[Repeat]:
    start = 0
    for is_equal, group in groupby(map(eq, items, items[period:])):
        length = len([*group])
        if is_equal and length >= period:
            yield Repeat(start, start + length + period, period)
        start += length


def repeats_in(items: Sequence[Hashable]) -> list[Repeat]:
    """Returns stretches that do not overlap, preferring those with the most redundant items."""
    found = [x for period in _likely_periods(items) for x in _with_period(items, period)]
    chosen, taken = [], set[int]()
    for each in sorted(found, key=lambda x: -x.redundant):
        if taken.isdisjoint(span := range(each.start, each.stop)):
            chosen.append(each)
            taken.update(span)
    return chosen
