"""Which sizes a trace leaves symbolic, and what it assumes of them.

Equal sizes share a symbol. If the function turns out to relate two sizes, or to need one as a
number, that is noted here and the function is traced again.

A *bound* size is one that only the running program knows: a loop's counter, or a count from data.
"""

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol

from fusec.dialects.index import Expr, Index, Indices, evaluate, names, substitute
from fusec.dialects.premises import Premises
from fusec.dialects.solver import Solved, Solver, solutions
from fusec.dialects.tensors import broadcast_shapes
from fusec.targets.cpu.schedule.limits import LONGEST_UNROLLED

LONGEST_STATIC_ROW = 128
"""The longest last axis that a trace specialises to.

Its loop is then unrolled, or has a fixed tail.
"""
LONGEST_STATIC_AXIS = 16
LONGEST_CHANGING = 1 << 31
"""The greatest Python integer that may become a symbolic size."""
MOST_SHORT_LENGTHS = 4
"""The most traces for the values of an integer that is a short axis's length."""
MOST_CHANGING = 8
"""The most integers that get symbols of their own, since relating two costs a new attempt."""
LONGEST_FORMULA = 700
"""The longest expression for a size, in characters.

It keeps a size within the limits on nesting.
"""
FREE_REVISIONS, MOST_WASTED_OPS, OPS_OF_AN_ATTEMPT = 16, 1 << 15, 64
"""The attempts that loops and branches may cost, and past that the ops in them: a few seconds."""
TYPICAL_COUNT = 24
"""The example of a bound size, which decides nothing but the layouts of new arrays."""


def is_bound(size: Index) -> bool:
    return any(name[0] == "_" for name in names(size))


def is_counter(name: str) -> bool:
    return name.startswith("_i")


class Place(Protocol):
    """The point that a trace has reached."""

    op_count: int

    @property
    def premises(self) -> Premises: ...
    def require(self, constraint: Index, message: str) -> None: ...
    def give_up(self, cause: str) -> BaseException: ...
    def needs_number(self, size: Index) -> BaseException: ...


