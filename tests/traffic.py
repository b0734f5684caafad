"""Counts the bytes that a graph's kernels load and store, from its loop nests."""

import math
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec.dialects import host, loop
from fusec.dialects.index import evaluate
from fusec.lowering.calls import kernels
from fusec.pipelines import Fuse, LowerToLoops


class Traffic(NamedTuple):
    loaded: int
    stored: int


def traffic(function, sizes):
    """Lowers a function that has no control flow, and counts for one call at these sizes."""
    module, moved = ModuleOp([function.clone()]), {loop.Load: 0, loop.Store: 0}
    for step in (Fuse(), LowerToLoops()):
        step.apply(Context(), module)
    by_name = kernels(module)
    for call in (op for op in module.walk() if isinstance(op, host.Call)):
        kernel = by_name[call.kernel]
        given = {str(x): evaluate(n, sizes) for x, n in zip(kernel.sizes, call.sizes, strict=True)}
        for nest in kernel.nests():
            count = math.prod(evaluate(extent, given) for extent in nest.extents.values())
            for op in nest.body.ops:
                if type(op) in moved and not op.is_local:
                    moved[type(op)] += count * loop.element_of(op.buffer).numpy.itemsize
    return Traffic(moved[loop.Load], moved[loop.Store])
