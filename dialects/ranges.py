"""Range analysis: what follows about an index from the bounds of its variables.

A loop variable lies in `[0, extent)`. Every other variable is a size, and is at least its
`least_value`: programs are specialised before they run on empty arguments.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from fusec.dialects.index import (
    Call,
    Expr,
    Index,
    call_function,
    calls,
    coefficient,
    exact_quotient,
    floordiv,
    from_terms,
    least_value,
    memoized,
    names,
    rebuild,
    substitute,
    terms,
    variable,
)

Extents: TypeAlias = Mapping[str, Index]
Conditions: TypeAlias = tuple[Index, ...]
"""A conjunction of constraints, which holds where every expression is at least 0."""

MOST_CALLS = 8
"""The most divisions, minima and maxima in a proof, whose time is exponential in their number."""


def is_nonnegative(index: Index, extents: Extents) -> bool:
    """Returns true only if the expression is provably at least 0."""
    if isinstance(index, int):
        return index >= 0
    if nested := calls(index):
        shows = partial(is_nonnegative, extents=extents)
        return len(nested) <= MOST_CALLS and is_nonnegative_around(nested[-1], index, shows)
    for name in sorted(index.names & extents.keys()):
        slope = coefficient(index, name)
        if slope is not None and is_nonnegative(slope, extents):
            return is_nonnegative(substitute(index, {name: 0}), extents)
        if slope is not None and is_nonnegative(-slope, extents):
            return is_nonnegative(substitute(index, {name: extents[name] - 1}), extents)
        return False
    shifted = substitute(index, {name: variable(name) + least_value(name) for name in index.names})
    return all(scale >= 0 for scale in terms(shifted).values())


def is_nonnegative_around(call: Call, index: Expr, shows: Callable[[Index], bool]) -> bool:
    """Reasons about `slope*call + rest` through bounds on the call. `shows` proves the cases."""
    if any(monomial.count(call) > 1 for monomial in index.terms):
        return False
    rest = from_terms({m: scale for m, scale in index.terms.items() if call not in m})
    slope = exact_quotient(index - rest, Expr({(call,): 1}))
    assert slope is not None
    rising = shows(slope)
    if not rising and not shows(-slope):
        return False
    if call.function != "floordiv":
        cases = (shows(slope * side + rest) for side in (call.left, call.right))
        return any(cases) if rising == (call.function == "max") else all(cases)
    if rising and shows(call.left) and shows(rest):
        return True
    # divisor*call lies in [dividend - divisor + 1, dividend], and the expression is whole.
    scaled = call.left - call.right + 1 if rising else call.left
    return shows(slope * scaled + (rest + 1) * call.right - 1)


def simplify(index: Index, extents: Extents) -> Index:
    """Removes the divisions, minima and maxima that the ranges decide."""
    if isinstance(index, int) or not calls(index):
        return index
    return _simplified(index, *extents.items())


@memoized
def _simplified(index: Index, *loops: tuple[str, Index]) -> Index:
    extents = dict(loops)

    def apply(function: str, left: Index, right: Index) -> Index:
        if function == "floordiv":
            return _divide(left, right, extents)
        for low, high in ((left, right), (right, left)):
            if is_nonnegative(high - low, extents):
                return low if function == "min" else high
        return call_function(function, left, right)

    return rebuild(index, lambda _: True, apply, {})


def _is_below(index: Index, limit: Index, extents: Extents) -> bool:
    return is_nonnegative(index, extents) and is_nonnegative(limit - 1 - index, extents)


def _divide(dividend: Index, divisor: Index, extents: Extents) -> Index:
    whole, rest = _split_multiples(dividend, divisor)
    if _is_below(rest, divisor, extents):
        return whole
    # (unit*high + low) // (unit*count) is high // count where low < unit.
    for name in sorted(names(rest) & extents.keys()):
        unit = coefficient(rest, name)
        if unit is None or unit == 1 or not is_nonnegative(unit - 1, extents):
            continue
        count = exact_quotient(divisor, unit)
        high, low = _split_multiples(rest, unit)
        if count is not None and _is_below(low, unit, extents):
            return whole + _divide(high, count, extents)
    return floordiv(dividend, divisor)


def _split_multiples(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns the part of the quotient that needs no rounding, and the rest of the dividend."""
    quotient = floordiv(dividend, divisor)
    rounded = [m for m in terms(quotient) if len(m) == 1 and m[0] not in calls(dividend)]
    whole = quotient - from_terms({m: 1 for m in rounded if isinstance(m[0], Call)})
    return whole, dividend - whole * divisor


def without_short_runs(index: Index, extents: Mapping[str, int]) -> Index:
    """Takes these loops out of each division whose quotient they are too short to change.

    For i below 16, (96*j + i + 32) // 48 is 2*j. Nothing is assumed of the other variables, so
    they may be loops too.
    """
    if not calls(index) or extents.keys().isdisjoint(names(index)):
        return index
    return _without_short_runs(index, *extents.items())


@memoized
def _without_short_runs(index: Index, *loops: tuple[str, int]) -> Index:
    extents = dict(loops)

    def apply(function: str, left: Index, right: Index) -> Index:
        if function != "floordiv":
            return call_function(function, left, right)
        for inner in calls(left) if isinstance(right, int) else ():
            if inner.function != "floordiv" or inner.names.isdisjoint(extents):
                continue
            if isinstance(inner.right, int) and inner.right > 0 and terms(left).get((inner,)) == 1:
                # (k + a // m) // n = (k*m + a) // (m*n)
                rest = left - from_terms({(inner,): 1})
                merged = floordiv(rest * inner.right + inner.left, inner.right * right)
                return without_short_runs(merged, extents)
        return floordiv(_coarsened(left, right, extents), right)

    return rebuild(index, lambda call: not call.names.isdisjoint(extents), apply, {})


def _coarsened(dividend: Index, divisor: Index, extents: Mapping[str, int]) -> Index:
    """Returns a dividend that has the same quotient and as few loop variables as possible."""
    summands = terms(dividend)
    loops = sorted((x for x in extents if (x,) in summands), key=lambda x: abs(summands[x,]))
    while loops:
        short = {(), *((name,) for name in loops)}
        rest = {monomial: scale for monomial, scale in summands.items() if monomial not in short}
        # The rest and the divisor are multiples of the unit, so the quotient changes only at one.
        unit = math.gcd(*terms(divisor).values(), *rest.values())
        reaches = [summands[name,] * (extents[name] - 1) for name in loops]
        low, high = (summands.get((), 0) + sum(end(x, 0) for x in reaches) for end in (min, max))
        if low // unit == high // unit:
            return from_terms(rest) + low // unit * unit
        loops.pop()
    return dividend


def undecided(conditions: Conditions, extents: Extents) -> Conditions | None:
    """Returns the conditions that may go either way, or None if one of them never holds."""
    return _undecided(conditions, *extents.items()) if conditions else ()


@memoized
def _undecided(conditions: Conditions, *loops: tuple[str, Index]) -> Conditions | None:
    extents, kept = dict(loops), list[Index]()
    for condition in conditions:
        condition = simplify(condition, extents)
        if is_nonnegative(-1 - condition, extents):
            return None
        if condition not in kept and not is_nonnegative(condition, extents):
            kept.append(condition)
    return tuple(kept)
