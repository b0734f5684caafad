"""Sorting along a last axis of any length.

An element's key and its position are packed into one *word*, so words have no ties, and their order
is that of a stable sort. A word is a positive f64, since every processor can take the greater of
two vectors of those in one instruction.

    0 | 32 bits of key, plus an offset that makes the float normal | 30 bits of position, inverted
"""

from collections.abc import Callable, Sequence

import numpy as np

from fusec.dialects import dtypes
from fusec.dialects.dtypes import F64, I32, I64, U32, U64, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.index import Index, round_up
from fusec.dialects.target import VECTOR_BITS
from fusec.dialects.tensors import Spec

POSITION_BITS = 30
LONGEST_ROW = (1 << POSITION_BITS) - 1
WHOLE_VECTOR = max(VECTOR_BITS) // F64.bits
"""Rows of words are padded to a multiple of this, so that no load or store needs a mask."""
_LEAST_NORMAL = 1 << 52


class Sort(GraphOp):
    """Each row of `ui32`, `ui64` or `f64` in decreasing order. It is beneath every other sort.

    Floats must be positive or +0. A row with a negative number or NaN is unspecified.
    """

    name = "graph.sort"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if operands[0].dtype not in (U32, U64, F64) or operands[0].rank == 0:
            raise FusecError(f"takes rows of ui32, ui64 or f64, got {operands[0]}")
        return operands

    def evaluate(self, *operands: Array) -> Array:
        return np.sort(operands[0])[..., ::-1].copy()


def sign_flipped(bits: Tensor) -> Tensor:
    """Turns a float's sign and magnitude into two's complement, or back."""
    return select(bits < 0, bits ^ bits.dtype.limits[1], bits)


def total_keys(x: Tensor) -> Tensor:
    """Returns integers in the order of the floats, with -0.0 before 0.0, and NaN last."""
    signed = dtypes.BY_NAME[f"i{x.dtype.bits}"]
    return select(x.apply(ew.IsNan), signed.limits[1], sign_flipped(x.bitcast(signed)))


def ordered_keys(x: Tensor) -> Tensor:
    """Returns integers that compare as the elements do.

    Zeros are equal, and NaN is the greatest.
    """
    return total_keys(x.widen() + 0.0) if x.dtype.is_float else x


def along_rows(table: Tensor, positions: Tensor) -> Tensor:
    """Returns the elements at these positions of the last axis, which must be in range."""
    rows = [table.positions(axis, I64) for axis in range(table.rank - 1)]
    return table.apply(Gather, *rows, positions, clamp=True)


def _by_words(keys: Tensor, positions: Tensor, k: Index) -> Tensor:
    """Returns the positions of the k greatest keys, which have at most 32 bits."""
    offset = _LEAST_NORMAL - (int(keys.dtype.limits[0]) << POSITION_BITS) + LONGEST_ROW
    words = (keys.cast(I64) << POSITION_BITS) + offset - positions.cast(I64)
    length = keys.shape[-1]
    padded = words.bitcast(F64).pad_last(round_up(length, WHOLE_VECTOR) - length, 0)
    best = narrowed(padded.apply(Sort), keys.rank - 1, 0, k)
    return (~best.bitcast(I64) & LONGEST_ROW).cast(I32)


def sorted_positions(
    keys: Tensor, positions: Tensor, k: Index, keys_at: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns the positions of the k greatest keys. `keys_at` gives the keys at any positions.

    Keys of 64 bits are sorted by their low halves, and then by their high ones.
    """
    if keys.dtype.bits <= 32:
        return _by_words(keys, positions, k)
    order = _by_words(keys.cast(U32), positions, keys.shape[-1])
    high = (keys_at(order) >> 32).cast(U32 if keys.dtype.kind == "u" else I32)
    return along_rows(order, _by_words(high, high.positions(-1, I32), k))


OPS = (Sort,)
