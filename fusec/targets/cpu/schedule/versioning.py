"""Loop versioning: simpler copies of a nest, for the sizes that need less than the general one.

A nest that may stream aligns each row, and tests for each cache line whether to stream it. One that
may broadcast its last axis makes two loads and picks one. That doubles the time of a cheap body on
short rows. It hardly slows any other, so no other is worth compiling twice.
"""

from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.index import names
from fusec.targets.cpu.schedule.loop_order import CHEAP_BODY, shared_positions
from fusec.targets.cpu.schedule.subnests import copy_where
from fusec.targets.cpu.schedule.work import body_cost


def _streamed_stores(nest: loop.Nest) -> list[loop.Store]:
    return [op for op in nest.body.ops if isinstance(op, loop.Store) and op.stream != 0]


def _without_streaming(nest: loop.Nest) -> loop.Nest:
    """Returns a copy for data that stays in cache, or the nest if no size decides that."""
    switches = [op.stream for op in _streamed_stores(nest)]
    if not switches:
        return nest
    switches += (c + 1 for op in nest.body.ops if isinstance(op, loop.Prefetch) for c in op.when)
    if not all(map(names, switches)):
        return nest
    copy = copy_where(nest, (-each for each in switches))
    for store in _streamed_stores(copy):
        store.stream = 0
    for prefetch in [op for op in copy.body.ops if isinstance(op, loop.Prefetch)]:
        Rewriter.erase_op(prefetch)
    return copy


def _add_unconditional_copy(nest: loop.Nest, sizes: set[str]) -> None:
    tested = (each for op in nest.body.ops if isinstance(op, loop.Holds) for each in op.when)
    if conditions := [each for each in tested if names(each) <= sizes]:
        for op in copy_where(nest, conditions).body.ops:
            if isinstance(op, loop.Access | loop.Holds):
                op.when = tuple(0 if each in conditions else each for each in op.when)


def _only_moves_rows(kernel: loop.Kernel) -> bool:
    if len(nests := kernel.nests()) != 1:
        return False
    (nest,) = nests
    is_cheap = body_cost(nest) <= CHEAP_BODY and len(nest.loops) - len(nest.unroll) > 1
    return is_cheap and not any(isinstance(op, loop.Combining) for op in nest.body.ops)


def takes_rows_innermost(kernel: loop.Kernel) -> bool:
    """Returns whether a tile's rows go inside the vector loop, as all gather at the same positions.

    Each vector of positions is then loaded and checked once.
    """
    if not _only_moves_rows(kernel):
        return False
    (nest,) = kernel.nests()
    return nest.loops[-1][0] == nest.vector and nest.serial is None and bool(shared_positions(nest))


def add_versions(kernel: loop.Kernel) -> None:
    """Versions a kernel that does little but move rows."""
    if not _only_moves_rows(kernel):
        return
    (nest,) = kernel.nests()
    if takes_rows_innermost(kernel):
        *outer, row, last = nest.loops
        nest.loops = (*outer, last, row)
    _add_unconditional_copy(_without_streaming(nest), set(map(str, kernel.sizes)))
