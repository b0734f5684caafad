"""The order in which to contract several tensors, a pair at a time.

A few operands get the cheapest order, by dynamic programming over their subsets. More are
contracted greedily. The order changes only rounding and speed.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations

from fusec.dialects.function import estimate
from fusec.dialects.index import Index, names, product, substitute
from fusec.dialects.solver import Solver

MOST_SEARCHED = 7
"""The most operands whose every order is tried. The search takes 3^n steps."""
STORED = 16
"""The multiply-adds that take as long as storing an element and reading it back."""
REGRET = 2
"""How many times dearer than another an order may become, at other sizes, and still be kept."""
NEGLIGIBLE_COST = 1 << 18
ABSURD_COST = 1 << 44
"""An order this dear is not guarded against, since its cost could overflow at other sizes."""

Group = frozenset[int]
"""The numbers of the operands that have been contracted into one tensor."""
Step = tuple[Group, Group]


class _Costs:
    def __init__(
        self, terms: Sequence[Mapping[str, Index]], kept: Collection[str], sizes: Solver
    ) -> None:
        self.terms = [{a for a, size in term.items() if size != 1} for term in terms]
        self.lengths = {a: size for term in terms for a, size in term.items() if size != 1}
        self.kept = kept
        # A front end that has seen no sizes yet has examples of 1.
        self.examples = {name: size for name, size in sizes.examples.items() if size > 1}
        self.labels = cache(self._labels)

    def _labels(self, group: Group) -> set[str]:
        """Returns the labels that the group's tensor still has."""
        others = (term for n, term in enumerate(self.terms) if n not in group)
        return {a for n in group for a in self.terms[n]} & {*self.kept}.union(*others)

    def _size(self, labels: Collection[str]) -> Index:
        return product(self.lengths[a] for a in labels)

    def of(self, step: Step) -> Index:
        left, right = step
        terms = self._size(self.labels(left) | self.labels(right))
        return terms + STORED * self._size(self.labels(left | right))

    def likely(self, cost: Index) -> int:
        return estimate(substitute(cost, self.examples))


def _splits(group: Group) -> Iterator[Step]:
    """Yields each way to cut the group in two, starting with the one from left to right."""
    first, *rest = sorted(group)
    for count in reversed(range(len(rest))):
        for others in combinations(rest, count):
            yield (left := frozenset((first, *others))), group - left


def _greedy(costs: _Costs, count: int) -> list[Step]:
    """Takes the cheapest pair each time, and an outer product only if no pair shares a label."""
    groups, steps = [frozenset([n]) for n in range(count)], []

    @cache
    def rank(step: Step) -> tuple[bool, int]:
        return costs.labels(step[0]).isdisjoint(costs.labels(step[1])), costs.likely(costs.of(step))

    while len(groups) > 1:
        steps.append(step := min(combinations(groups, 2), key=rank))
        groups = [step[0] | step[1], *(each for each in groups if each not in step)]
    return steps


def contraction_order(
    terms: Sequence[Mapping[str, Index]], kept: Collection[str], sizes: Solver, is_guarded: bool
) -> list[Step]:
    """Returns the pairs to contract, given the length of each label of each operand.

    The order suits the example sizes. If it `is_guarded`, the solver assumes that it stays good.
    """
    costs = _Costs(terms, kept, sizes)
    if len(terms) > MOST_SEARCHED:
        return _greedy(costs, len(terms))

    def total(step: Step) -> Index:
        return costs.of(step) + sum(total_of(group) for group in step if len(group) > 1)

    @cache
    def best(group: Group) -> Step:
        return min(_splits(group), key=lambda step: costs.likely(total(step)))

    @cache
    def total_of(group: Group) -> Index:
        return total(best(group))

    def steps(group: Group) -> list[Step]:
        if len(group) == 1:
            return []
        for rival in map(total, _splits(group)) if is_guarded and len(group) > 2 else ():
            margin = REGRET * rival + NEGLIGIBLE_COST - total_of(group)
            if costs.likely(rival) < ABSURD_COST and names(margin) <= costs.examples.keys():
                sizes.assume(margin)
        return [*steps(best(group)[0]), *steps(best(group)[1]), best(group)]

    return steps(frozenset(range(len(terms))))
