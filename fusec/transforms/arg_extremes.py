"""Finds where a long row's extreme lies in one pass over it, where the decomposition takes two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import ArgExtreme, fastest_axis
from fusec.dialects.graph.movement import Concat, Gather
from fusec.dialects.index import Index, names
from fusec.transforms.patterns import Identity, Pattern, PatternPass

BLOCKS, SHORTEST_BLOCKED = 64, 8192


def _stretch(x: Tensor, start: Index, length: Index) -> Tensor:
    return x.slice((*[0] * (x.rank - 1), start), (*x.shape[:-1], length))


class SearchOneBlock(Identity[ArgExtreme]):
    """argmax(x) lies in the first block that has the greatest maximum, or after the last block."""

    root = ArgExtreme

    def equivalent(self, op: ArgExtreme, *operands: Tensor) -> Tensor | None:
        (x,), axes, count = operands, op.reduced_axes, op.count
        sizes, rows = Sizes(function_around(op)), x.shape[: x.rank - len(axes)]
        if axes != tuple(range(len(rows), x.rank)) or fastest_axis(x.value) != x.rank - 1:
            return None
        if 0 in rows or sizes.hinted(count) is None or not sizes.at_least(count, SHORTEST_BLOCKED):
            return None
        x, length = x.reshape((*rows, count)), count // BLOCKS
        blocks = _stretch(x, 0, BLOCKS * length).reshape((*rows, BLOCKS, length))
        best = blocks.reduce(op.extreme, [-1], False).reduce(type(op), [-1], False)
        candidates = blocks.apply(
            Gather, *(best.positions(axis, I64) for axis in range(best.rank)), best, clamp=True
        )
        candidates = candidates.apply(Concat, _stretch(x, count - BLOCKS, BLOCKS), axis=len(rows))
        found = candidates.reduce(type(op), [-1], False)
        start = select(found < length, best * length, count - BLOCKS - length)
        return (start + found).reshape(op.spec.shape)


class NarrowPositions(Identity[ArgExtreme]):
    """Searches with 32-bit positions, if the hint for a symbolic length allows it."""

    root = ArgExtreme

    def equivalent(self, op: ArgExtreme, *operands: Tensor) -> Tensor | None:
        is_short = names(op.count) and Sizes(function_around(op)).at_most(op.count, (1 << 31) - 1)
        return op.search(operands[0], I32) if is_short else None


@dataclass(frozen=True)
class BlockArgExtremes(PatternPass):
    """Makes `argmax` and `argmin` of long rows search only the block that holds the answer."""

    name = "block-arg-extremes"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [SearchOneBlock(), NarrowPositions()]
