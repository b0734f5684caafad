"""The pieces of a micro-kernel's panel, and the registers that hold their accumulators."""

from collections.abc import Sequence
from typing import NamedTuple

from fusec.dialects import loop
from fusec.dialects.index import Index
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar
from fusec.lowering.lanes import shuffle
from fusec.lowering.register import Register


class Piece(NamedTuple):
    """Some of a panel's columns, which make one vector."""

    offset: int
    lanes: int
    remaining: Index | None
    is_paired: bool = False
    """If true, it is half a register, and the accumulators of two rows share one."""

    @property
    def lane(self) -> Index:
        """The place of each lane in the panel."""
        return self.offset + loop.LANE

    @property
    def in_use(self) -> Conditions:
        return () if self.remaining is None else (self.remaining - 1 - loop.LANE,)

    def accumulators(self, initial: Sequence[Scalar]) -> list[Register]:
        """Returns the register of each row."""
        if not self.is_paired:
            return [*map(Register, initial)]
        pairs = zip(initial[::2], initial[1::2], strict=False)
        shared = [Register(shuffle(low, high, range(2 * self.lanes))) for low, high in pairs]
        alone = map(Register, initial[2 * len(shared) :])
        return [*(each for each in shared for _ in range(2)), *alone]

    def part_of_row(self, accumulator: Scalar, position: int) -> Scalar:
        """Returns the lanes of an accumulator that belong to the row at a position in its tile."""
        if accumulator.lanes == self.lanes:
            return accumulator
        first = position % 2 * self.lanes
        return shuffle(accumulator, accumulator, range(first, first + self.lanes))
