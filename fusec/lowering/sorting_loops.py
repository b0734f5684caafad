"""The loops of a bitonic sort in place, with several layers in each pass.

A *block* of eight vectors is sorted in registers. Sorted runs are then merged in pairs. Each pass
of a merge loads eight vectors that lie far apart, and takes them through three layers. A last pass
finishes each block. Passes go depth first, so all but the widest stay in the first-level cache.

    run of 512:   mirror, 128, 64  |  32, 16, 8, 4, 2, 1
    run of 1024:  mirror, 256, 128 |  64, 32, 16  |  32, 16, 8, 4, 2, 1

A layer that is repeated changes nothing, so every pass can have three. Elements past the end of a
row are read as zeros, which stay there. So the length need not be a power of two.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from fusec.costs import CostModel, power_of_two_within
from fusec.dialects import loop
from fusec.dialects.dtypes import F64, I64, DType
from fusec.dialects.graph.ordering import word_type
from fusec.dialects.index import Index, exact_quotient, minimum, variable
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type
from fusec.dialects.target import L1
from fusec.lowering.loop_nests import name_value, value_of
from fusec.lowering.sorting_network import Network, merging_layers, sorting_layers

LAYERS = 3
"""The layers in a pass. Eight vectors and their temporaries fit the registers of any target."""
RADIX = 1 << LAYERS


class _Code:
    """Builds loops whose bounds need shifts and masks, which index expressions lack."""

    def __init__(self, scalars: ScalarBuilder, numbers: Iterator[int]) -> None:
        self.scalars, self.numbers = scalars, numbers

    def value(self, index: Index) -> Scalar:
        return value_of(self.scalars, index)

    def named(self, value: Scalar) -> Index:
        return name_value(value, f"v.{next(self.numbers)}")

    def power(self, exponent: Index) -> Index:
        return self.named(self.value(1) << self.value(exponent))

    def rounded_down(self, index: Index, power: Index) -> Index:
        return self.named(self.value(index) & self.value(-power))

    def bit_length(self, index: Index) -> Index:
        """Returns the bits of a positive number, from its exponent as a float."""
        return self.named(self.value(index).cast(F64).bitcast(I64) >> 52) - 1022

    def repeat(self, start: Index, stop: Index, step: Index = 1) -> tuple["_Code", Index]:
        var = variable(f"v.{next(self.numbers)}")
        return self._inside(loop.For.make(var=var, start=start, stop=stop, step=step)), var

    def when(self, margin: Index) -> "_Code":
        return self._inside(loop.If.make(when=(margin,)))

    def _inside(self, op: loop.Scope) -> "_Code":
        return _Code(ScalarBuilder(self.scalars.insert(op).body), self.numbers)


def _bits(power: int) -> int:
    return power.bit_length() - 1


def words_of(kernel: loop.Kernel) -> DType:
    """Returns the type that a sorting kernel compares. Its buffer's type has no sign."""
    dtype = loop.element_of(kernel.body.args[0])
    return dtype if dtype.is_float else word_type(dtype)


def tile_words(costs: CostModel, word: DType) -> int:
    """Returns the words that stay in the first-level cache, and at least a block."""
    fitting = power_of_two_within(costs.capacity(L1) * 8 / word.bits)
    return max(fitting, RADIX * costs.target.lanes(word.bits))


def word_operations(costs: CostModel, word: DType) -> int:
    """Returns the operations to sort a word of a tile: two on its width in each layer."""
    return word.bits // 16 * len(sorting_layers(_bits(tile_words(costs, word))))


