"""Finds the operands that lie across a nest's last loop, as one side of `a + b.T` must."""

from collections.abc import Mapping

from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, coefficient

SHORTEST_TURNED = 8


def crosswise_loads(nest: loop.Nest, extents: Mapping[str, Index]) -> dict[loop.Load, str]:
    """Each load that is contiguous along one of `extents` but not the last loop, and which."""
    if not nest.loops or (last := list(nest.extents)[-1]) not in extents:
        return {}
    gathered = nest.gathered
    long = [name for name, extent in extents.items() if estimate(extent) >= SHORTEST_TURNED]
    found: dict[loop.Load, str] = {}
    for op in nest.body.ops:
        if (
            isinstance(op, loop.Load)
            and not any(each.names & gathered for each in op.expressions())
            and last in long
        ):
            step = coefficient(op.at, last)
            if step is not None and abs(estimate(step)) > 1:
                found.update((op, name) for name in long if coefficient(op.at, name) == 1)
    return found
