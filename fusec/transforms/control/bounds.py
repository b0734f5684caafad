"""What is known, as a function is compiled, of the sizes that it binds as it runs.

A size has a *typical* value, by which passes choose, and may have an upper bound, by which memory
can be set aside before the size is known. Names are bound once in a function, so one table serves.
"""

from collections.abc import Collection, Iterator

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from fusec.dialects.control import LOOPS, bound_in, host_ops, is_zero_trip_guard, known_value
from fusec.dialects.function import NOMINAL_SIZE, Sizes, estimate
from fusec.dialects.graph.control import Bind, Holds, Item, Require, Size
from fusec.dialects.index import (
    Call,
    Index,
    calls,
    ceildiv,
    coefficient,
    from_terms,
    maximum,
    minimum,
    names,
    substitute,
    terms,
)
from fusec.dialects.ranges import MOST_CALLS, is_nonnegative, simplify


def _split_extreme(index: Index) -> tuple[bool, Index, Index] | None:
    """Writes an expression as the greater or the lesser of two others, if a term is a max or min.

    The first result is true for the greater.
    """
    for call in reversed(calls(index)) if len(calls(index)) <= MOST_CALLS else ():
        if call.function != "floordiv" and (scale := terms(index).get((call,))):
            rest = index - from_terms({(call,): scale})
            is_greater = (call.function == "max") == (scale > 0)
            return is_greater, rest + scale * call.left, rest + scale * call.right
    return None


def loops_around(op: Operation) -> Iterator[Operation]:
    """Yields the loops that repeat the op, from the innermost."""
    while (parent := op.parent_op()) is not None:
        if isinstance(op := parent, LOOPS) and not is_zero_trip_guard(op):
            yield op


def is_in_loop(op: Operation) -> bool:
    return next(loops_around(op), None) is not None


def _counted_by(value: SSAValue) -> scf.ForOp | None:
    """Returns the loop whose counter the value is, if any."""
    if not isinstance(value, BlockArgument) or value.index != 0:
        return None
    return loop if isinstance(loop := value.block.parent_op(), scf.ForOp) else None


def _required_at_once(op: Bind) -> Iterator[Index]:
    """Yields the constraints, on the op's size and earlier ones, that precede any further work."""
    later, at = set[str](), op.next_op
    while isinstance(at, Require | Bind | Size | Holds | Item):
        later.update(at.binds())
        if isinstance(at, Require) and later.isdisjoint(names(at.constraint)):
            yield at.constraint
        at = at.next_op


