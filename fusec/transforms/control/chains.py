"""Finds long chains of pointwise updates, and joins the neighbours that nearly coincide.

An update is *pointwise* if it reads the tensor only at the element that it replaces, as
`x[k : n + k] *= c` does. It can be stored with no temporary, however large its window. A few whose
windows nearly coincide become one update of the box around them, which loads and stores once:

    x[0:n] *= c                box = x[0 : n + 1]
    x[1 : n + 1] *= c    -->   box[0:n] *= c; box[1 : n + 1] *= c      (fused)
                               x[0 : n + 1] = box
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec.costs import NEGLIGIBLE
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Reshape, Slice, UpdateSlice
from fusec.dialects.index import Index, Indices, least_value, names, product
from fusec.dialects.placement import is_apart
from fusec.transforms.control.updates import builder_before

LONGEST_FUSED_CHAIN = 8
"""The longest chain of fused updates that beats a copy. Each adds a test to every element."""
MOST_JOINED = 6
"""The most updates in a box. With more, its loads and stores are negligible already."""


class _Box(NamedTuple):
    start: Indices
    size: Indices


def _stays_in_place(window: Slice, update: UpdateSlice) -> bool:
    """Returns whether the window's elements lead only to the same elements of the update."""
    pending, seen = [window.result], set[Operation]([update])
    while pending:
        for user in {use.operation for use in pending.pop().uses} - seen:
            if not isinstance(user, Elementwise | Reshape) or user.spec.size != window.spec.size:
                return False
            seen.add(user)
            pending.append(user.result)
    return True


def _is_pointwise(update: UpdateSlice) -> bool:
    """Returns whether the update is pointwise, and nothing else reads the old tensor."""
    if is_apart(update) or isinstance(update.parent_op(), FusionRegion):
        return False
    return all(
        (op is update and use.index == 0)
        or (isinstance(op, Slice) and op.axes == update.axes and _stays_in_place(op, update))
        for use in update.operands[0].uses
        for op in [use.operation]
    )


def _chains(updates: Sequence[UpdateSlice]) -> list[list[UpdateSlice]]:
    """Returns the runs in which each update but the first is pointwise in the one before."""
    by_end: dict[SSAValue, list[UpdateSlice]] = {}
    for op in updates:
        old = op.operands[0]
        follows = old in by_end and by_end[old][-1].parent is op.parent and _is_pointwise(op)
        by_end[op.result] = chain = by_end.pop(old) if follows else []
        chain.append(op)
    return list(by_end.values())


def _box_around(updates: Sequence[UpdateSlice], sizes: Sizes) -> _Box | None:
    """Returns the least box around the windows, if it is hardly larger than each of them."""
    start: list[Index] = []
    size: list[Index] = []
    for windows in zip(*(op.axes for op in updates), strict=True):
        first, length, _ = windows[0]
        starts = [at - first for at, _, _ in windows]
        stops = [at + count - first - length for at, count, _ in windows]
        if any(map(names, (*starts, *stops))) or any(step != 1 for _, _, step in windows):
            return None
        if not all(map(least_value, names(length))):  # A window that may be empty fits anywhere.
            return None
        low, high = min(map(estimate, starts)), max(map(estimate, stops))
        start.append(first + low)
        size.append(length + high - low)
    whole, *parts = (
        sizes.hinted(count) or estimate(count)
        for count in (product(size), *(product(op.window_shape) for op in updates))
    )
    is_near = (whole - min(parts)) * NEGLIGIBLE <= whole
    return _Box(tuple(start), tuple(size)) if is_near else None


def _join(updates: Sequence[UpdateSlice], box: _Box) -> Operation:
    """Moves the updates into the box, and returns the one that puts the box back."""
    whole = updates[0].operands[0]
    inside = Tensor(builder_before(updates[0]), whole).slice(box.start, box.size).value
    for op in updates:
        start = tuple(at - corner for at, corner in zip(op.start, box.start, strict=True))
        readers = [use.operation for use in op.operands[0].uses] if op is not updates[0] else []
        for window in (each for each in readers if isinstance(each, Slice)):
            window.operands, window.start = [inside], start
        part = Tensor(builder_before(op), op.operands[1])
        inside = Tensor(part.builder, inside).apply(UpdateSlice, part, start=start).value
    joined = UpdateSlice.build([whole, inside], location=updates[-1].location, start=box.start)
    Rewriter.replace_op(updates[-1], joined)
    for op in reversed(updates[:-1]):
        Rewriter.erase_op(op)
    return joined


def _joined(chain: list[UpdateSlice], sizes: Sizes) -> Iterator[Operation]:
    group, box = chain[:1], None
    for op in chain[1:]:
        if len(group) < MOST_JOINED and (wider := _box_around([*group, op], sizes)):
            group, box = [*group, op], wider
        else:
            yield _join(group, box) if box else group[0]
            group, box = [op], None
    yield _join(group, box) if box else group[0]


def join_long_chains(updates: Sequence[Operation], sizes: Sizes) -> set[Operation]:
    """Returns the updates of the long pointwise chains, once their neighbours have been joined."""
    chains = _chains([op for op in updates if isinstance(op, UpdateSlice)])
    long = (chain for chain in chains if len(chain) > LONGEST_FUSED_CHAIN)
    return {op for chain in long for op in _joined(chain, sizes)}
