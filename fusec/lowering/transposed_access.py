"""Finds transposed accesses: those that stride along a nest's last loop, as in `a + b.T`."""

from collections.abc import Mapping

from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, coefficient

SHORTEST_TRANSPOSED = 8


def runs_along(op: loop.Load | loop.Store, name: str) -> bool:
    """Returns whether the access is contiguous along the loop, or loads one part of each pair."""
    step = coefficient(op.at, name)
    return step == 1 or (step == 2 and isinstance(op, loop.Load))


def transposed_moves(nest: loop.Nest, extents: Mapping[str, Index]) -> dict[loop.Access, str]:
    """Returns the loop of `extents` along which each transposed load or store is contiguous.

    One that has no single stride along the last loop counts too.
    """
    if not nest.loops or (last := list(nest.extents)[-1]) not in extents:
        return {}
    gathered = nest.gathered
    long = [name for name, extent in extents.items() if estimate(extent) >= SHORTEST_TRANSPOSED]
    found: dict[loop.Access, str] = {}
    for op in nest.body.ops:
        if (
            isinstance(op, loop.Load | loop.Store)
            and not any(each.names & gathered for each in op.expressions())
            and last in long
        ):
            step = coefficient(op.at, last)
            if step is None or abs(estimate(step)) > 1:
                others = (name for name in long if name != last and runs_along(op, name))
                for name in sorted(others, key=lambda name: coefficient(op.at, name) == 1):
                    found[op] = name
    return found


def transposed_loads(nest: loop.Nest, extents: Mapping[str, Index]) -> dict[loop.Load, str]:
    """Returns those of the `transposed_moves` that are loads with a single stride."""
    return {
        op: name
        for op, name in transposed_moves(nest, extents).items()
        if isinstance(op, loop.Load) and coefficient(op.at, list(nest.extents)[-1]) is not None
    }
