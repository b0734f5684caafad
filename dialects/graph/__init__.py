"""The `graph` dialect: primitives on tensors, and array functions made of them."""

from xdsl.ir import Dialect

from fusec.dialects.graph import (
    accumulations,
    composites,
    contraction,
    elementwise,
    movement,
    parameters,
    reductions,
    selection,
    sources,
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
        *movement.OPS,
        *windows.OPS,
        *reductions.OPS,
        *contraction.OPS,
        *accumulations.OPS,
        *storage.OPS,
        *composites.OPS,
        *selection.OPS,
    ],
    [DimsAttr, LiteralAttr],
)
