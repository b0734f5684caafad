"""Finds the stretch of a vector loop that needs no masks, and whose stores are aligned."""

from dataclasses import dataclass, field

from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    coefficient,
    evaluate,
    maximum,
    minimum,
    names,
    substitute,
)
from fusec.targets.cpu.schedule.lines import elements_per_line

_HUGE = 1 << 20


@dataclass
class Interior:
    """Whole vectors from `start` to `stop`, in which each condition has its value in `decided`."""

    start: Index
    stop: Index
    decided: dict[Index, int] = field(default_factory=dict)


def find_interior(nest: loop.Nest, lanes: int, sizes: set[str]) -> Interior | None:
    """Returns the loop's interior, or None if its only edge is its tail or it must run in order."""
    ops = list(nest.body.ops)
    if nest.vector is None or any(isinstance(op, loop.Combining) for op in ops):
        return None
    vector = nest.vector.text
    extent = nest.extents[vector]
    if isinstance(extent, int) and extent < 3 * lanes:
        return None
    loops = list(nest.extents)
    inner = {*loops[loops.index(vector) + 1 :], *map(str, nest.unroll), *nest.gathered}

    def typical(index: Index) -> int:
        return evaluate(index, {name: _HUGE if name in sizes else 0 for name in names(index)})

    masked = [op for op in ops if isinstance(op, loop.Access | loop.Holds)]
    slopes = {
        condition: slope
        for op in masked
        for condition in op.when
        if (slope := coefficient(condition, vector)) in (1, -1) and not names(condition) & inner
    }

    def holds_at(condition: Index, point: int) -> bool:
        return typical(substitute(condition, {vector: point})) >= 0

    # The interior lies around the middle, unless that is padding of a width that the run gives.
    loads = [[c for c in op.when if c in slopes] for op in masked if isinstance(op, loop.Load)]
    starts = [-typical(c) for each in loads for c in each if slopes[c] == 1 and names(c) & sizes]
    points = [typical(extent) // 2, *(start + _HUGE // 2 for start in starts)]
    busy = (at for at in points for each in loads if each and all(holds_at(c, at) for c in each))
    point = next(busy, points[0])

    interior = Interior(0, extent)
    for condition, slope in slopes.items():
        rest, holds = substitute(condition, {vector: 0}), holds_at(condition, point)
        turning_point = -rest if slope == 1 else rest + 1
        if holds == (slope == 1):
            interior.start = maximum(interior.start, turning_point)
        else:
            interior.stop = minimum(interior.stop, turning_point)
        interior.decided[condition] = 0 if holds else -1

    stores = (op for op in ops if isinstance(op, loop.Store))
    aligned = (op for op in stores if op.stream != 0 or op.line_offset is not None)
    if (
        (store := next(aligned, None)) is not None
        and coefficient(store.at, vector) == 1
        and not nest.unroll
        and loops[-1] == vector
    ):
        first = substitute(store.at, {vector: interior.start}) + (store.line_offset or 0)
        lead = -first % elements_per_line(store.buffer)
        interior.start += lead * store.stream if store.line_offset is None else lead
    if (interior.start, interior.stop) == (0, extent):
        return None
    interior.start = minimum(interior.start, extent)
    interior.stop = interior.start + maximum(interior.stop - interior.start, 0) // lanes * lanes
    return interior
