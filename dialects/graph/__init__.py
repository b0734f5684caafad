"""The `graph` dialect: primitives on tensors, and array functions made of them."""

from xdsl.ir import Dialect

from fusec.dialects.graph import composites, elementwise, movement, reductions, sources, storage
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.tensors import DimsAttr

GRAPH = Dialect(
    "graph",
    [
        *sources.OPS,
        *elementwise.OPS,
        *movement.OPS,
        *reductions.OPS,
        *storage.OPS,
        *composites.OPS,
    ],
    [DimsAttr, LiteralAttr],
)
