"""A normal form for formulas: polynomials over atoms, such as x or the `erf` of a polynomial.

Spellings that differ only in the order and grouping of sums, products, quotients and constants
have one form. Nothing is ever cancelled, since `x - x` and `x / x` hide infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

MOST_TERMS = 16
_FOLDING_ERROR = 2.0**-50
"""The relative error of multiplying a few coefficients together in float64."""

Monomial = frozenset[tuple[int, int]]
"""The number of each atom in a product, with its exponent."""
_ONE: Monomial = frozenset()


class NoNormalForm(Exception):
    """The formula cancels a term or a factor, or grows too long."""


class Coefficient(NamedTuple):
    value: float
    error: float = 0
    """A bound on the relative error that comes from rounding the model's constants."""

    def is_close(self, other: Coefficient) -> bool:
        tolerance = self.error + other.error + _FOLDING_ERROR
        return math.isclose(self.value, other.value, rel_tol=tolerance)


def _product(left: Monomial, right: Monomial) -> Monomial:
    exponents = dict(left)
    for atom, exponent in right:
        if exponents.get(atom, 0) * exponent < 0:
            raise NoNormalForm
        exponents[atom] = exponents.get(atom, 0) + exponent
    return frozenset(exponents.items())


@dataclass(frozen=True, eq=False)
class Polynomial:
    atoms: Atoms
    terms: Mapping[Monomial, Coefficient]

    @property
    def constant_term(self) -> float | None:
        return self.terms[_ONE].value if _ONE in self.terms else None

    def is_close(self, other: Polynomial) -> bool:
        """Returns whether the two are equal but for the rounding of their constants."""
        return self.terms.keys() == other.terms.keys() and all(
            each.is_close(other.terms[monomial]) for monomial, each in self.terms.items()
        )

    def _like(self, other: Polynomial | float) -> Polynomial:
        return other if isinstance(other, Polynomial) else self.atoms.constant(other)

    def _collected(self, terms: Iterable[tuple[Monomial, Coefficient]]) -> Polynomial:
        total: dict[Monomial, Coefficient] = {}
        for monomial, new in terms:
            old = total.get(monomial)
            if old is not None and old.value * new.value < 0:
                raise NoNormalForm
            total[monomial] = (
                Coefficient(old.value + new.value, max(old.error, new.error)) if old else new
            )
        if len(total) > MOST_TERMS:
            raise NoNormalForm
        return Polynomial(self.atoms, total)

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return self._collected([*self.terms.items(), *self._like(other).terms.items()])

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        return self._collected(
            (_product(left, right), Coefficient(a.value * b.value, a.error + b.error))
            for right, b in self._like(other).terms.items()
            for left, a in self.terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * -1

    def __truediv__(self, other: Polynomial) -> Polynomial:
        return self * other.inverse()

    def inverse(self) -> Polynomial:
        (monomial, coefficient), *others = self.terms.items()
        if others or coefficient.value == 0:
            return self.apply("inverse")
        inverted = frozenset((atom, -exponent) for atom, exponent in monomial)
        return Polynomial(self.atoms, {inverted: coefficient._replace(value=1 / coefficient.value)})

    def apply(self, function: object) -> Polynomial:
        """Returns the atom for a function, which is known only by its name, of this polynomial."""
        return self.atoms.atom(function, self)


class Atoms:
    """Numbers the atoms of polynomials that are to be compared. Close arguments give one atom."""

    def __init__(self) -> None:
        self._known: list[tuple[object, Polynomial]] = []

    def constant(self, value: float, error: float = 0) -> Polynomial:
        return Polynomial(self, {_ONE: Coefficient(value, error)})

    def atom(self, name: object, argument: Polynomial | None = None) -> Polynomial:
        argument = argument or self.constant(0)
        known = enumerate(self._known)
        number = next((n for n, (f, x) in known if f == name and x.is_close(argument)), None)
        if number is None:
            number = len(self._known)
            self._known.append((name, argument))
        return Polynomial(self, {frozenset([(number, 1)]): Coefficient(1)})
