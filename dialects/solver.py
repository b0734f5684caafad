"""The solver for symbolic sizes, which the front ends and the passes share.

It answers a question in one of three ways. It proves the answer from the ranges of the sizes. It
reads the answer from example sizes, and records an assumption that later calls must satisfy. Or,
where two sizes must be the same expression, it solves for one symbol and raises `Solved`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from typing import ClassVar

from fusec.dialects import index
from fusec.dialects.errors import FusecError
from fusec.dialects.index import (
    Expr,
    Index,
    Indices,
    calls,
    evaluate,
    least_value,
    memoized,
    names,
    substitute,
    terms,
    variable,
)
from fusec.dialects.ranges import is_nonnegative


class Solved(BaseException):
    """Some symbols are now defined by others, so what was built with them is out of date.

    It is not an Exception, so that the handlers in a traced function let it through.
    """

    def __init__(self, definitions: Mapping[str, Index] = {}) -> None:
        self.definitions = definitions


@memoized
def is_certain(constraint: Index) -> bool:
    """Returns whether the expression is at least 0 for all sizes, even those that are 0."""
    lowered = {name: variable(name) - least_value(name) for name in names(constraint)}
    return is_nonnegative(substitute(constraint, lowered), {})


def _without_common_factor(gap: Expr) -> Index:
    """Divides out what all terms share, except the sizes that may be 0."""
    shared = reduce(Counter[str].__and__, map(Counter, gap.terms))
    monomial = tuple(sorted(filter(least_value, shared.elements())))
    factor = index.from_terms({monomial: math.gcd(*gap.terms.values())})
    return index.exact_quotient(gap, factor) or gap


def _cancelled(total: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns both without the divisor's symbols, such as the batch, if the total has them too."""
    if isinstance(divisor, Expr):
        number = math.gcd(*divisor.terms.values())
        if isinstance(rest := index.exact_quotient(total, divisor // number), Expr):
            return rest, number
    return total, divisor


def solutions(gap: Expr, order: list[str]) -> list[tuple[str, Index]]:
    """Returns the definitions of one symbol that make `gap` 0, trying the symbols in order."""
    reduced = _without_common_factor(gap)
    return [
        (name, value)
        for name in order
        for value in (variable(name) - reduced, variable(name) + reduced)
        if name not in names(value)
    ]


class Solver:
    allows_empty: ClassVar[bool] = False
    """If true, proofs also hold where a size is 0."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        """The example value of each symbol, oldest symbol first."""
        self.assumptions: set[Index] = set()
        """Expressions that must be at least 0 for the answers to stay right."""
        self.inequalities: set[Index] = set()
        """Expressions that must not be 0 for the answers to stay right."""

    def new_symbol(self, example: int, stem: str = "") -> Expr:
        self.examples[name := f"N{len(self.examples)}"] = example
        return variable(name)

    def proves(self, constraint: Index) -> bool:
        """Returns true only if the expression is at least 0 without any assumption."""
        if isinstance(constraint, int):
            return constraint >= 0
        return is_certain(constraint) if self.allows_empty else is_nonnegative(constraint, {})

    def example(self, size: Index) -> int:
        """Returns the size's value in the example. Nothing is assumed of it."""
        return evaluate(size, self.examples)

    def assume(self, constraint: Index) -> None:
        if constraint not in self.assumptions and not self.proves(constraint):
            self.assumptions.add(constraint)

    def holds(self, constraint: Index) -> bool:
        """Returns whether the expression is at least 0, and assumes that the answer stays."""
        holds = self.example(constraint) >= 0
        self.assume(constraint if holds else -1 - constraint)
        return holds

    def bit_length(self, size: Index) -> int:
        """Returns a number of bits that holds the size, and assumes that it stays enough."""
        bits = self.example(size).bit_length()
        self.holds((1 << bits) - 1 - size)
        return bits

    def equal(self, left: Index, right: Index) -> bool:
        if self.example(left) != self.example(right):
            self.inequalities.add(left - right)
            return False
        return self.holds(left - right) and self.holds(right - left)

    def suits(self, sizes: Mapping[str, int]) -> bool:
        """Returns whether all the answers so far are right for these values of the symbols."""
        return all(evaluate(each, sizes) >= 0 for each in self.assumptions) and all(
            evaluate(gap, sizes) != 0 for gap in self.inequalities
        )

    def define(self, definitions: Mapping[str, Index]) -> Solved:
        """Replaces symbols in all that the solver holds, and returns the exception to raise."""
        replaced = (substitute(each, definitions) for each in self.assumptions)
        self.assumptions = {each for each in replaced if not self.proves(each)}
        self.inequalities = {substitute(gap, definitions) for gap in self.inequalities}
        return Solved(definitions)

    def fix(self, size: Index) -> int:
        """Returns the size as a number, which defines each of its symbols as its example."""
        if isinstance(size, Expr):
            raise self.define({name: self.example(variable(name)) for name in sorted(size.names)})
        return size

    def _newest_first(self, size: Index) -> list[str]:
        return sorted(names(size), key=list(self.examples).index, reverse=True)

    def _may_be_zero(self, size: Index) -> bool:
        """Returns false if the example shows that the size is not 0."""
        return self.example(size) == 0

    def _make_multiple(self, size: Index, factor: Index) -> None:
        if not isinstance(factor, int) or factor < 2:
            return
        for name in self._newest_first(size):
            if self._may_be_zero(variable(name) % factor):
                part = self.new_symbol(self.examples[name] // factor, f"{name}_by_{factor}")
                raise self.define({name: factor * part})

    def unify(self, left: Index, right: Index) -> None:
        """Makes two sizes the same expression. If they differ, the op that needs them says so."""
        gap = left - right
        if isinstance(gap, int) or not self._may_be_zero(gap):
            return
        order = self._newest_first(gap)
        # `total = past + new` keeps every size provably positive, unlike `new = total - past`.
        for name, value in sorted(
            solutions(gap, order), key=lambda found: not is_nonnegative(found[1] - 1, {})
        ):
            if max(terms(value).values(), default=0) > 0:
                raise self.define({name: value})
        for call in calls(gap):
            if call.function == "floordiv":
                self._make_multiple(call.left, call.right)
        order = self._newest_first(_without_common_factor(gap)) or order
        for newer, older in itertools.combinations(order, 2):
            if self.example(variable(newer) - variable(older)) == 0:
                raise self.define({newer: variable(older)})
        self.fix(variable(order[0]))

    def divide(self, total: Index, divisor: Index) -> Index:
        """Returns the exact quotient, as for the -1 of a reshape."""
        if (quotient := index.exact_quotient(total, divisor)) is not None:
            return quotient
        rest, by = _cancelled(total, divisor)
        if isinstance(by, int) and isinstance(rest, Expr) and by:
            self._make_multiple(rest, by // math.gcd(by, *rest.terms.values()))
        elements, parts = self.example(total), self.example(divisor)
        if parts == 0 or elements % parts:
            raise FusecError(f"{elements} elements do not divide by {parts}")
        return self.fix(variable(self._newest_first(by if names(by) else rest)[0]))

    def match(self, left: Indices, right: Indices) -> None:
        for pair in zip(left, right, strict=False):
            self.unify(*pair)

    def _is_stretched(self, size: Index) -> bool:
        return self.example(size) == 1

    def align(self, *shapes: Indices) -> None:
        """Unifies the sizes that broadcast together. One that the example stretches becomes 1."""
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            if len(distinct := list(dict.fromkeys(size for size in sizes if size != 1))) > 1:
                ones = [*filter(self._is_stretched, distinct)]
                if 0 < len(ones) < len(distinct):
                    self.unify(ones[0], 1)
                for size in distinct[1:]:
                    self.unify(distinct[0], size)
