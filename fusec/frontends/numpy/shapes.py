"""Which sizes a trace leaves symbolic, and what it assumes of them.

Equal sizes share a symbol. If the function turns out to relate two sizes, or to need one as a
number, that is noted here and the function is traced again.
"""

from collections.abc import Iterable, Mapping, Sequence

from fusec.dialects.index import Expr, Index, Indices, substitute
from fusec.dialects.solver import Solved, Solver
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


class Shapes(Solver):
    """The symbolic sizes of a trace. `longest_static` replaces the usual limits, for every axis.

    `earlier` has the `specialised` integers of each of the function's earlier traces.
    """

    def __init__(
        self, longest_static: int | None = None, earlier: Iterable[Iterable[int]] = ()
    ) -> None:
        super().__init__()
        self.longest_static = longest_static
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

    def for_integer(self, value: int, axis: int, rank: int) -> Index:
        """Returns the size for a Python integer that is a length or a bound on this axis.

        It stays a number until it has been seen to change. Where an array's size would be a number,
        so are its first few values.
        """
        length = abs(value)
        if self.earlier and value not in self.earlier and length <= LONGEST_CHANGING:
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
        if not self.holds(size - LONGEST_UNROLLED - 1):
            self.fix(size)

    def kept_short(self, size: Index) -> Index:
        """Returns the size, specialised to a number if its expression has grown too long.

        That happens along a chain of reshapes.
        """
        is_long = isinstance(size, Expr) and len(size.text) > LONGEST_FORMULA
        return self.fix(size) if is_long else size

    def example(self, size: Index) -> int:
        return super().example(self.kept_short(size))

    def define(self, definitions: Mapping[str, Index]) -> Solved:
        self.size_of = {n: substitute(size, definitions) for n, size in self.size_of.items()}
        self.assumptions.clear()
        self.inequalities.clear()
        self.is_revised = True
        return super().define(definitions)

    def align(self, *shapes: Indices) -> None:
        """Prepares shapes to broadcast, or raises the error with their actual sizes."""
        broadcast_shapes(*(tuple(map(self.example, shape)) for shape in shapes))
        super().align(*shapes)
