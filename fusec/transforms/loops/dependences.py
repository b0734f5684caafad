"""Dependence analysis: what one step of a loop needs from the steps before it.

A carried tensor that the steps update in parts is a *state*. Its *versions* are the values on the
way from the body's argument to its yield. Two steps depend on each other where one writes an
element that the other reads or writes.

Batching runs each op for all the steps before the next op. That keeps a *forward* dependence, which
leads from an earlier op to a later one, and breaks any other.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    STRUCTURED,
    TERMINATORS,
    ancestor_in,
    bound_in,
    host_ops,
)
from fusec.dialects.errors import places
from fusec.dialects.graph.control import CallHost, is_sized
from fusec.dialects.graph.movement import Slice, UpdateSlice
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import Index, Indices, coefficient, names, substitute, variable
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.facts import Counter, Facts
from fusec.transforms.loops.carried import Slot, slots_of
from fusec.transforms.loops.reductions import Fold, Search, fold_of, search_of
from fusec.transforms.loops.windows import Box, may_overlap


class _Access(NamedTuple):
    op: Operation
    box: Box
    is_write: bool
    turn: int
    """Its place in the order of the batched ops. All those inside one inner loop share a turn."""
    known: Indices

    def __str__(self) -> str:
        place = "".join(f" at {place}" for place in places(self.op.location)[:1])
        return f"the {'write' if self.is_write else 'read'}{place}"


@dataclass
class Dependences:
    """How each of a loop's carried values passes from step to step, by its position."""

    versions: set[SSAValue] = field(default_factory=set)
    states: list[int] = field(default_factory=list)
    folds: dict[int, Fold] = field(default_factory=dict)
    searches: list[Search] = field(default_factory=list)
    lasts: list[int] = field(default_factory=list)
    """The values that no step reads, so that only the last step's matters."""
    order: str = ""
    """Why the steps cannot run side by side on threads, if they cannot."""
    recurrence: str = ""
    """Why they cannot be batched either."""
    crossing: Index | None = None
    """The one step that writes an element which all of them read, if that is the only reason."""

    def forbid(self, reason: str) -> "Dependences":
        self.order = self.recurrence = reason
        return self


