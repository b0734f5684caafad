"""Which sizes a trace leaves symbolic, and what it assumes of them.

Equal sizes share a symbol. If the function turns out to relate two sizes, or to need one as a
number, that is noted here and the function is traced again.
"""

from collections.abc import Iterable, Mapping, Sequence

from fusec.dialects.errors import FusecError
from fusec.dialects.index import (
    Expr,
    Index,
    Indices,
    calls,
    evaluate,
    exact_quotient,
    names,
    substitute,
    variable,
)
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import broadcast_shapes
from fusec.targets.cpu.schedule.loop_order import LONGEST_UNROLLED

LONGEST_STATIC_ROW = 128
"""Up to this, knowing the last axis pays: its loop is unrolled, or has a fixed tail."""
LONGEST_STATIC_AXIS = 16
LONGEST_FORMULA = 700
"""In characters. It keeps a size within the limits on nesting."""


class Retrace(BaseException):
    """Not an Exception, so that the user's handlers let it through."""


class Shapes:
    """`longest_static` replaces the usual limits, for every axis."""

    def __init__(self, longest_static: int | None = None) -> None:
        self.longest_static = longest_static
        self.is_revised = False
        """Whether Retrace has been raised, which a bare `except` would have swallowed."""
        self.size_of: dict[int, Index] = {}
        self.examples: dict[str, int] = {}
        self.assumptions: set[Index] = set()
        """Expressions that must be at least 0 for the trace to apply."""
        self.inequalities: set[Index] = set()
        """Expressions that must not be 0."""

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
                self.size_of[size] = self._new_symbol(size)
            self.holds(self.size_of[size] - self._longest_static(axis, len(shape)) - 1)
        return tuple(self.size_of[size] for size in shape)

    def fix_if_unrolled(self, size: Index) -> None:
        """An innermost loop this short is only fast when its length is known."""
        if not self.holds(size - LONGEST_UNROLLED - 1):
            self.fix(size)

    def _new_symbol(self, example: int) -> Expr:
        name = f"N{len(self.examples)}"
        self.examples[name] = example
        return variable(name)

    def kept_short(self, size: Index) -> Index:
        """A formula that keeps growing, as along a chain of reshapes, has its symbols fixed."""
        is_long = isinstance(size, Expr) and len(size.text) > LONGEST_FORMULA
        return self.fix(size) if is_long else size

    def example(self, size: Index) -> int:
        return evaluate(self.kept_short(size), self.examples)

    def holds(self, slack: Index) -> bool:
        """Whether the expression is at least 0. The trace then assumes that it stays so."""
        holds = self.example(slack) >= 0
        assumed = slack if holds else -1 - slack
        if assumed not in self.assumptions and not is_nonnegative(assumed, {}):
            self.assumptions.add(assumed)
        return holds

    def equal(self, left: Index, right: Index) -> bool:
        if self.example(left) != self.example(right):
            self.inequalities.add(left - right)
            return False
        return self.holds(left - right) and self.holds(right - left)

    def suits(self, sizes: Mapping[str, int]) -> bool:
        """Whether the trace applies to these values of its symbols."""
        return all(evaluate(slack, sizes) >= 0 for slack in self.assumptions) and all(
            evaluate(gap, sizes) != 0 for gap in self.inequalities
        )

    def _define(self, definitions: dict[str, Index]) -> Retrace:
        self.size_of = {n: substitute(size, definitions) for n, size in self.size_of.items()}
        self.assumptions.clear()
        self.inequalities.clear()
        self.is_revised = True
        return Retrace()

    def fix(self, size: Index) -> int:
        """The size as a number. The trace then applies to no other value of its symbols."""
        if isinstance(size, Expr):
            raise self._define({name: self.examples[name] for name in size.names})
        return size

    def _make_multiple(self, symbols: Iterable[str], factor: Index) -> None:
        for name in sorted(symbols, reverse=True):
            example = self.examples[name]
            if isinstance(factor, int) and 1 < factor < example and example % factor == 0:
                raise self._define({name: factor * self._new_symbol(example // factor)})

    def unify(self, left: Index, right: Index) -> None:
        """Makes two sizes the same expression if they are the same number."""
        if left == right or self.example(left) != self.example(right):
            return
        gap = left - right
        for name in sorted(names(gap), reverse=True):
            for rest in (gap - variable(name), -gap - variable(name)):
                if name not in names(rest) and not calls(rest):
                    raise self._define({name: -rest})
        for division in (call for call in calls(gap) if call.function == "floordiv"):
            self._make_multiple(names(division.left), division.right)
        last = max(names(gap), key=list(self.examples).index)
        self.fix(variable(last))

    def divide(self, total: Index, divisor: Index) -> Index:
        """The exact quotient, as for the -1 of a reshape."""
        if (quotient := exact_quotient(total, divisor)) is not None:
            return quotient
        if self.example(divisor) == 0 or self.example(total) % self.example(divisor):
            raise FusecError(
                f"{self.example(total)} elements do not divide by {self.example(divisor)}"
            )
        self._make_multiple(names(total), divisor)
        return self.fix(variable(max(names(total) | names(divisor), key=list(self.examples).index)))

    def align(self, *shapes: Indices) -> None:
        """Prepares shapes to broadcast, or raises the error with their actual sizes."""
        broadcast_shapes(*(tuple(map(self.example, shape)) for shape in shapes))
        for distance in range(1, 1 + max(map(len, shapes))):
            sizes = [shape[-distance] for shape in shapes if len(shape) >= distance]
            longest = max(sizes, key=lambda size: (self.example(size) != 1, size != 1))
            for size in sizes:
                if size not in (1, longest):
                    self.unify(size, 1 if self.example(size) == 1 else longest)