class Sorter:
    """Fills a kernel whose buffer has a row of `length` words from `at` on.

    The row is cut into `pieces`, a power of two, of which a task works on the one numbered `piece`.
    """

    def __init__(
        self,
        kernel: loop.Kernel,
        costs: CostModel,
        lanes: int,
        at: Index,
        length: Index,
        piece: Index = 0,
        pieces: Index = 1,
    ) -> None:
        self.kernel, self.at, self.length = kernel, at, length
        self.piece, self.pieces = piece, pieces
        self.word = words_of(kernel)
        self.lanes, self.block, self.tile = lanes, RADIX * lanes, tile_words(costs, self.word)
        self.code = _Code(ScalarBuilder(kernel.body), count())

    def _network(
        self, code: _Code, starts: Sequence[Index], masks: Sequence[int], any_order: bool = False
    ) -> None:
        """Takes the vectors at these places of the row through some layers."""
        scalars, (buffer,) = code.scalars, self.kernel.body.args
        is_ragged = exact_quotient(self.length, self.lanes) is None
        lane = loop.LANE if self.lanes > 1 else 0
        places: list[dict[str, Any]] = [
            {
                "at": self.at + start + lane,
                "when": (self.length - 1 - start - is_ragged * lane,),
            }
            for start in starts
        ]
        type_ = value_type(self.word, self.lanes)
        loads = (scalars.insert(loop.Load.make([buffer], [type_], **x)) for x in places)
        network = Network([scalars.wrap(x.result, self.word) for x in loads], any_order)
        for mask in masks:
            network.compare(mask)
        for vector, place in zip(network.results(), places, strict=True):
            # A whole vector is skipped by a branch, as a masked store is slow on some targets.
            inside = scalars if is_ragged else code.when(place.pop("when")[0]).scalars
            inside.insert(loop.Store.make([vector.value, buffer], **place))

    def _sort_vectors(self, code: _Code, first: Index, words: int) -> None:
        starts = [first + at for at in range(0, words, self.lanes)]
        self._network(code, starts, sorting_layers(_bits(words)), any_order=True)

    def _pass(
        self, code: _Code, first: Index, span: Index, columns: tuple[Index, Index], mirrors: bool
    ) -> None:
        """Emits the first three layers that merge a run, for some columns of its eighths."""
        code, column = code.repeat(*columns, self.lanes)
        eighth = span // RADIX
        upper = eighth - self.lanes - column if mirrors else column
        starts = [first + n * eighth + (upper if 2 * n >= RADIX else column) for n in range(RADIX)]
        self._network(code, starts, merging_layers(_bits(self.block), mirrors)[:LAYERS])

    def _passes(self, code: _Code, first: Index, stop: Index, span: Index, mirrors: bool) -> None:
        code, run = code.repeat(first, stop, span)
        self._pass(code, run, span, (0, span // RADIX), mirrors)

    def _finish(self, code: _Code, first: Index, stop: Index, bits: Index) -> None:
        """Sorts the bitonic runs of 2^bits words in a range."""
        code, tile = code.repeat(first, stop, self.tile)
        end = minimum(tile + self.tile, stop)
        each, done = code.repeat(0, bits - _bits(self.block), LAYERS)
        span = each.power(bits - done)
        self._passes(each.when(each.rounded_down(tile, span) - tile), tile, end, span, False)
        code, block = code.repeat(tile, end, self.block)
        starts = [block + at for at in range(0, self.block, self.lanes)]
        self._network(code, starts, merging_layers(_bits(self.block)))

    def _piece(self, code: _Code) -> tuple[Index, Index, Index]:
        """Returns the start and end of the task's piece, and the bits of a whole piece's length."""
        bits = code.bit_length(2 * self.length - 1) - code.bit_length(self.pieces)
        size = code.power(bits)
        return self.piece * size, minimum((self.piece + 1) * size, self.length), bits

    def sort_pieces(self) -> None:
        """Emits the sort of the task's piece. A short row has a smaller network of its own."""
        if isinstance(self.length, int) and self.length <= self.block:
            words = max(1 << (self.length - 1).bit_length(), 2 * self.lanes)
            self._sort_vectors(self.code, 0, words)
            return
        short = 2 * self.lanes
        self._sort_vectors(self.code.when(short - self.length), 0, short)
        code = self.code.when(self.length - short - 1)
        first, stop, bits = self._piece(code)
        code, tile = code.repeat(first, stop, self.tile)
        end = minimum(tile + self.tile, stop)
        self._sort_vectors(*code.repeat(tile, end, self.block), self.block)
        # A run is merged once its last tile has been reached, unless its upper half is empty.
        code, level = code.repeat(_bits(self.block) + 1, bits + 1)
        span = code.power(level)
        start = code.rounded_down(tile, span)
        code = code.when(end - minimum(start + span, stop))
        end = minimum(end, code.rounded_down(end + span // 2 - 1, span))
        self._passes(code, start, end, span, True)
        self._finish(code, start, end, level - LAYERS)

    def start_merges(self, level: Index) -> None:
        """Emits one task's share of the first pass that merges 2^`level` pieces."""
        code = self.code
        start, _, bits = self._piece(code)
        span, share = code.power(bits + level), code.power(bits - LAYERS)
        first = code.rounded_down(start, span)
        column = (start - first) // RADIX
        self._pass(code, first, span, (column, column + share), True)

    def finish_merges(self, level: Index) -> None:
        """Emits the rest of that merge, for the task's piece."""
        first, stop, bits = self._piece(self.code)
        self._finish(self.code, first, stop, bits + level - LAYERS)