class BoundSizes:
    def __init__(self, function: FuncOp, guess: int = NOMINAL_SIZE) -> None:
        """`guess` is the typical value of a count, or of a size in a loop, that data decides."""
        self.sizes, self.guess = Sizes(function), guess
        self.typicals: dict[str, Index] = {}
        self.limits: dict[str, Index] = {}
        """An upper bound on each size that has one, in terms of those that are bound earlier."""
        self.aliases: dict[str, Index] = {}
        self.from_data: set[str] = set()
        self.taken = bound_in(function)
        self.names: dict[SSAValue, Index] = {}
        for op in host_ops(function.body.block):
            if isinstance(op, Bind):
                self._add(op)

    def _add(self, op: Bind) -> None:
        (value,), name = op.operands, op.size.text
        if (known := self.value_of(value)) is not None:
            self.aliases[name], self.typicals[name] = known, self.typical(known)
            self.from_data.update([name] if names(known) & self.from_data else [])
            return
        self.names[value] = op.size
        if (loop := _counted_by(value)) is not None:
            self.typicals[name] = (self._typical_of(loop.lb) + self._typical_of(loop.ub)) // 2
            if (high := self.value_of(loop.ub)) is not None:
                self.limits[name] = high - 1
            return
        self.from_data.add(name)
        for constraint in _required_at_once(op):
            if isinstance(slope := coefficient(constraint, name), int) and slope < 0:
                self.limits.setdefault(name, substitute(constraint, {name: 0}) // -slope)
        if is_in_loop(op):
            self.typicals[name] = self.guess
        elif name in self.limits:
            self.typicals[name] = self.typical(self.limits[name])

    def value_of(self, integer: SSAValue) -> Index | None:
        """Returns an integer as an expression of sizes, unless it has no name."""
        known = known_value(integer)
        return self.names.get(integer) if known is None else known

    def typical(self, size: Index, within: Collection[str] | None = None) -> Index:
        """Replaces the bound sizes, or only those `within`, by their typical values.

        One that comes from data outside any loop has its upper bound, or else stays.
        """
        wanted = self.typicals.keys() & names(size)
        wanted = wanted if within is None else wanted.intersection(within)
        return substitute(size, {name: self.typicals[name] for name in wanted})

    def typical_number(self, size: Index) -> int:
        """Returns a guess at the size, from the hints. Nothing is assumed of it."""
        return estimate(substitute(self.typical(size), self.sizes.hints))

    def _typical_of(self, integer: SSAValue) -> Index:
        return self.guess if (known := self.value_of(integer)) is None else self.typical(known)

    def typical_count(self, loop: Operation, within: Collection[str] | None = None) -> Index:
        """Returns the steps that a loop typically takes. It is never negative."""
        if not isinstance(loop, scf.ForOp):
            return self.guess
        low, high, step = (self.value_of(x) for x in (loop.lb, loop.ub, loop.step))
        if is_zero_trip_guard(loop) or low is None or high is None or step is None:
            return 1 if is_zero_trip_guard(loop) else self.guess
        count = ceildiv(self.typical(high - low, within), step)
        return count if is_nonnegative(count, {}) else maximum(count, 0)

    def is_typically_within(self, size: Index, limit: int) -> bool:
        """Returns whether the size's typical value is known to be within the limit."""
        return self.sizes.at_most(self.typical(size), limit)

    def upper_bound(self, size: Index, within: Collection[str]) -> Index | None:
        """Returns a bound on the size that is free of the sizes `within`, if it has one."""
        if names(size).isdisjoint(within):
            return size
        if aliased := {
            x: self.aliases[x] for x in names(size) if x in self.aliases and x in within
        }:
            return self.upper_bound(substitute(size, aliased), within)
        if (parts := _split_extreme(size)) is not None:
            is_greater, *sides = parts
            bounds = [x for side in sides if (x := self.upper_bound(side, within)) is not None]
            if len(bounds) == 2:
                return simplify((maximum if is_greater else minimum)(*bounds), {})
            return None if is_greater or not bounds else bounds[0]
        total: Index = 0
        for monomial, scale in terms(size).items():
            if (bound := self._bound_term(monomial, scale, within)) is None:
                return None
            total += bound
        return total

    def _bound_term(
        self, monomial: tuple[str, ...], scale: int, within: Collection[str]
    ) -> Index | None:
        factors = [from_terms({(factor,): 1}) for factor in monomial]
        if all(names(x).isdisjoint(within) for x in factors):
            return from_terms({monomial: scale})
        if len(monomial) == 1 and isinstance(call := monomial[0], Call):
            if call.function != "floordiv" or not names(call.right).isdisjoint(within):
                return None
            sign = 1 if scale > 0 else -1
            dividend = self.upper_bound(sign * call.left, within)
            return None if dividend is None else scale * (sign * dividend // call.right)
        if not all(is_nonnegative(x, {}) for x in factors):
            return None
        bound: Index = max(scale, 0)
        for name, factor in zip(monomial, factors, strict=True) if scale > 0 else ():
            limit = self.limits.get(name) if name in within else factor
            if limit is None or (limit := self.upper_bound(limit, within)) is None:
                return None
            bound *= limit if len(factors) == 1 else maximum(limit, 0)
        return bound