class _Analysis:
    def __init__(self, loop: scf.ForOp, counter: Counter, facts: Facts) -> None:
        self.loop, self.body, self.counter = loop, loop.body.block, counter
        self.before, self.facts = facts, facts.inside(self.body)
        self.turns = {op: 2 * position for position, op in enumerate(self.body.ops)}
        inner = (op for op in host_ops(self.body) if isinstance(op, STRUCTURED))
        self.slots = {x: slot for op in inner for slot in slots_of(op) for x in slot.received}
        self.later: dict[str, Index] = {name: variable(f"{name}.later") for name in bound_in(loop)}
        """The sizes that the body binds, as a later step has them."""
        if counter.name:
            self.later[counter.name] = variable(counter.name) + 1 + variable("_.distance")

    def _versions(self, slot: Slot) -> list[SSAValue] | None:
        """Returns a state's versions, or None if the slot's value is computed anew."""
        found, pending = {slot.received[0]: None}, [slot.sent[1]]
        while pending:
            if (value := pending.pop()) in found:
                continue
            found[value] = None
            if value in self.slots:
                pending += (*self.slots[value].sent, *self.slots[value].received)
            elif isinstance(op := value.owner, UpdateSlice | Scatter) and self.body.is_ancestor(op):
                pending.append(op.operands[0])
            else:
                return None
        return list(found)

    def _known_at(self, op: Operation) -> Indices:
        return (
            self.facts if op.parent is self.body else Facts.at(op, self.facts.sizes)
        ).constraints

    def _turn_of(self, version: SSAValue, reader: Operation) -> int:
        owner = version.owner
        if owner is self.body:
            return -1
        if isinstance(owner, Block) or owner.parent is not self.body:
            return self.turns[ancestor_in(self.body, reader)]
        return self.turns[owner] + 1

    def _is_passed_on(self, op: Operation, index: int, versions: list[SSAValue]) -> bool:
        """Returns whether an operand of control flow goes on to be another version."""
        receiver = op.parent_op() if isinstance(op, TERMINATORS) else op
        if not isinstance(receiver, STRUCTURED):
            return False
        back = index - len(op.operands)
        values = self.body.args if receiver is self.loop else receiver.results
        return values[back] in versions

    def _accesses(self, versions: list[SSAValue]) -> Iterator[_Access]:
        whole = Box.whole(spec_of(versions[0]).shape)
        for version in versions:
            uses = [
                x for x in version.uses if not self._is_passed_on(x.operation, x.index, versions)
            ]
            for use in uses:
                op = use.operation
                is_write = use.index == 0 and bool(op.results) and op.results[0] in versions
                is_part = isinstance(op, Slice) or (is_write and isinstance(op, UpdateSlice))
                box = Box.of(op) if is_part and isinstance(op, Slice | UpdateSlice) else whole
                turn = (
                    self.turns[ancestor_in(self.body, op)]
                    if is_write
                    else self._turn_of(version, op)
                )
                yield _Access(op, box, is_write, turn, self._known_at(op))

    def _is_chain(self, versions: list[SSAValue]) -> bool:
        """Returns whether each version leads on to only one op, so that no write is taken back."""
        for version in versions:
            takers = {
                ancestor_in(self.body, use.operation)
                for use in version.uses
                if self._is_passed_on(use.operation, use.index, versions)
                or (use.index == 0 and any(x in versions for x in use.operation.results))
            }
            if len(takers) > 1:
                return False
        return True

    def _meet(self, earlier: _Access, later: _Access) -> bool:
        known = [*earlier.known, *(substitute(each, self.later) for each in later.known)]
        return may_overlap(earlier.box, later.box.substituted(self.later), known)

    def _add_state(self, versions: list[SSAValue], found: Dependences) -> None:
        accesses = {access[1:]: access for access in self._accesses(versions)}.values()
        pairs = [(a, b) for a in accesses for b in accesses if a.is_write or b.is_write]
        is_chain = self._is_chain(versions)
        for earlier, later in sorted(pairs, key=lambda pair: pair[0].turn < pair[1].turn):
            is_forward = is_chain and earlier.turn < later.turn
            if (is_forward and found.order) or not self._meet(earlier, later):
                continue
            found.order = f"{later} may touch an element that {earlier} touched in an earlier step"
            if not is_forward:
                found.forbid(found.order)
                found.crossing = self._crossing(accesses)
                return

    def _crossing(self, accesses: Iterable[_Access]) -> Index | None:
        """Returns the step at which a moving write passes the fixed element that the steps read."""
        name, count = self.counter.name, self.counter.count
        writes = [access for access in accesses if access.is_write]
        fixed = [x for x in accesses if x.box.names.isdisjoint(self.later) and not x.is_write]
        if len(writes) != 1 or any(x not in fixed and self._clash(x, *writes) for x in accesses):
            return None
        (write,), steps = writes, set[Index | None]()
        axes = [axis for axis, start in enumerate(write.box.start) if name in names(start)]
        if len(axes) != 1 or coefficient(start := write.box.start[axes[0]], name) != 1:
            return None
        for read in (x for x in fixed if self._clash(x, write)):
            is_single = read.box.size[axes[0]] == write.box.size[axes[0]] == 1
            steps.add(read.box.start[axes[0]] - self.counter.at(start, 0) if is_single else None)
        step = steps.pop() if len(steps) == 1 else None
        is_inside = (
            step is not None
            and names(step).isdisjoint(self.later)
            and all(map(self.before.assures, (step, count - 1 - step)))
        )
        return step if is_inside else None

    def _clash(self, one: _Access, other: _Access) -> bool:
        return self._meet(one, other) or self._meet(other, one)

    def run(self) -> Dependences:
        found, slots = Dependences(), slots_of(self.loop)
        if any(isinstance(op, CallHost) for op in walk(self.loop)):
            return found.forbid("it calls Python")
        found.searches = [x for slot in slots if (x := search_of(slot, slots)) is not None]
        searched = {position for search in found.searches for position in search.kept}
        for position, slot in enumerate(slots):
            if not is_sized(slot.received[0].type):
                return found.forbid("a value changes its shape from step to step")
            if versions := self._versions(slot):
                found.states.append(position)
                found.versions.update(versions)
                self._add_state(versions, found)
                if found.recurrence:
                    break
                continue
            owner = slot.sent[1].owner
            place = places(owner.location)[:1] if isinstance(owner, Operation) else ()
            value = f"the {spec_of(slot.sent[1])}{''.join(f' from {x}' for x in place)}"
            found.order = f"{value} is passed from step to step"
            if slot.received[0].first_use is None:
                found.lasts.append(position)
            elif (fold := fold_of(slot)) is not None:
                found.folds[position] = fold
            elif position not in searched:
                return found.forbid(f"each step needs {value} of the step before")
        return found


def dependences_of(loop: scf.ForOp, counter: Counter, facts: Facts) -> Dependences:
    """Analyses a loop, given what holds before it."""
    return _Analysis(loop, counter, facts).run()
