"""The `graph` dialect: primitives on tensors, and array functions made of them."""

from xdsl.ir import Dialect

from fusec.dialects.graph import (
    accumulations,
    composites,
    elementwise,
    movement,
    reductions,
    selection,
    sources,
    storage,
)
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.tensors import DimsAttr

GRAPH = Dialect(
    "graph",
    [
        *sources.OPS,
        *elementwise.OPS,
        *movement.OPS,
        *reductions.OPS,
        *accumulations.OPS,
        *storage.OPS,
        *composites.OPS,
        *selection.OPS,
    ],
    [DimsAttr, LiteralAttr],
)
