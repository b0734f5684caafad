"""Finds transposed accesses: loads that stride along a nest's last loop, as in `a + b.T`."""

from collections.abc import Mapping

from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, coefficient

SHORTEST_TRANSPOSED = 8


def transposed_loads(
    nest: loop.Nest, extents: Mapping[str, Index], *, irregular: bool = False
) -> dict[loop.Load, str]:
    """Returns the loop of `extents` along which each transposed load is contiguous.

    With `irregular`, a load counts too if it has no single stride along the last loop.
    """
    if not nest.loops or (last := list(nest.extents)[-1]) not in extents:
        return {}
    gathered = nest.gathered
    long = [name for name, extent in extents.items() if estimate(extent) >= SHORTEST_TRANSPOSED]
    found: dict[loop.Load, str] = {}
    for op in nest.body.ops:
        if (
            isinstance(op, loop.Load)
            and not any(each.names & gathered for each in op.expressions())
            and last in long
        ):
            step = coefficient(op.at, last)
            if irregular if step is None else abs(estimate(step)) > 1:
                found.update((op, name) for name in long if coefficient(op.at, name) == 1)
    return found
