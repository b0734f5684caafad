"""What is known of the sizes at a point of a function, from the loops and branches around it."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation

from fusec.dialects.control import known_value
from fusec.dialects.function import Sizes, preconditions
from fusec.dialects.graph.control import Bind, Holds, Require
from fusec.dialects.index import (
    Index,
    Indices,
    call_function,
    calls,
    coefficient,
    from_terms,
    least_value,
    memoized,
    minimum,
    names,
    rebuild,
    substitute,
    variable,
)
from fusec.dialects.inequalities import is_infeasible, related
from fusec.dialects.ranges import is_nonnegative


@dataclass(frozen=True)
class Counter:
    """The size that goes from 0 to `count - 1` in a loop. Its name is empty if it is not bound."""

    name: str
    count: Index

    def at(self, index: Index, step: Index) -> Index:
        """Returns the expression's value in one step."""
        return substitute(index, {self.name: step})

    def least(self, index: Index) -> Index | None:
        """Returns the expression's least value in any step, if it has that at one end."""
        if self.name not in names(index):
            return index
        first, last = self.at(index, 0), self.at(index, self.count - 1)
        rise = self.at(index, variable(self.name) + 1) - index
        for end, change in ((first, rise), (last, -rise)):
            if implies((), change):
                return end
        return None if coefficient(index, self.name) is None else minimum(first, last)


def counter_binder(loop: scf.ForOp) -> Bind | None:
    block = loop.body.block
    users = (use.operation for use in block.args[0].uses)
    return next((op for op in users if isinstance(op, Bind) and op.parent is block), None)


def counter_of(loop: Operation | None) -> Counter | None:
    """Returns the counter of a loop that goes from 0 by 1, to a bound that is a size."""
    if not isinstance(loop, scf.ForOp) or (known_value(loop.lb), known_value(loop.step)) != (0, 1):
        return None
    count, binder = known_value(loop.ub), counter_binder(loop)
    name = "" if binder is None else binder.size.text
    return None if count is None or (name and least_value(name)) else Counter(name, count)


@memoized
def implies(known: Indices, constraint: Index) -> bool:
    """Returns true only if the constraint holds wherever the known ones do."""
    if isinstance(constraint, int) or is_nonnegative(constraint, {}):
        return not isinstance(constraint, int) or constraint >= 0
    return is_infeasible(frozenset((-1 - constraint, *related(known, names(constraint)))))


@dataclass(frozen=True)
class Facts:
    sizes: Sizes
    known: Indices = ()
    """Expressions that are at least 0."""
    counters: tuple[Counter, ...] = ()
    """The counters of the loops around, the outermost first."""

    @classmethod
    def at(cls, op: Operation, sizes: Sizes) -> Self:
        """Returns what holds when the op starts."""
        block, parent = op.parent, op.parent_op()
        assert block is not None and parent is not None
        if isinstance(parent, FuncOp):
            facts = cls(sizes, preconditions(parent))
        else:
            facts = cls.at(parent, sizes).inside(block)
        for earlier in block.ops:
            if earlier is op:
                break
            facts = facts.after(earlier)
        return facts

    def given(self, *constraints: Index) -> Self:
        new = [x for x in constraints if names(x) and x not in self.known]
        return replace(self, known=(*self.known, *new)) if new else self

    def inside(self, block: Block) -> Self:
        """Returns what holds in a block of a loop or a branch, given what holds before that op."""
        op = block.parent_op()
        if isinstance(op, scf.IfOp) and isinstance(test := op.cond.owner, Holds):
            is_first = block.parent is op.true_region
            return self.given(test.constraint if is_first else -1 - test.constraint)
        if not isinstance(op, scf.ForOp):
            return self
        low, high, binder = known_value(op.lb), known_value(op.ub), counter_binder(op)
        chain = (
            low,
            *([] if binder is None else [binder.size]),
            None if high is None else high - 1,
        )
        pairs = pairwise(chain)
        facts = self.given(*(b - a for a, b in pairs if a is not None and b is not None))
        if (counter := counter_of(op)) is None or not counter.name:
            return facts
        return facts.counting(counter)

    def counting(self, counter: Counter) -> Self:
        facts = self.given(counter.count - 1 - variable(counter.name))
        return replace(facts, counters=(*self.counters, counter))

    def after(self, op: Operation) -> Self:
        if isinstance(op, Require):
            return self.given(op.constraint)
        if isinstance(op, Bind) and (value := known_value(op.operands[0])) is not None:
            return self.given(op.size - value, value - op.size)
        return self

    @property
    def constraints(self) -> Indices:
        return (*self.known, *self.sizes.assumptions)

    def proves(self, constraint: Index) -> bool:
        return implies(self.constraints, constraint)

    def assures(self, constraint: Index) -> bool:
        """Returns whether the constraint is proved, or can be by an assumption that the hints meet.

        It makes that assumption, so sizes that break it get another program.
        """
        if self.proves(constraint):
            return True
        outer = calls(constraint)[-1:]
        if outer and outer[0].function == "max" and constraint == from_terms({outer: 1}):
            return any(map(self.assures, sorted((outer[0].left, outer[0].right), key=_is_negated)))
        worst: Index | None = constraint
        for counter in reversed(self.counters):
            worst = None if worst is None else counter.least(worst)
        if worst is None or (example := self.sizes.hinted(worst)) is None or example < 0:
            return False
        self.sizes.assume(worst)
        return True

    def applied(self, function: str, left: Index, right: Index) -> Index:
        """Returns a division, minimum or maximum, or its value if the facts decide it."""
        if function != "floordiv":
            for low, high in ((left, right), (right, left)):
                if self.assures(high - low):
                    return low if function == "min" else high
        else:  # A remainder wraps a position around.
            holds = self.proves if isinstance(right, int) else self.assures
            for quotient in (0, -1):
                rest = left - quotient * right
                if holds(rest) and holds(right - 1 - rest):
                    return quotient
        return call_function(function, left, right)

    def simplified(self, index: Index) -> Index:
        return rebuild(index, lambda _: True, self.applied, {}) if calls(index) else index


def _is_negated(index: Index) -> bool:
    return is_nonnegative(-index, {})
