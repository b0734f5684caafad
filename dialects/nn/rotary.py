"""Rotary position embeddings, which turn pairs of a head's elements by their position's angles."""

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.moves import narrowed, replaced


def rotated(x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool = False) -> Tensor:
    """Turns a pair of x's last axis for each angle, and leaves any further elements as they are.

    A pair is two neighbours if `interleaved`, and else one element from each half of those turned.
    """
    count, axis = cosines.shape[-1], -1 if interleaved else -2

    def paired(each: Tensor, size: int) -> Tensor:
        pair = (count, size) if interleaved else (size, count)
        return each.widen().reshape(replaced(each.shape, -1, *pair))

    turned = narrowed(x, -1, 0, 2 * count)
    pairs, sines = paired(turned, 2), paired(sines, 1)
    sines = select(pairs.positions(axis, I64).equals(0), -sines, sines)
    pairs = pairs * paired(cosines, 1) + narrowed(pairs, axis, 1, 2, -1) * sines
    turned = pairs.reshape(turned.shape).cast(x.dtype)
    if turned.shape == x.shape:
        return turned
    return turned.apply(
        Concat, narrowed(x, -1, 2 * count, x.shape[-1] - 2 * count), axis=x.rank - 1
    )
