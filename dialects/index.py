"""Integer polynomials over named variables: sizes, strides, indices and addresses.

An `Index` is an `int` when it is constant and an `Expr` otherwise, so static shapes need no
special code. Expressions are canonical, which makes `==` a sound test of equality. A remainder is
spelt `a - b*floordiv(a, b)`, so a delinearised index linearises to the original with no rule.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

from fusec.dialects.errors import FusecError
from fusec.dialects.lazy import cached_property
from fusec.dialects.limits import MAX_DEPTH, MAX_FACTORS, MAX_FORMULA, MAX_TERMS, require_within

Monomial: TypeAlias = tuple[str, ...]
Terms: TypeAlias = dict[Monomial, int]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_EXPRESSIONS: WeakValueDictionary[object, Expr] = WeakValueDictionary()
_EXPRESSIONS_LOCK = threading.RLock()
os.register_at_fork(
    before=_EXPRESSIONS_LOCK.acquire,
    after_in_parent=_EXPRESSIONS_LOCK.release,
    after_in_child=_EXPRESSIONS_LOCK.release,
)


def memoized(function: FunctionT) -> FunctionT:
    """Memoises a function, since the layers of a model all ask the same few questions."""
    return cast(FunctionT, lru_cache(maxsize=1 << 13, typed=True)(function))


class Call(str):
    """A factor that is not a variable. It is its own text, so that it sorts and hashes as one."""

    function: str
    left: Index
    right: Index
    names: frozenset[str]
    depth: int
    inner: tuple[Call, ...]
    """The calls in its operands, innermost first."""

    def __new__(cls, function: str, left: Index, right: Index) -> Call:
        call = super().__new__(cls, f"{function}({left}, {right})")
        require_within(len(call), MAX_FORMULA, "the length of a size's formula")
        call.function, call.left, call.right = function, left, right
        call.names = names(left) | names(right)
        call.depth = 1 + max(depth(left), depth(right))
        require_within(call.depth, MAX_DEPTH, "the nesting of a size's formula")
        call.inner = tuple(dict.fromkeys((*calls(left), *calls(right))))
        return call

    def __reduce__(self) -> tuple[type[Call], tuple[str, Index, Index]]:
        return Call, (self.function, self.left, self.right)


class Expr:
    """A sum of products of variables and calls, with at least one of either.

    Equal expressions are one object, so comparing and hashing them costs nothing.
    """

    terms: Terms

    def __new__(cls, terms: Terms) -> Expr:
        key = tuple(sorted(terms.items()))
        if (expression := _EXPRESSIONS.get(key)) is not None:
            return expression
        with _EXPRESSIONS_LOCK:
            if (expression := _EXPRESSIONS.get(key)) is None:
                expression = _EXPRESSIONS[key] = super().__new__(cls)
                expression.terms = dict(key)
        return expression

    def __reduce__(self) -> tuple[Callable[..., Expr], tuple[tuple[Call, ...], Terms]]:
        """Pickles the calls first, innermost first, so that pickle meets no deep nesting."""
        return _unpickled, (self.calls, self.terms)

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
                    found |= factor.names
                else:
                    found.add(factor)
        return frozenset(found)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        direct = (x for monomial in self.terms for x in monomial if isinstance(x, Call))
        return tuple(dict.fromkeys(each for call in direct for each in (*call.inner, call)))

    def __repr__(self) -> str:
        return self.text

    @memoized
    def __add__(self, other: Index) -> Index:
        if other == 0:
            return self
        summed = dict(self.terms)
        for monomial, scale in terms(other).items():
            summed[monomial] = summed.get(monomial, 0) + scale
        return from_terms(summed)

    @memoized
    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        count = len(self.terms) * len(terms(other))
        require_within(count, MAX_TERMS, "the number of terms in a size's formula")
        expanded: Terms = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                expanded[monomial] = scale = expanded.get(monomial, 0) + left_scale * right_scale
                if len(monomial) + scale.bit_length() > MAX_FACTORS:
                    raise FusecError(f"a size's formula is past the limit of {MAX_FACTORS} factors")
        return from_terms(expanded)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    @memoized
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


def _unpickled(_: tuple[Call, ...], summands: Terms) -> Expr:
    return Expr(summands)


@cache
def variable(name: str) -> Expr:
    return Expr({(name,): 1})


def is_variable(index: object) -> bool:
    return isinstance(index, Expr) and not index.calls and index.text in index.names


def least_value(name: str) -> int:
    """Returns a size's lower bound: 0 if its name starts with an underscore, and else 1."""
    return 0 if name[0] == "_" else 1


def terms(index: Index) -> Terms:
    if isinstance(index, Expr):
        return index.terms
    return {(): index} if index else {}


def from_terms(summands: Terms) -> Index:
    kept = {monomial: scale for monomial, scale in summands.items() if scale}
    return Expr(kept) if any(kept) else kept.get((), 0)


