"""Sorted rows, and the elements of given ranks. NaN comes last.

Elements become unsigned *words* that `graph.sort` puts in the wanted order, and come back from
them unchanged. The word 0 is the last, so it pads a row.
"""

from collections.abc import Iterator, Sequence

from fusec.dialects import dtypes
from fusec.dialects.dtypes import I32, I64, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import concrete, require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import narrowed, picked
from fusec.dialects.graph.sorting import Sort, sign_flipped, total_keys
from fusec.dialects.index import maximum, round_up
from fusec.dialects.op import any_number
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.target import VECTOR_BITS, target_of
from fusec.dialects.tensors import Spec, broadcast_shapes

LONGEST_UNROLLED_ROW = 32
"""The longest row whose network is spelt out in elementwise ops, and so runs across the rows."""


def word_type(dtype: DType) -> DType:
    return dtypes.BY_NAME[f"ui{max(dtype.bits, 32)}"]


def _words(x: Tensor) -> Tensor:
    keys = total_keys(x.widen()) if x.dtype.is_float else x.cast(I32) if x.dtype.bits < 32 else x
    return (keys ^ keys.dtype.limits[1]).cast(word_type(x.dtype))


def _elements(words: Tensor, dtype: DType) -> Tensor:
    is_unsigned = dtype is words.dtype
    keys = words if is_unsigned else words.cast(I64 if words.dtype.bits == 64 else I32)
    keys ^= keys.dtype.limits[1]
    return (sign_flipped(keys).bitcast(dtype.working) if dtype.is_float else keys).cast(dtype)


def _sorted_words(x: Tensor) -> Tensor:
    """Returns the sorted words, padded to whole vectors. Even an empty row has one."""
    words, length = _words(x), x.shape[-1]
    least = length if is_nonnegative(length - 1, {}) else maximum(length, 1)
    padded = round_up(least, max(VECTOR_BITS) // words.dtype.bits)
    return words.pad_last(padded - length, 0).apply(Sort)


def merge_exchange(length: int) -> Iterator[tuple[int, int]]:
    """Yields the comparators of Batcher's merge exchange, which suits any length."""
    top = 1 << (length - 1).bit_length() >> 1
    for bit in (top >> shift for shift in range(top.bit_length())):
        wanted, distance, span = 0, bit, top
        while distance:
            yield from ((i, i + distance) for i in range(length - distance) if i & bit == wanted)
            wanted, distance, span = bit, span - bit, span >> 1


def is_unrolled(x: Spec) -> bool:
    return isinstance(x.shape[-1], int) and x.shape[-1] <= LONGEST_UNROLLED_ROW


def _require_rows(x: Spec) -> None:
    require_kind(ew.ANY, x)
    if x.rank == 0:
        raise FusecError(f"takes rows, got {x}")


class Ordering(Composite):
    @property
    def holds_control_flow(self) -> bool:
        return target_of(self).is_gpu  # There a sort is a loop.


class Sorted(Ordering):
    """Each row in increasing order, with NaN last. 0.0 and -0.0 come in any order."""

    name = "graph.sorted"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _require_rows(operands[0])
        return operands

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        if x.spec.size == 0 or x.shape[-1] == 1:
            return [x]
        return [_elements(narrowed(_sorted_words(x), x.rank - 1, 0, x.shape[-1]), x.dtype)]


class OrderStatistics(Ordering):
    """`(x, ranks...)`: for each `i64` rank, the element at that position of the sorted row.

    Each tensor of ranks broadcasts with the axes of x but the last. A rank outside its row gives
    some value of the type.
    """

    name = "graph.order_statistics"
    arity = any_number(2)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, *ranks = operands
        _require_rows(x)
        require_kind("i", Spec((), I64), *ranks)
        return [Spec(broadcast_shapes(x.shape[:-1], each.shape), x.dtype) for each in ranks]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, *ranks = operands
        specs = self.infer(*(each.spec for each in operands))
        if x.spec.size == 0:
            return [x.builder.fill(0, x.dtype, each.shape) for each in specs]
        if is_unrolled(x.spec):
            found = _by_network(x, concrete(x.shape[-1:])[0], ranks)
        else:
            words, last = _sorted_words(x), x.rank - 1
            rows = [x.builder.iota(x.shape[axis]).along(axis, last) for axis in range(last)]
            found = [words.apply(Gather, *rows, each, clamp=True) for each in ranks]
        pairs = zip(found, specs, strict=True)
        return [_elements(each, x.dtype).broadcast_to(spec.shape) for each, spec in pairs]


def _by_network(x: Tensor, length: int, ranks: Sequence[Tensor]) -> list[Tensor]:
    """Returns the words of the ranks. Constant ranks leave only the comparators that they need."""
    words = _words(x)
    wires = [picked(words, x.rank - 1, at) for at in range(length)]
    for i, j in merge_exchange(length):
        wires[i], wires[j] = (wires[i].apply(op, wires[j]) for op in (ew.Maximum, ew.Minimum))
    found = [wires[0]] * len(ranks)
    for at, wire in enumerate(wires[1:], 1):
        found = [select(rank.equals(at), wire, y) for rank, y in zip(ranks, found, strict=True)]
    return found


OPS = (Sorted, OrderStatistics)
