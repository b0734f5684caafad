"""Builds loops in a kernel, and numbers their iterations."""

from fusec.dialects import loop
from fusec.dialects.index import Index, dot, variable
from fusec.dialects.ranges import Extents
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import dense_strides


def add_loop(scalars: ScalarBuilder, name: str, stop: Index, start: Index = 0) -> ScalarBuilder:
    """Inserts a loop, and returns a builder for its body."""
    op = loop.For.make(var=variable(name), start=start, stop=stop)
    return ScalarBuilder(scalars.insert(op).body)


def add_loops(scalars: ScalarBuilder, extents: Extents) -> ScalarBuilder:
    """Inserts nested loops, and returns a builder for the innermost body."""
    for name, extent in extents.items():
        scalars = add_loop(scalars, name, extent)
    return scalars


def iteration_number(extents: Extents) -> Index:
    """Returns the row-major number of an iteration of these loops."""
    return dot(map(variable, extents), dense_strides(tuple(extents.values())))
