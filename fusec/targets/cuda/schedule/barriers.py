"""Places the barriers that let a block's threads exchange values through memory."""

from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop, simt


def place_barriers(
    block: Block, phases: Mapping[Operation, int], repeats: bool, is_cluster: bool
) -> None:
    """Inserts barriers in `block`, which does the work of some points. Each op in it has a phase.

    Within a phase no thread touches what another writes. A write and a load of one buffer in
    different phases need a barrier between them. So does a local, if the block `repeats` for other
    points. A cluster's blocks end together, since each may be reading another's locals.
    """
    touched: dict[tuple[SSAValue, bool], int] = {}
    for op in list(block.ops):
        if isinstance(op, simt.Barrier) and op.orders == "all":
            touched.clear()
        accesses = [
            (inner.buffer, not isinstance(inner, loop.Load))
            for inner in op.walk()
            if isinstance(inner, loop.Load | loop.Store | loop.Flag)
        ]
        opposites = ((buffer, not is_write) for buffer, is_write in accesses)
        if any(touched.get(opposite, phases[op]) != phases[op] for opposite in opposites):
            Rewriter.insert_op(simt.Barrier.make(), InsertPoint.before(op))
            touched.clear()
        for access in accesses:
            touched.setdefault(access, phases[op])
    if (repeats or is_cluster) and any(isinstance(x.owner, loop.Local) for x, _ in touched):
        block.add_op(simt.Barrier.make(orders="all" if repeats else "none"))