def names(index: Index) -> frozenset[str]:
    return index.names if isinstance(index, Expr) else frozenset()


def calls(index: Index) -> tuple[Call, ...]:
    """Returns every call in the expression, once each and innermost first."""
    return index.calls if isinstance(index, Expr) else ()


def depth(index: Index) -> int:
    """Returns how deeply the expression's calls nest."""
    return max((call.depth for call in calls(index)), default=0)


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def dot(left: Iterable[Index], right: Iterable[Index]) -> Index:
    return _dot(tuple(left), tuple(right))


@memoized
def _dot(left: Indices, right: Indices) -> Index:
    return _total([a * b for a, b in zip(left, right, strict=True)])


def _total(summands: Iterable[Index]) -> Index:
    """Returns the sum, without creating an expression for each partial sum."""
    summed: Terms = {}
    for summand in summands:
        for monomial, scale in terms(summand).items():
            summed[monomial] = summed.get(monomial, 0) + scale
    return from_terms(summed)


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
    """Returns a quotient and a rest, such that `dividend == quotient*divisor + rest`."""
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


@memoized
def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """Returns `dividend / divisor` if that is whole for all values of the variables, else None."""
    if divisor == 0:
        return None
    quotient, rest = _long_divide(dividend, divisor)
    return quotient if rest == 0 else None


@memoized
def floordiv(dividend: Index, divisor: Index) -> Index:
    """Returns the quotient, rounded down. The divisor is a size, and a divisor of 0 gives 0."""
    if divisor == 0:
        return 0
    quotient, rest = _long_divide(dividend, divisor)
    if rest == 0 or (isinstance(rest, int) and isinstance(divisor, int)):
        return quotient
    return quotient + _call("floordiv", rest, divisor)


def floordiv_once(dividend: Index, divisor: int) -> Index:
    """Divides as `floordiv` does, but merges with a division in the dividend to avoid nesting."""
    offset = terms(dividend).get((), 0)
    inner = next(reversed(calls(dividend)), None)
    if inner is None or inner.function != "floordiv" or not isinstance(inner.right, int):
        return floordiv(dividend, divisor)
    if terms(dividend - offset) != {(inner,): 1}:
        return floordiv(dividend, divisor)
    return floordiv(inner.left + offset * inner.right, inner.right * divisor)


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
    return _total([scale * product(map(replace, each)) for each, scale in terms(index).items()])


def rebuild(
    index: Index,
    changed: Callable[[Call], bool],
    apply: Callable[[str, Index, Index], Index],
    values: Mapping[str, Index],
) -> Index:
    """Replaces variables with their `values`, and applies a function anew for each changed call.

    It works from the inside out, so Python's stack does not grow with the nesting.
    """
    done = dict(values)

    def replace(factor: str) -> Index:
        return done[factor] if factor in done else Expr({(factor,): 1})

    for call in filter(changed, calls(index)):
        left, right = map_factors(call.left, replace), map_factors(call.right, replace)
        done[call] = apply(call.function, left, right)
    return map_factors(index, replace)


def call_function(function: str, left: Index, right: Index) -> Index:
    return FUNCTIONS[function](left, right)


def substitute(index: Index, values: Mapping[str, Index]) -> Index:
    """Replaces variables, all at once."""
    if isinstance(index, int) or values.keys().isdisjoint(index.names):
        return index
    return _substituted(index, *[values.get(name) for name in index.names])


@memoized
def _substituted(index: Expr, *given: Index | None) -> Index:
    pairs = zip(index.names, given, strict=True)
    values = {name: value for name, value in pairs if value is not None}
    return rebuild(index, lambda call: not call.names.isdisjoint(values), call_function, values)


ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "min": min,
    "max": max,
}


def evaluate(index: Index, values: Mapping[str, int]) -> int:
    """Returns the value, given one for each name. It builds no expression and fills no table."""
    if isinstance(index, int):
        return index
    if index.calls:
        values = {name: values[name] for name in index.names}
        for call in index.calls:
            operands = _polynomial(call.left, values), _polynomial(call.right, values)
            values[call] = ON_INTEGERS[call.function](*operands)
    return _polynomial(index, values)


def _polynomial(index: Index, values: Mapping[str, int]) -> int:
    if isinstance(index, int):
        return index
    total = 0
    for monomial, term in index.terms.items():
        for factor in monomial:
            term *= values[factor]
        total += term
    return total


@memoized
def coefficient(index: Index, name: str) -> Index | None:
    """Returns the variable's coefficient, or None unless the expression is linear in it."""
    if name not in names(index):
        return 0
    slope = from_terms(
        {
            rest: scale
            for monomial, scale in terms(index).items()
            if (rest := _divide_monomial(monomial, (name,))) is not None
        }
    )
    nested = any(name in call.names for call in calls(index))
    return None if nested or name in names(slope) else slope
