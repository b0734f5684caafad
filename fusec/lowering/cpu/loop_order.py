"""Orders the loops of one nest for the vectoriser, and picks the one to run across lanes.

A reduction keeps its totals in registers while the innermost loops run, so those must be the
reduced ones. Either the vector loop is among them, and the lanes are combined at the end, or they
go inside it, a block of rows at a time, and each lane has a result of its own.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusec.dialects import loop
from fusec.dialects.index import Index, ceildiv, minimum, product, variable
from fusec.lowering.calls import substitute_all
from fusec.lowering.totals import BLOCK

LONGEST_UNROLLED = 8
MOST_COPIES = 16


def _at_most(extent: Index, limit: int) -> bool:
    return isinstance(extent, int) and extent <= limit


@dataclass
class LoopOrder:
    """`bounds` gives each loop's greatest extent, in the order of memory.

    An `uneven` loop is shorter in the last tile.
    """

    bounds: Mapping[str, Index]
    reduced: frozenset[str]
    uneven: Collection[str]
    serial: str = ""

    def __post_init__(self) -> None:
        self.rolled = list(self.bounds)
        self.unrolled: list[str] = []
        while len(self.rolled) > 1 and self._is_short(self.rolled[-1]):
            self.unrolled.insert(0, self.rolled.pop())
        self.vector = self.rolled[-1] if self.rolled else None
        if self.vector == self.serial:
            self.vector, self.rolled, self.unrolled = None, list(self.bounds), []

    def _is_short(self, name: str) -> bool:
        copies = product(self.bounds[each] for each in (name, *self.unrolled))
        is_short = _at_most(self.bounds[name], LONGEST_UNROLLED) and _at_most(copies, MOST_COPIES)
        return is_short and name not in self.uneven

    @property
    def is_tall(self) -> bool:
        """Whether lanes have more terms each than a short sum, so that totals go through memory."""
        rows = product(self.bounds[name] for name in self.rolled if name in self.reduced)
        return self.vector not in self.reduced and not _at_most(rows, 2 * BLOCK)

    def apply(self, nest: loop.Nest) -> None:
        extents = nest.extents
        rows = [name for name in self.rolled if name in self.reduced]
        order = [name for name in self.rolled if name not in self.reduced] + rows
        if self.is_tall:
            row, block = rows[-1], f"{rows[-1]}.block"
            order = [block if name == row else name for name in self.rolled] + [row]
            start = variable(block) * BLOCK
            for op in nest.body.ops:
                substitute_all(op, {row: start + variable(row)})
            extents[block] = ceildiv(extents[row], BLOCK)
            extents[row] = minimum(extents[row] - start, BLOCK)
        nest.loops = loop.pairs({name: extents[name] for name in order + self.unrolled})
        nest.vector = None if self.vector is None else variable(self.vector)
        nest.unroll = tuple(map(variable, self.unrolled))
