"""Integer polynomials over named variables: sizes, strides, indices and addresses.

An `Index` is an `int` when it is constant and an `Expr` otherwise, so static shapes need no
special code. Expressions are canonical, which makes `==` a sound test of equality. A remainder is
spelt `a - b*floordiv(a, b)`, so the digits of a reshaped index add up to it again unaided.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Terms: TypeAlias = dict[Monomial, int]


class Call(str):
    """A factor that is not a variable. It is its own text, so that it sorts and hashes as one."""

    function: str
    left: Index
    right: Index

    def __new__(cls, function: str, left: Index, right: Index) -> Call:
        call = super().__new__(cls, f"{function}({left}, {right})")
        call.function, call.left, call.right = function, left, right
        return call


class Expr:
    """A sum of products of variables and calls, with at least one of either."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def text(self) -> str:
        text = ""
        for monomial, scale in sorted(self.terms.items(), key=lambda t: (t[1] < 0, not t[0], t[0])):
            factors = monomial if abs(scale) == 1 and monomial else (str(abs(scale)), *monomial)
            sign = (" - " if text else "-") if scale < 0 else (" + " if text else "")
            text += sign + "*".join(factors)
        return text

    @cached_property
    def names(self) -> frozenset[str]:
        found: set[str] = set()
        for monomial in self.terms:
            for factor in monomial:
                if isinstance(factor, Call):
                    found |= names(factor.left) | names(factor.right)
                else:
                    found.add(factor)
        return frozenset(found)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Index) -> Index:
        if other == 0:
            return self
        summed = dict(self.terms)
        for monomial, scale in terms(other).items():
            summed[monomial] = summed.get(monomial, 0) + scale
        return from_terms(summed)

    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        expanded: Terms = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                expanded[monomial] = expanded.get(monomial, 0) + left_scale * right_scale
        return from_terms(expanded)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Index) -> Index:
        return other - self * floordiv(other, self)


Index: TypeAlias = int | Expr
Indices: TypeAlias = tuple[Index, ...]


@cache
def variable(name: str) -> Expr:
    return Expr({(name,): 1})


def terms(index: Index) -> Terms:
    if isinstance(index, Expr):
        return index.terms
    return {(): index} if index else {}


def from_terms(summands: Terms) -> Index:
    kept = {monomial: scale for monomial, scale in summands.items() if scale}
    return Expr(kept) if any(kept) else kept.get((), 0)


def names(index: Index) -> frozenset[str]:
    return index.names if isinstance(index, Expr) else frozenset()


def calls(index: Index) -> list[Call]:
    """Every call in the expression, innermost first."""
    direct = [
        factor for monomial in terms(index) for factor in monomial if isinstance(factor, Call)
    ]
    return [found for call in direct for found in (*calls(call.left), *calls(call.right), call)]


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def dot(left: Iterable[Index], right: Iterable[Index]) -> Index:
    result: Index = 0
    for a, b in zip(left, right, strict=True):
        result = result + a * b
    return result


def _call(function: str, left: Index, right: Index) -> Expr:
    return Expr({(Call(function, left, right),): 1})


def _divide_monomial(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in divisor:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _long_divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """A quotient and a rest, such that `dividend == quotient*divisor + rest`."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    lead, lead_scale = max(terms(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    quotient: Index = 0
    while True:
        multiples = {
            rest: scale // lead_scale
            for monomial, scale in terms(dividend).items()
            if (rest := _divide_monomial(monomial, lead)) is not None
            and (scale % lead_scale == 0 or not monomial)
        }
        step = from_terms(multiples)
        if step == 0:
            return quotient, dividend
        quotient, dividend = quotient + step, dividend - step * divisor


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """`dividend / divisor` where it is a whole number for all values of the variables."""
    if divisor == 0:
        return None
    quotient, rest = _long_divide(dividend, divisor)
    return quotient if rest == 0 else None


def floordiv(dividend: Index, divisor: Index) -> Index:
    """Rounds down. The divisor is a size; an empty one gives 0."""
    if divisor == 0:
        return 0
    quotient, rest = _long_divide(dividend, divisor)
    if rest == 0 or (isinstance(rest, int) and isinstance(divisor, int)):
        return quotient
    return quotient + _call("floordiv", rest, divisor)


def ceildiv(dividend: Index, divisor: Index) -> Index:
    exact = exact_quotient(dividend, divisor)
    return floordiv(dividend + divisor - 1, divisor) if exact is None else exact


def round_up(index: Index, multiple: Index) -> Index:
    return ceildiv(index, multiple) * multiple


def minimum(left: Index, right: Index) -> Index:
    if isinstance(gap := left - right, int):
        return left if gap <= 0 else right
    return _call("min", *sorted((left, right), key=str))


def maximum(left: Index, right: Index) -> Index:
    if isinstance(gap := left - right, int):
        return left if gap >= 0 else right
    return _call("max", *sorted((left, right), key=str))


FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
}


def map_factors(index: Index, replace: Callable[[str], Index]) -> Index:
    result: Index = 0
    for monomial, scale in terms(index).items():
        result = result + scale * product(map(replace, monomial))
    return result


def substitute(index: Index, values: Mapping[str, Index]) -> Index:
    """Replaces variables, all at once."""
    if isinstance(index, int) or values.keys().isdisjoint(index.names):
        return index

    def replace(factor: str) -> Index:
        if isinstance(factor, Call):
            operands = substitute(factor.left, values), substitute(factor.right, values)
            return FUNCTIONS[factor.function](*operands)
        return values[factor] if factor in values else variable(factor)

    return map_factors(index, replace)


def evaluate(index: Index, values: Mapping[str, int]) -> int:
    result = substitute(index, values)
    assert isinstance(result, int), f"{result} has unbound variables"
    return result


def coefficient(index: Index, name: str) -> Index | None:
    """How much the expression grows when the variable grows by 1; None unless it is linear."""
    if name not in names(index):
        return 0
    slope = from_terms(
        {
            rest: scale
            for monomial, scale in terms(index).items()
            if (rest := _divide_monomial(monomial, (name,))) is not None
        }
    )
    nested = any(name in names(call.left) | names(call.right) for call in calls(index))
    return None if nested or name in names(slope) else slope
