"""Bitonic networks over the elements of a few vectors, which stay in registers.

Each element is a *wire*, numbered in the order of memory. A *layer* compares every wire `w` with
`w ^ mask`, and leaves the greater element on the lower of the two. Some bits of a wire's number
select its lane, and the others its vector. A layer is a maximum and a minimum of whole vectors if
the top bit of its mask selects the vector. If that bit selects the lane, it first trades places
with one that does not, at the cost of one shuffle for each vector.
"""

from collections.abc import Iterable, Sequence

from fusec.dialects.scalar import Scalar, where
from fusec.lowering.lanes import shuffle


def merging_layers(bits: int, is_mirrored: bool = False) -> list[int]:
    """Returns the masks that sort a bitonic run of 2^bits wires, or if mirrored two sorted runs."""
    masks = [1 << bit for bit in reversed(range(bits))]
    return [(1 << bits) - 1, *masks[1:]] if is_mirrored else masks


def sorting_layers(bits: int) -> list[int]:
    """Returns the masks that sort 2^bits wires."""
    return [mask for run in range(bits) for mask in merging_layers(run + 1, is_mirrored=True)]


def _numbers(bits: Sequence[int]) -> list[int]:
    """Returns every number that has only these bits, with the first bit changing fastest."""
    count = 1 << len(bits)
    return [sum((n >> place & 1) << bit for place, bit in enumerate(bits)) for n in range(count)]


class Network:
    """Follows the wires through the layers. There are at least two vectors.

    With `any_order`, the elements may enter on any wires, as they may for a whole sort. The first
    layers then need no shuffles.
    """

    def __init__(self, vectors: Sequence[Scalar], any_order: bool = False) -> None:
        self.lanes = vectors[0].lanes
        across, along = (n.bit_length() - 1 for n in (self.lanes, len(vectors)))
        self.bits = [*range(across + along)]
        self.lane_bits = self.bits[along:] if any_order else self.bits[:across]
        self.places: dict[int, tuple[Scalar, int]] = {}
        for vector, wires in zip(vectors, self._vectors(), strict=True):
            self._put(wires, vector)

    def _vectors(self) -> list[list[int]]:
        """Returns the wires of each vector."""
        firsts = _numbers([bit for bit in self.bits if bit not in self.lane_bits])
        return [[first | lane for lane in _numbers(self.lane_bits)] for first in firsts]

    def _put(self, wires: Iterable[int], vector: Scalar) -> None:
        self.places.update({wire: (vector, lane) for lane, wire in enumerate(wires)})

    def _take(self, wires: Iterable[int]) -> Scalar:
        """Returns a vector of these wires, which lie in at most two."""
        places = [self.places[wire] for wire in wires]
        sources = list(dict.fromkeys(vector for vector, _ in places))
        picks = [sources.index(vector) * self.lanes + lane for vector, lane in places]
        assert len(sources) <= 2
        is_ready = picks == [*range(self.lanes)]
        return sources[0] if is_ready else shuffle(sources[0], sources[-1], picks)

    def compare(self, mask: int) -> None:
        """Adds one layer."""
        top = mask.bit_length() - 1
        if top in self.lane_bits:
            # Layers go from high bits to low, so this leaves the wires nearly in memory's order.
            traded = min(set(self.bits) - set(self.lane_bits))
            self.lane_bits[self.lane_bits.index(top)] = traded
        lower = [wires for wires in self._vectors() if not wires[0] >> top & 1]
        for wires in lower:
            partners = [wire ^ mask for wire in wires]
            a, b = self._take(wires), self._take(partners)
            self._put(wires, where(a > b, a, b))
            self._put(partners, where(a < b, a, b))

    def results(self) -> list[Scalar]:
        """Returns the vectors, with the wires in order."""
        self.lane_bits = self.bits[: len(self.lane_bits)]
        return [*map(self._take, self._vectors())]
