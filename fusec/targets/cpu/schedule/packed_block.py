"""The local into which a micro-kernel packs one block of a panel, for all its rows to read.

A block is packed if its terms lie far apart, if it is transposed, or if it must be widened.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.index import Index, substitute, variable
from fusec.dialects.scalar import ScalarBuilder, value_type
from fusec.lowering.lanes import interleave
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.channelwise import evaluated
from fusec.targets.cpu.schedule.contraction import HALF, Contraction
from fusec.targets.cpu.schedule.pieces import Piece
from fusec.targets.cpu.schedule.transposing import MEMBER, emit_packing


class PackedBlock(NamedTuple):
    contraction: Contraction
    blocks: Blocks
    local: SSAValue

    @property
    def value(self) -> SSAValue:
        """The value of the nest's body that the local holds."""
        contraction, load = self.contraction, self.contraction.panel_load
        return contraction.factor(1) if contraction.widens_panels or load is None else load.result

    def _at(self, piece: Piece, half: int) -> Index:
        step, group = self.contraction.step, self.contraction.group
        start = (self.blocks.term * step + half * group) * self.contraction.lanes
        return start + piece.offset * group + loop.LANE

    def load(self, scalars: ScalarBuilder, piece: Piece, half: int) -> SSAValue:
        type_ = value_type(self.contraction.block_type, piece.lanes * self.contraction.group)
        return scalars.insert(
            loop.Load.make([self.local], [type_], at=self._at(piece, half))
        ).result

    def copy(self, scalars: ScalarBuilder, first: Index, pieces: Sequence[Piece]) -> None:
        """Packs the panel that starts at column `first`, a vector of columns at a time."""
        contraction, scalars = self.contraction, self.blocks.add_terms(scalars)
        group = contraction.group
        for half, piece in itertools.product(range(contraction.step // group), pieces):
            column = {contraction.columns: first + piece.lane, HALF: half}
            at = (column | {MEMBER: member} for member in range(group))
            rows = [evaluated(scalars, self.value, x, piece.lanes, piece.remaining) for x in at]
            value = (interleave(rows) if group > 1 else rows[0]).value
            scalars.insert(loop.Store.make([value, self.local], at=self._at(piece, half)))

    def transpose(
        self, scalars: ScalarBuilder, first: Index, width: int, remaining: Index | None, side: int
    ) -> None:
        """Packs a panel in squares, which may spill past the last term but not the last column."""
        contraction, load = self.contraction, self.contraction.panel_load
        assert load is not None
        scalars, last, start, stop = self.blocks.add_outer_terms(scalars)
        column, term = variable(f"{contraction.columns}.packed"), variable(f"{last}.packed")
        position = {contraction.columns: first + column, last: start + term}
        when = tuple(substitute(each, position) for each in load.when)
        when += () if remaining is None else (remaining - 1 - column,)
        loops = (column, width), (term, stop - start)
        nest = loop.Nest.make(loops=loops, vector=term, transposed=column)
        at, group = substitute(load.at, position), contraction.group
        read = loop.Load.make([load.buffer], [load.result.type], at=at, when=when)
        place = substitute(self.blocks.term, position) * contraction.lanes + column
        nest.body.add_ops([read, loop.Store.make([read.result, self.local], at=place * group)])
        bits = math.gcd(contraction.lanes, side) * group * max(contraction.panel_type.bits, 8)
        emit_packing(nest, scalars, bits, group)
        nest.erase()
