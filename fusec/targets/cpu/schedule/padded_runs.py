"""Collapses two loops that walk one run of memory, but that padding along the outer keeps apart.

    for w, for c < 3:    y[3*w + c] = x[3*w + c - 3] if 1 <= w <= n else 0
    for i:               y[i]       = x[i - 3]       if 3 <= i <= 3*n + 2 else 0

A channels-last image is then padded a line at a time, in full vectors, whatever its channels.
"""

from fusec.dialects import loop
from fusec.dialects.index import Index, coefficient, names, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.target import target_of
from fusec.lowering.calls import substitute_all
from fusec.targets.cpu.schedule.subnests import mask_last_vectors, moves_in


def _along_run(condition: Index, outer: str, inner: str, width: int) -> Index | None:
    """Returns a condition on the outer loop as one on the place in the run, if it has that form."""
    slope, rest = coefficient(condition, outer), substitute(condition, {outer: 0})
    if inner in names(condition) or slope not in (-1, 0, 1):
        return None
    place = variable(outer) * width + variable(inner)
    return {0: condition, 1: rest * width + place, -1: (rest + 1) * width - 1 - place}[slope]


def collapse_padded_run(nest: loop.Nest) -> None:
    """Collapses the last two loops of a nest that only stores, if its vectors would not be full."""
    if len(nest.loops) < 2 or any(
        x is not None for x in (nest.transposed, nest.serial, nest.swept)
    ):
        return
    *_, outer, inner = extents = nest.extents
    width, ops = extents[inner], [op for op in nest.body.ops if isinstance(op, Op)]
    if not isinstance(width, int) or width % target_of(nest).lanes() == 0 or nest.gathered:
        return
    if {each.text for each in (nest.vector, *nest.unroll) if each} - {outer} != {inner}:
        return
    masked = [op for op in ops if isinstance(op, loop.Load | loop.Holds)]
    moves, pair = moves_in(nest), {outer, inner}
    conditions = {x: _along_run(x, outer, inner, width) for op in masked for x in op.when}
    if None in conditions.values() or not any(outer in names(x) for x in conditions):
        return
    others = (op for op in ops if op not in moves and op not in masked)
    if any(isinstance(op, loop.Access) or pair & _names_in(op) for op in others):
        return
    for op in moves:
        steps = coefficient(op.at, outer), coefficient(op.at, inner)
        is_store = isinstance(op, loop.Store)
        if (is_store and op.when) or (steps != (width, 1) and (is_store or steps != (0, 0))):
            return
    for guarded in masked:
        guarded.when = tuple(new for x in guarded.when if (new := conditions[x]) is not None)
    for each in ops:
        substitute_all(each, {outer: 0})
    extents[inner] = extents.pop(outer) * width
    nest.loops, nest.vector, nest.unroll = loop.pairs(extents), variable(inner), ()
    mask_last_vectors(nest)


def _names_in(op: Op) -> set[str]:
    return {name for each in op.expressions() for name in names(each)}
