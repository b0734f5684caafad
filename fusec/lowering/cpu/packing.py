"""Lays a contraction's second operand out in the order in which it is read.

That is a panel of columns at a time, each as wide as a tile of registers. Weights are packed once,
here. Anything else is packed on each call, by a copy that is scheduled like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec.dialects.function import estimate, functions
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import ceildiv, round_up
from fusec.lowering.cpu.machine import host_vector_bits, register_count
from fusec.lowering.prepare import decompose_in_regions
from fusec.transforms.constants import folded, is_constant
from fusec.transforms.contractions import ChooseContractions, sizes_around
from fusec.transforms.patterns import Identity, Pattern, PatternPass

WIDEST_PANEL = 64
SLOWNESS = {1: 1.5, 2: 1.1}
"""Of tiles this few vectors wide, which load more for each product."""


class PackColumns(Identity[Contract]):
    root = Contract

    def __init__(self, vector_bits: int) -> None:
        self.vector_bits = vector_bits

    def _lanes(self, op: Contract) -> int:
        each = self.vector_bits // max(op.spec.dtype.bits, 32)
        most = min(register_count(self.vector_bits) // 8, WIDEST_PANEL // each)
        columns = op.size_along(op.long_axes[-1:])
        if isinstance(columns, int):
            counts = range(most, 0, -1)
            return each * min(
                counts, key=lambda n: estimate(round_up(columns, n * each)) * SLOWNESS.get(n, 1)
            )
        sizes = sizes_around(op)
        return each * next((n for n in (1, 2) if sizes.at_most(columns, n * each)), most)

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None:
            return None
        (a, b, *is_wanted), lanes, axis = operands, self._lanes(op), op.long_axes[-1]
        columns, panels = b.shape[axis], ceildiv(b.shape[axis], lanes)
        order = [each for each in range(b.rank) if each != axis and each not in op.reduced_axes]
        outer = len(order)
        order += [*op.reduced_axes, axis]
        rows = b.transpose(order).pad_last(panels * lanes - columns, 0)
        turn = [*range(outer), b.rank - 1, *range(outer, b.rank - 1), b.rank]
        packed = rows.reshape((*rows.shape[:-1], panels, lanes)).transpose(turn)
        if is_constant(packed.value):
            packed = folded(packed)
        else:
            packed = packed.apply(Copy, order=tuple(range(packed.rank)))
        rows = packed.transpose(_inverse(turn)).reshape(rows.shape)
        b = rows.slice([0] * b.rank, (*rows.shape[:-1], columns)).transpose(_inverse(order))
        return a.apply(Contract, b, *is_wanted, axes=op.axes, lanes=lanes)


def _inverse(permutation: list[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]


@dataclass(frozen=True)
class CpuPack(PatternPass):
    """Packs contractions' operands for registers of `vector-bits`, by default the host's."""

    name = "cpu-pack"
    vector_bits: int | None = None

    def patterns(self) -> Sequence[Pattern[Any]]:
        bits = self.vector_bits or host_vector_bits()
        return [*ChooseContractions().patterns(), PackColumns(bits)]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            decompose_in_regions(function)
        if any(isinstance(each, Contract) for each in op.walk()):
            super().apply(ctx, op)
