"""Merges neighbouring loops that every access walks as if they were one."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from fusec.dialects import loop
from fusec.dialects.index import Index, substitute, variable
from fusec.dialects.op import Op


def coalesce_loops(kernel: loop.Kernel) -> None:
    nests = kernel.nests()
    grid = loop.by_name(kernel.grid)
    for slow, fast in _candidates(grid):
        if _merge(nests, slow, fast):
            grid[slow] *= grid.pop(fast)
    kernel.grid = loop.pairs(grid)
    for nest in nests:
        for slow, fast in _candidates(nest.extents):
            if slow not in grid and fast not in grid:
                _merge([nest], slow, fast)


def _candidates(loops: Iterable[str]) -> list[tuple[str, str]]:
    """Returns adjacent pairs, innermost first, so a merged loop takes its outermost part's name."""
    return list(pairwise(loops))[::-1]


def _merge(nests: Sequence[loop.Nest], slow: str, fast: str) -> bool:
    """Makes `slow` count through both loops, if every nest allows it."""
    ops = [op for nest in nests for op in nest.body.ops if isinstance(op, Op)]
    if not all((slow, fast) in pairwise(nest.extents) for nest in nests):
        return False
    if any({str(nest.serial), str(nest.swept)} & {slow, fast} for nest in nests):
        return False
    extent = nests[0].extents[fast]
    merged: dict[str, Index] = {slow: 0, fast: variable(slow)}
    apart = {slow: variable(slow) * extent + variable(fast)}
    for expression in (expression for op in ops for expression in op.expressions()):
        if substitute(substitute(expression, merged), apart) != expression:
            return False
    for op in ops:
        op.map_expressions(lambda expression: substitute(expression, merged))
    for nest in nests:
        extents = nest.extents
        extents[slow] *= extents.pop(fast)
        nest.loops = loop.pairs(extents)
    return True
