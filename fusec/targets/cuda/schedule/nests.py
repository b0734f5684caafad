"""Analyses of nests that both passes of the GPU schedule use."""

from collections.abc import Collection, Iterable, Sequence

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, names, product


def inner_loops(nest: loop.Nest, grid: Collection[str]) -> dict[str, Index]:
    return {name: extent for name, extent in nest.extents.items() if name not in grid}


def largest(nests: Iterable[loop.Nest]) -> loop.Nest:
    return max(nests, key=lambda nest: estimate(product(nest.extents.values())))


def is_columnar(nest: loop.Nest, grid: Collection[str]) -> bool:
    """Returns whether neighbours in memory belong to different points of the grid."""
    return not nest.loops or list(nest.extents)[-1] in grid


def combining_ops(nest: loop.Nest) -> Sequence[loop.Combining]:
    return [op for op in nest.body.ops if isinstance(op, loop.Combining)]


def combined_loops(nest: loop.Nest, grid: Collection[str]) -> set[str]:
    """Returns the loops that the nest's reductions, scans and scatters run along."""
    for op in combining_ops(nest):
        return nest.extents.keys() - names(op.at) - set(grid if op.is_local else ())
    return set() if nest.serial is None else {nest.serial.text}


def item_bytes(buffer: SSAValue) -> int:
    return max(loop.element_of(buffer).bits // 8, 1)
