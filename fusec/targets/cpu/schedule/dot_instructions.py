"""Emits a micro-kernel's steps with dot instructions, which take a *group* of terms in each lane.

    for each group of terms:        acc[row, :] += dot(a[row, group], b[group, :])

A panel holds the groups of its columns one after the other, so a vector of them is one load.
A contraction with scales adds each run of terms as integers, and scales that sum into its floats.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from fusec.dialects import loop
from fusec.dialects.dtypes import F32, I32
from fusec.dialects.index import Index
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import target_of
from fusec.lowering.lanes import interleave
from fusec.lowering.loop_nests import add_loop
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.channelwise import evaluated
from fusec.targets.cpu.schedule.contraction import HALF, LOAD, Contraction
from fusec.targets.cpu.schedule.dots import multiply_add
from fusec.targets.cpu.schedule.pieces import Piece
from fusec.targets.cpu.schedule.transposing import MEMBER

Position = Mapping[str, Index]
Columns = Callable[[ScalarBuilder, Piece, int], Scalar]
"""Gives a vector of the second operand's groups, from the given half of its bytes."""


def groups_of_columns(
    contraction: Contraction, scalars: ScalarBuilder, first: Index, piece: Piece, half: int
) -> Scalar:
    """Reads a piece's groups from the operand itself, whose panel starts at column `first`."""
    group, b = contraction.group, contraction.factor(1)
    if not contraction.is_interleaved:
        column = {contraction.columns: first + piece.lane, HALF: half}
        at = (column | {MEMBER: member} for member in range(group))
        return interleave([evaluated(scalars, b, x, piece.lanes, piece.remaining) for x in at])
    lane = first + piece.offset + loop.LANE // group
    position = {contraction.columns: lane, HALF: half, MEMBER: loop.LANE % group}
    remaining = None if piece.remaining is None else piece.remaining * group
    return evaluated(scalars, b, position, piece.lanes * group, remaining)


class DotProducts:
    """Emits one step of a tile, whose `rows` are positions in the nest."""

    def __init__(
        self,
        contraction: Contraction,
        rows: Sequence[Position],
        pieces: Sequence[Piece],
        columns: Columns,
    ) -> None:
        self.contraction, self.rows, self.pieces, self.columns = contraction, rows, pieces, columns

    def add(self, scalars: ScalarBuilder, sums: Sequence[Sequence[Register]]) -> None:
        """Adds the terms that one load of the second operand holds to each piece's sums."""
        contraction, kind = self.contraction, self.contraction.reduce.dot
        assert kind is not None
        halves = range(contraction.loaded_terms // contraction.group)
        # Without an instruction that adds into 32 bits, both halves share one widening of sums.
        are_joined = kind == "i8_ui5" and not target_of(contraction.nest).has("dot-i8")
        for together in [halves] if are_joined else ([half] for half in halves):
            columns = [[self.columns(scalars, x, half) for half in together] for x in self.pieces]
            for number, row in enumerate(self.rows):
                at = ({**row, HALF: half, MEMBER: loop.LANE} for half in together)
                a = [evaluated(scalars, contraction.factor(0), x, contraction.group) for x in at]
                for b, registers in zip(columns, sums, strict=True):
                    factors = itertools.chain(*zip(a, b, strict=True))
                    so_far = registers[number].get(scalars)
                    registers[number].set(so_far.apply("loop.dot", *factors, kind=kind))

    def add_run(
        self,
        scalars: ScalarBuilder,
        accumulators: Sequence[Sequence[Register]],
        first_column: Index,
        has_fma: bool,
    ) -> None:
        """Adds a run of terms as integers, and then adds those sums times their scales."""
        contraction, run = self.contraction, self.contraction.run
        assert run is not None
        starts = [
            scalars.constant(0, I32) if run.start is None else evaluated(scalars, run.start, row, 1)
            for row in self.rows
        ]
        sums = [[Register(x.spread(piece.lanes)) for x in starts] for piece in self.pieces]
        self.add(add_loop(scalars, LOAD, contraction.step // contraction.loaded_terms), sums)
        for piece, parts, totals in zip(self.pieces, sums, accumulators, strict=True):
            position = {contraction.columns: first_column + piece.lane}
            scale = evaluated(scalars, run.scale, position, piece.lanes, piece.remaining)
            for row, part, total in zip(self.rows, parts, totals, strict=True):
                both = evaluated(scalars, run.row_scale, row, piece.lanes) * scale
                converted = part.get(scalars).cast(F32)
                total.set(multiply_add(converted, both, total.get(scalars), has_fma))