class Shapes(Solver):
    """The symbolic sizes of a trace. `longest_static` replaces the usual limits, for every axis.

    `earlier` has the `specialised` integers of each of the function's earlier traces.
    """

    place: Place

    def __init__(
        self,
        longest_static: int | None = None,
        earlier: Iterable[Iterable[int]] = (),
        is_signed: bool = False,
    ) -> None:
        super().__init__()
        self.longest_static = longest_static
        self.is_signed = is_signed
        """True if an integer from data may be negative. Proofs are far weaker then."""
        distinct = set(map(frozenset, earlier))
        self.earlier = frozenset[int]().union(*distinct)
        self._keeps_short = len(distinct) < MOST_SHORT_LENGTHS
        self.specialised: set[int] = set()
        """The Python integers that the trace uses as sizes, and guards by their values."""
        self.changing: set[str] = set()
        """The symbols that stand for Python integers."""
        self.is_revised = False
        """True if Solved has been raised, which a bare `except` would have swallowed."""
        self.size_of: dict[int, Index] = {}
        self.bound_numbers: dict[Hashable, int] = {}
        """The number in the name of each bound size, by its key in its scope."""
        self.equated: dict[str, Index] = {}
        """What each bound size has to equal, which the program checks as it binds it."""
        self.strategies: dict[Hashable, Hashable] = {}
        """How earlier attempts found that each function, loop or branch has to be traced."""
        self._revisions = self._wasted_ops = 0
        self.causes: dict[Hashable, tuple[str, bool]] = {}
        """Why each loop or branch that is left to Python is, and whether it may pick objects."""

    def _longest_static(self, axis: int, rank: int) -> int:
        usual = 1 if axis == 0 else LONGEST_STATIC_ROW if axis == rank - 1 else LONGEST_STATIC_AXIS
        return self.longest_static or usual

    def note_static(self, shape: Sequence[int]) -> None:
        for axis, size in enumerate(shape):
            if size <= self._longest_static(axis, len(shape)):
                self.size_of.setdefault(size, size)

    def symbolic(self, shape: Sequence[int]) -> Indices:
        self.note_static(shape)
        for axis, size in enumerate(shape):
            if size not in self.size_of:
                self.size_of[size] = self.new_symbol(size)
            self.holds(self.size_of[size] - self._longest_static(axis, len(shape)) - 1)
        return tuple(self.size_of[size] for size in shape)

    def for_integer(self, value: int, axis: int, rank: int, is_count: bool = False) -> Index:
        """Returns the size for a Python integer that is a length or a bound on this axis.

        It stays a number until it has been seen to change. Where an array's size would be a number,
        so are its first few values. A loop's count is symbolic from the start.
        """
        length = abs(value)
        has_changed = self.earlier and value not in self.earlier
        if (is_count or has_changed) and length <= LONGEST_CHANGING:
            longest = self._longest_static(axis, rank) if self._keeps_short else 1
            is_new = length > longest and length not in self.size_of
            if is_new and len(self.changing) < MOST_CHANGING:
                self.size_of[length] = symbol = self.new_symbol(length)
                self.changing.add(symbol.text)
            if isinstance(size := self.size_of.get(length), Expr):
                return size if value > 0 else -size
        self.specialised.add(value)
        return value

    def fix_if_unrolled(self, size: Index) -> None:
        """Specialises a short innermost loop, which is fast only with a constant length."""
        if not is_bound(size) and not self.holds(size - LONGEST_UNROLLED - 1):
            self.fix(size)

    def kept_short(self, size: Index) -> Index:
        """Returns the size, specialised to a number if its expression has grown too long.

        That happens along a chain of reshapes.
        """
        is_long = isinstance(size, Expr) and len(size.text) > LONGEST_FORMULA
        return self.fix(size) if is_long else size

    def example(self, size: Index) -> int:
        if not is_bound(size):
            return super().example(self.kept_short(size))
        typical = dict.fromkeys(names(size), TYPICAL_COUNT)
        value = evaluate(size, ChainMap(self.examples, typical))
        return value if abs(value) > 1 else 2

    def decide(self, constraint: Index) -> bool | None:
        """Returns whether the expression is at least 0, or None if only a run can tell."""
        if not is_bound(constraint):
            return super().holds(constraint)
        for answer, claim in (True, constraint), (False, -1 - constraint):
            needed = self.place.premises.conditions(claim, lambda x: self.example(x) >= 0)
            if needed is not None:
                for each in needed:
                    self.assume(each)
                return answer
        return None

    def holds(self, constraint: Index) -> bool:
        """Returns whether the expression is at least 0.

        If that depends on data, it answers for large sizes, and has the program check the answer.
        """
        if (answer := self.decide(constraint)) is not None:
            return answer
        if all(is_counter(name) for name in names(constraint) if name[0] == "_"):
            raise self.place.needs_number(constraint)
        answer = self.example(constraint + 2) >= 2
        self.place.require(constraint if answer else -1 - constraint, "a size is not as expected")
        return answer

    def bit_length(self, size: Index) -> int:
        if not is_bound(size):
            return super().bit_length(size)
        for bits in range(63):
            if self.decide((1 << bits) - 1 - size):
                return bits
        raise self.place.needs_number(size)

    def equal(self, left: Index, right: Index) -> bool:
        if not is_bound(left - right):
            gap = left - right
            return super().equal(gap, 0) if is_bound(left) else super().equal(left, right)
        return not (self.holds(left - right - 1) or self.holds(right - left - 1))

    def fix(self, size: Index) -> int:
        if is_bound(size):
            raise self.place.needs_number(size)
        return super().fix(size)

    def unify(self, left: Index, right: Index) -> None:
        if not isinstance(gap := left - right, Expr) or not is_bound(gap):
            return super().unify(left, right)
        newest = self.place.premises.newest(gap)
        if newest is None or is_counter(newest) or not (found := solutions(gap, [newest])):
            raise self.place.needs_number(gap)
        self._count_revision()
        solved = dict(found[:1])
        self.equated = {x: substitute(size, solved) for x, size in self.equated.items()} | solved
        raise self.define({})

    def _count_revision(self) -> None:
        self._revisions += 1
        self._wasted_ops += self.place.op_count + OPS_OF_AN_ATTEMPT
        if self._revisions > FREE_REVISIONS and self._wasted_ops > MOST_WASTED_OPS:
            raise self.place.give_up("its loops and branches have the trace start again too often")

    def revise(self, site: Hashable, strategy: Hashable) -> Solved:
        """Returns the exception that starts the trace again, with another strategy for a site."""
        self._count_revision()
        self.strategies[site] = strategy
        self.equated.clear()
        self.specialised.clear()
        return self.define({})

    def define(self, definitions: Mapping[str, Index]) -> Solved:
        self.size_of = {n: substitute(size, definitions) for n, size in self.size_of.items()}
        self.equated = {x: substitute(size, definitions) for x, size in self.equated.items()}
        self.assumptions.clear()
        self.inequalities.clear()
        self.is_revised = True
        return super().define(definitions)

    def align(self, *shapes: Indices) -> None:
        """Prepares shapes to broadcast, or raises the error with their actual sizes."""
        given = [tuple(1 if is_bound(size) else size for size in shape) for shape in shapes]
        broadcast_shapes(*(tuple(map(self.example, shape)) for shape in given))
        super().align(*given)
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            for left, right in itertools.pairwise(size for size in sizes if size != 1):
                self.unify(left, right)
