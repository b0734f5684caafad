"""Decides that a system of constraints on sizes has no solution, by Fourier-Motzkin elimination.

Each monomial counts as an unknown of its own, with the inequalities that define it. A minimum or a
maximum also splits the system in two. `ranges.py` is quicker, but knows only boxes.
"""

import math
from collections.abc import Iterable, Iterator

from fusec.dialects.index import (
    Call,
    Index,
    Monomial,
    Terms,
    call_function,
    calls,
    from_terms,
    least_value,
    memoized,
    names,
    product,
    rebuild,
    terms,
    variable,
)
from fusec.dialects.ranges import MOST_CALLS, is_nonnegative

MOST_ROWS = 256
"""The most inequalities in a system. Each elimination may square their number."""

_Rows = dict[tuple[tuple[Monomial, int], ...], int]
"""The constant of each inequality, by its other terms."""


def _add(rows: _Rows, summands: Terms) -> bool:
    """Adds an inequality, tightened for integers, and returns whether it is a contradiction."""
    constant = summands.get((), 0)
    varying = sorted(term for term in summands.items() if term[0] and term[1])
    if not varying:
        return constant < 0
    if (unit := math.gcd(*[scale for _, scale in varying])) > 1:
        varying, constant = [(x, scale // unit) for x, scale in varying], constant // unit
    key = tuple(varying)
    rows[key] = min(constant, rows.get(key, constant))
    return False


def _contradicts(constraints: Iterable[Index]) -> bool:
    rows: _Rows = {}
    if any(_add(rows, terms(each)) for each in constraints):
        return True
    while 0 < len(rows) <= MOST_ROWS:
        signs: dict[Monomial, list[int]] = {}
        for key in rows:
            for unknown, scale in key:
                signs.setdefault(unknown, [0, 0])[scale > 0] += 1
        if free := {x for x, counts in signs.items() if 0 in counts}:
            rows = {key: n for key, n in rows.items() if not any(x in free for x, _ in key)}
            continue
        chosen = min(signs, key=lambda x: (math.prod(signs[x]), x))
        bounds: tuple[list[Terms], list[Terms]] = [], []
        for key in list(rows):
            if chosen in (row := dict(key)):
                bounds[row[chosen] > 0].append({**row, (): rows.pop(key)})
        for upper in bounds[0]:
            for lower in bounds[1]:
                a, b = lower[chosen], -upper[chosen]
                if _add(
                    rows, {x: a * upper.get(x, 0) + b * lower.get(x, 0) for x in upper | lower}
                ):
                    return True
    return False


def _bounds_of(call: Call) -> list[Index]:
    value, sides = from_terms({(call,): 1}), (call.left, call.right)
    if call.function != "floordiv":
        return [value - side if call.function == "max" else side - value for side in sides]
    if not is_nonnegative(call.right - 1, {}):
        return []
    rest = call.left - call.right * value
    return [rest, call.right - 1 - rest]


def _products(system: list[Index]) -> Iterator[Index]:
    """Yields multiples of the linear constraints, which bound the products of variables."""
    linear = [x for x in system if all(len(monomial) < 2 for monomial in terms(x))]
    for monomial in {m for x in system for m in terms(x) if len(m) > 1}:
        for position, factor in enumerate(monomial):
            rest = (*monomial[:position], *monomial[position + 1 :])
            if not any(isinstance(each, Call) for each in rest):
                multiplier = product(variable(name) - least_value(name) for name in rest)
                yield multiplier
                yield from (x * multiplier for x in linear if (factor,) in terms(x))


def _in_case(index: Index, call: Call, side: Index) -> Index:
    return rebuild(index, lambda other: call in other.inner, call_function, {call: side})


def _has_no_solution(constraints: list[Index], splits: int) -> bool:
    nested = [*dict.fromkeys(call for each in constraints for call in calls(each))]
    sizes = {name for each in constraints for name in names(each)}
    system = [*constraints, *(variable(name) - least_value(name) for name in sizes)]
    system += (bound for call in nested for bound in _bounds_of(call))
    if _contradicts([*system, *_products(system)]):
        return True
    call = next((each for each in nested if each.function != "floordiv"), None)
    if call is None or not splits:
        return False
    sign = 1 if call.function == "max" else -1
    return all(
        _has_no_solution([*(_in_case(x, call, a) for x in constraints), sign * (a - b)], splits - 1)
        for a, b in ((call.left, call.right), (call.right, call.left))
    )


@memoized
def is_infeasible(constraints: frozenset[Index]) -> bool:
    """Returns true only if no sizes make all the expressions at least 0."""
    return _has_no_solution(sorted(constraints, key=str), MOST_CALLS // 2)


def related(constraints: Iterable[Index], sizes: Iterable[str]) -> list[Index]:
    """Returns the constraints that bear on these sizes, directly or through one another."""
    reached, pending, found = set(sizes), list(constraints), list[Index]()
    while near := [each for each in pending if not reached.isdisjoint(names(each))]:
        pending = [each for each in pending if reached.isdisjoint(names(each))]
        reached.update(*map(names, near))
        found += near
    return found
