"""Finds a nest's *sweeps*: stages that may go along an inner axis together, a block at a time.

    for rows:                               the nest's outer axes
        for each block of keys:             the sweep
            s = q @ k[block]
            m = max(m, max(s))              a running maximum, which rescales l and o
            e = exp(s - m)
            l += sum(e);  o += e @ v[block]
        y = o / l

What the stages pass each other then takes one block, however long the rows are. As with an outer
axis, both ends of each dependency must have the axis as the same coordinate. The one exception is a
maximum that only shifts exponentials, whose sums can be corrected as it grows: an online softmax.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import BF16, F32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.blockwise import Bounded, ShiftedExp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import View, beneath_views
from fusec.dialects.graph.reductions import Max, Reduction, Sum
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.graph.storage import Copy
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.stages import Dependency, Stage


@dataclass(eq=False)
class Sweep:
    loops: dict[Stage, str]
    """The loop along the axis, for each stage of the sweep."""
    online: set[Operation]
    """The running maximum, and the sums that it rescales."""
    bounded: Bounded | None
    """The op that says which blocks may be left out."""


def _ops_of(stages: Collection[Stage]) -> list[Operation]:
    """Returns the stages' ops, in the order of the program."""
    found = {op for stage in stages for op in (stage.op, *stage.backward_slice)}
    block = next(iter(found)).parent
    assert block is not None
    return [op for op in block.ops if op in found]


def _follow(start: Stage, dependencies: list[Dependency]) -> dict[Stage, str] | None:
    """Returns the stages that a contraction's columns run through, unless one regroups them."""
    assert start.columns is not None
    loops, pending = {start: start.columns}, [start]
    while pending:
        stage = pending.pop()
        for link in dependencies:
            ends = (link.before, link.earlier), (link.after, link.later)
            for (near, mine), (far, theirs) in (ends, ends[::-1]):
                if near is not stage or not mine.follows(loops[stage]):
                    continue
                wanted = mine.coordinates.get(loops[stage])
                name = next((n for n, x in theirs.coordinates.items() if x == wanted), None)
                if far not in loops:
                    pending.append(far)
                if name is None or loops.setdefault(far, name) != name:
                    return None
    return loops


def _suits(stage: Stage, loop: str, nest: Nest, in_memory: Collection[SSAValue]) -> bool:
    """Returns whether the stage leaves a row in a local, or else reduces it."""
    inner = stage.extents.keys() - {axis[stage] for axis in nest.outer}
    if loop not in inner or stage.checks_bounds or stage.scanned or not stage.op.results:
        return False
    is_local = stage.op.results[0] not in in_memory
    if isinstance(op := stage.op, Contract):
        if isinstance(beneath_views(op.operands[1]).owner, Data) and loop in stage.reduced:
            return False  # With weights, the order of a sum does not depend on what is fused.
        if op.lanes is None or loop in stage.reduced:
            return stage.reduced == {loop} and op.lanes is not None
        is_row = inner - stage.reduced == {loop} == {stage.columns}
        return is_row and is_local if stage.reduced <= inner else loop != stage.columns
    if isinstance(op, Reduction):
        return inner == stage.reduced == {loop}
    return inner == {loop} and is_local and isinstance(op, ew.Elementwise | View | Copy)


def _is_linear(op: Operation, scaled: Collection[SSAValue]) -> bool:
    """Returns whether scaling the operands that are among `scaled` scales the result as much."""
    which = [x in scaled for x in op.operands]
    if isinstance(op, ew.Select):
        others = (x.owner for x in op.operands[1:] if x not in scaled)
        return all(isinstance(each, Fill) and each.value == 0 for each in others)
    if isinstance(op, ew.Cast):  # It rounds alike at any scale, if the type has the range.
        return op.spec.dtype in (BF16, F32)
    return sum(which) == 1 and isinstance(op, ew.Mul | Contract | Sum | View | Copy)


def _online(maximum: Operation, ops: list[Operation]) -> set[Operation] | None:
    """Returns the maximum and the sums that depend on it, if a factor can correct those."""
    if not isinstance(maximum, Max) or maximum.reduced_axes != (maximum.spec.rank - 1,):
        return None
    found: set[Operation] = {maximum}
    scaled: set[SSAValue] = set()
    for op in ops:
        if maximum.result in op.operands:
            is_own = tuple(op.operands) == (maximum.operands[0], maximum.result)
            if not (is_own and maximum.keepdims and isinstance(op, ShiftedExp)):
                return None
            scaled.add(op.result)
        elif not scaled.isdisjoint(op.operands):
            if not _is_linear(op, scaled):
                return None
            scaled.update(op.results)
            found.update([op] if isinstance(op, Contract | Sum) else [])
    return found


def _bounding(ops: list[Operation], totals: Collection[Operation]) -> Bounded | None:
    """Returns a `graph.bounded` from which all the totals are computed, if there is one."""
    for bounded in (op for op in ops if isinstance(op, Bounded)):
        reached: set[object] = {bounded}
        reached.update(op for op in ops if any(x.owner in reached for x in op.operands))
        if reached.issuperset(totals):
            return bounded
    return None


def _ordered(nest: Nest, members: Collection[Stage]) -> Iterator[Stage]:
    later: list[Stage] = []
    for stage in (stage for stage in nest.stages if stage not in members):
        if any(each.before in members or each.before in later for each in stage.dependencies):
            later.append(stage)
        else:
            yield stage
    yield from (stage for stage in nest.stages if stage in members)
    yield from later


def _can_run(stages: list[Stage], sweeps: list[Sweep]) -> bool:
    """Returns whether this order keeps every dependency, and leaves no gap in any sweep."""
    place = {stage: number for number, stage in enumerate(stages)}
    spans = [[place[stage] for stage in sweep.loops] for sweep in sweeps]
    return all(max(span) - min(span) < len(span) for span in spans) and all(
        place.get(x.before, 0) <= place[stage] for stage in stages for x in stage.dependencies
    )


def _sweep_from(start: Stage, nest: Nest, in_memory: Collection[SSAValue]) -> Sweep | None:
    links = [x for stage in nest.stages for x in stage.dependencies if x.before in nest.stages]
    loops = _follow(start, links)
    if not loops or not all(_suits(x, loop, nest, in_memory) for x, loop in loops.items()):
        return None
    along = {stage.op for stage, loop in loops.items() if loop in stage.reduced}
    across = {stage.op for stage in loops if stage.op.results[0] in in_memory}
    read = {link.before.op for link in links if link.after in loops} & along
    ops, online = _ops_of(loops), set[Operation]()
    if read:
        found = _online(read.pop(), ops)
        if found is None or read or not found <= along:
            return None
        online = found
    return Sweep(loops, online, _bounding(ops, along | across))


def find_sweeps(nest: Nest, in_memory: Collection[SSAValue]) -> tuple[Nest, list[Sweep]]:
    """Returns sweeps along contractions' columns, and the nest with each one's stages together."""
    sweeps: list[Sweep] = []
    for start in [stage for stage in nest.stages if stage.columns and len(nest.stages) > 1]:
        if (sweep := _sweep_from(start, nest, in_memory)) is None or len(sweep.loops) == 1:
            continue
        stages = list(_ordered(nest, sweep.loops))
        is_new = all(sweep.loops.keys().isdisjoint(each.loops) for each in sweeps)
        if is_new and _can_run(stages, sweeps):
            nest, sweeps = Nest(stages, nest.outer), [*sweeps, sweep]
    return nest, sweeps
