"""Finds two loops that walk one run of memory, but that a few accesses keep from being one."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, coefficient, names, product
from fusec.dialects.op import Op
from fusec.dialects.target import target_of
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line


class GroupedRun(NamedTuple):
    group: str
    member: str
    width: int
    by_group: list[loop.Access]
    """The loads and reductions that do not follow the run."""
    repeating: list[str]
    """The other loops along which all of those stay where they are."""


def _follows(expressions: Iterable[Index], group: str, member: str, width: int) -> bool:
    """Returns whether the expressions depend on the two loops only by the place in their run."""
    slopes = ((coefficient(x, group), coefficient(x, member)) for x in expressions)
    return all(inner is not None and outer == inner * width for outer, inner in slopes)


def _run_along(nest: loop.Nest, group: str, member: str, width: int) -> GroupedRun | None:
    pair, ops = {group, member}, list(nest.body.ops)
    accesses = [op for op in ops if isinstance(op, loop.Access)]
    conditions = [x for op in ops if isinstance(op, loop.Holds) for x in op.when]
    if not _follows(conditions, group, member, width):
        return None
    others = (
        op for op in ops if isinstance(op, Op) and not isinstance(op, loop.Access | loop.Holds)
    )
    if any(pair & names(x) for op in others for x in op.expressions()):
        return None
    apart = [op for op in accesses if not _follows((op.at, *op.when), group, member, width)]
    used = {name for op in apart for x in op.expressions() for name in names(x)}
    repeating = [name for name in nest.extents if name not in pair | used]
    reductions = [op for op in accesses if isinstance(op, loop.Combining)]
    written = {x for op in accesses if not isinstance(op, loop.Load) for x in op.operands[1:]}

    def can_move(op: loop.Access) -> bool:
        if not isinstance(op, loop.Reduce):
            return isinstance(op, loop.Load) and op.buffer not in written
        is_ordinary = not (op.lanes or op.online or op.running or op.when)
        return is_ordinary and nest.extents.keys() - names(op.at) == {member, *repeating}

    if not apart or not repeating or used & nest.gathered or not all(map(can_move, apart)):
        return None
    is_run = any(coefficient(op.at, member) == 1 for op in accesses if op not in apart)
    is_whole = all(op in apart for op in reductions)
    return GroupedRun(group, member, width, apart, repeating) if is_run and is_whole else None


def grouped_run(nest: loop.Nest) -> GroupedRun | None:
    """Returns the run that ends with the nest's last loop, if that loop is a short one."""
    if len(nest.loops) < 3 or nest.serial is not None:
        return None
    *outer, member = nest.extents
    width = nest.extents[member]
    if not isinstance(width, int) or width >= costs_of(nest).full_run:
        return None
    return next(filter(None, (_run_along(nest, x, member, width) for x in reversed(outer))), None)


def wastes_lanes(nest: loop.Nest, width: int) -> bool:
    """Returns whether a loop of this length spends much of its time in a partial vector."""
    return width < WIDEST_VECTOR and width % target_of(nest).lanes() != 0


def groups_in_a_run(nest: loop.Nest, width: int) -> int:
    """Returns the groups that make about a full run, of whole cache lines if it takes few more."""
    full = costs_of(nest).full_run
    moves = (op for op in nest.body.ops if isinstance(op, loop.Load | loop.Store))
    per_line = max((elements_per_line(op.buffer) for op in moves), default=1)
    unit = per_line // math.gcd(per_line, width)
    if 2 * unit * width > NEGLIGIBLE * full:
        unit = 1
    return max(full // (unit * width), 1) * unit


def has_groups(nest: loop.Nest, grid: Collection[str]) -> bool:
    """Returns whether a nest that is not yet tiled will end with a run whose groups are points of
    the grid, and that many iterations of other loops repeat.
    """
    if len(nest.loops) < 3:
        return False
    *outer, group, member = nest.extents
    width, accesses = nest.extents[member], [x for x in nest.body.ops if isinstance(x, loop.Access)]
    repeats = product(nest.extents[name] for name in outer if name not in grid)
    if group not in grid or member in grid or not isinstance(width, int):
        return False
    walks = [op.at for op in accesses if member in names(op.at) and not op.is_local]
    is_run = _follows(walks, group, member, width) and bool(walks)
    return is_run and estimate(repeats) >= NEGLIGIBLE
