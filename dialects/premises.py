"""Proofs about sizes that are bound as the program runs, such as the counters of loops.

    for i in range(n):            premises: _i >= 0, n - 1 - _i >= 0
        for j in range(i):                  _j >= 0, _i - 1 - _j >= 0
            a[j + 1]              to show:  m - 2 - _j >= 0, which follows from m - n >= 0

Bound sizes are eliminated from the newest to the oldest, each by one of its bounds, as in
Fourier-Motzkin elimination. What is left names only the arguments' sizes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusec.dialects.index import (
    Expr,
    Index,
    calls,
    coefficient,
    exact_quotient,
    least_value,
    names,
    terms,
    variable,
)
from fusec.dialects.ranges import MOST_CALLS, is_nonnegative_around
from fusec.dialects.solver import is_certain


@dataclass(frozen=True)
class Premises:
    """What holds at one point of a program."""

    bound: tuple[str, ...] = ()
    """The sizes that have been bound on the way there, oldest first."""
    facts: tuple[Index, ...] = ()
    """Expressions that are at least 0 there."""

    def with_size(self, name: str) -> "Premises":
        return Premises((*self.bound, name), (*self.facts, variable(name) - least_value(name)))

    def with_fact(self, fact: Index) -> "Premises":
        outermost = calls(fact)[-1:]
        if outermost and outermost[0].function == "min" and terms(fact) == {outermost: 1}:
            return self.with_fact(outermost[0].left).with_fact(outermost[0].right)
        return self if is_certain(fact) else Premises(self.bound, (*self.facts, fact))

    def newest(self, index: Index) -> str | None:
        """Returns the last of the expression's sizes to be bound, if it has any."""
        return next((name for name in reversed(self.bound) if name in names(index)), None)

    def conditions(self, constraint: Index, accepts: Callable[[Index], bool]) -> list[Index] | None:
        """Returns constraints on the arguments' sizes that imply this one, or None.

        Each of them is one that `accepts` is true of.
        """
        proof = _Proof(self, accepts)
        return proof.needed if proof.shows(constraint) else None


class _Proof:
    def __init__(self, premises: Premises, accepts: Callable[[Index], bool]) -> None:
        self.premises, self.accepts = premises, accepts
        self.needed: list[Index] = []
        self._failed: set[Index] = set()

    def shows(self, constraint: Index) -> bool:
        if isinstance(constraint, int):
            return constraint >= 0
        if constraint in self._failed:
            return False
        count = len(self.needed)
        if not (is_shown := self._attempt(constraint)):
            self._failed.add(constraint)
            del self.needed[count:]
        return is_shown

    def _attempt(self, constraint: Expr) -> bool:
        premises = self.premises
        gaps = (constraint - fact for fact in premises.facts)
        if is_certain(constraint) or any(isinstance(gap, int) and gap >= 0 for gap in gaps):
            return True
        if (name := premises.newest(constraint)) is None:
            self.needed.append(constraint)
            return self.accepts(constraint)
        if nested := [call for call in calls(constraint) if name in call.names]:
            if len(calls(constraint)) > MOST_CALLS:
                return False
            return is_nonnegative_around(nested[-1], constraint, self.shows)
        return any(map(self.shows, self._without(name, constraint)))

    def _without(self, name: str, constraint: Index) -> Iterator[Index]:
        """Yields constraints that are free of the size, and each imply this one."""
        if (slope := coefficient(constraint, name)) is None:
            return
        for fact in self.premises.facts:
            if self.premises.newest(fact) != name or (rate := coefficient(fact, name)) is None:
                continue
            if (times := exact_quotient(slope, rate)) is not None:
                if self.shows(times):
                    yield constraint - times * fact
            elif isinstance(rate, int) and self.shows(signed := slope if rate > 0 else -slope):
                yield abs(rate) * (constraint + 1) - 1 - signed * fact
