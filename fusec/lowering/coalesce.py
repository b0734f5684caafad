"""Merges neighbouring loops that every access walks as if they were one."""

from collections.abc import Sequence
from itertools import pairwise

from fusec.dialects import loop
from fusec.dialects.index import coefficient, substitute
from fusec.dialects.op import Op


def coalesce_loops(kernel: loop.Kernel) -> None:
    nests = kernel.nests()
    grid = loop.by_name(kernel.grid)
    for slow, fast in list(pairwise(grid)):
        if _merge(nests, slow, fast):
            grid[fast] *= grid.pop(slow)
    kernel.grid = loop.pairs(grid)
    for nest in nests:
        for slow, fast in list(pairwise(nest.extents)):
            if slow not in grid and fast not in grid:
                _merge([nest], slow, fast)


def _merge(nests: Sequence[loop.Nest], slow: str, fast: str) -> bool:
    """Makes `fast` count through both loops, if every nest allows it."""
    ops = [op for nest in nests for op in nest.body.ops if isinstance(op, Op)]
    if not all((slow, fast) in pairwise(nest.extents) for nest in nests):
        return False
    if any(str(nest.serial) in (slow, fast) for nest in nests):
        return False
    extent = nests[0].extents[fast]
    for expression in (expression for op in ops for expression in op.expressions()):
        step = coefficient(expression, fast)
        if step is None or coefficient(expression, slow) != step * extent:
            return False
    for op in ops:
        op.map_expressions(lambda expression: substitute(expression, {slow: 0}))
    for nest in nests:
        extents = nest.extents
        extents[fast] *= extents.pop(slow)
        nest.loops = loop.pairs(extents)
    return True
