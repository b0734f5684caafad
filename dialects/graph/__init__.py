"""The `graph` dialect: primitives on tensors, and array functions made of them."""

from xdsl.ir import Dialect

from fusec.dialects.graph import (
    accumulations,
    blockwise,
    compaction,
    complex,
    composites,
    contraction,
    control,
    elementwise,
    movement,
    noise,  # noqa: F401  It registers a host function that saved models call.
    ordering,
    parameters,
    reductions,
    scalar_calls,
    scatters,
    selection,
    sorting,
    sources,
    special,
    storage,
    windows,
)
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.tensors import DimsAttr

GRAPH = Dialect(
    "graph",
    [
        *sources.OPS,
        *parameters.OPS,
        *elementwise.OPS,
        *special.OPS,
        *scalar_calls.OPS,
        *complex.OPS,
        *blockwise.OPS,
        *movement.OPS,
        *windows.OPS,
        *reductions.OPS,
        *contraction.OPS,
        *accumulations.OPS,
        *storage.OPS,
        *composites.OPS,
        *sorting.OPS,
        *ordering.OPS,
        *selection.OPS,
        *scatters.OPS,
        *compaction.OPS,
        *control.OPS,
    ],
    [DimsAttr, LiteralAttr],
)
