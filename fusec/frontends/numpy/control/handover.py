"""Hands a loop over from a single-use trace to a jitted function of its own, and back.

A single-use trace cannot start again, so it cannot build a loop. It makes a graph break instead,
whose call takes the loop's variables and gives their new values. Only plain values pass, so the
stack beneath the loop and a variable with no value go as marks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusec.frontends.numpy.capture.state import specialise
from fusec.frontends.numpy.control.choices import UNBOUND, Choice
from fusec.frontends.numpy.control.effects import Snapshot
from fusec.frontends.numpy.control.frames import State, Way, under_construction
from fusec.frontends.numpy.control.iterables import Iterable
from fusec.frontends.numpy.control.routines import Loop, Routine

_MARK = "\0fusec "
_NO_VALUE = f"{_MARK}unbound"


def marked(value: Any) -> Any:
    if type(value) is Choice:
        return Choice(value.tag, [*map(marked, value.options)], value.stand_in, value.site)
    if type(value) is Iterable:
        return value.real()
    return _NO_VALUE if value is UNBOUND else value


def _is_mark(value: Any) -> bool:
    return type(value) is str and value.startswith(_MARK)


class Handover(NamedTuple):
    """One loop of a routine, and the names of the variables that go each way."""

    routine: Routine
    loop: Loop

    @property
    def given(self) -> list[str]:
        used = self.routine.names_in(self.loop, "load", "load_cell", "store_cell", "store", "take")
        return sorted(used & self.routine.live[self.loop.head])

    @property
    def returned(self) -> list[str]:
        later = frozenset[str]().union(*self.routine.live[self.loop.latch + 1 :])
        return sorted(self.routine.assigned_in(self.loop) & later)

    def arguments(self, state: State, stack: list[Any]) -> tuple[Any, ...] | None:
        """Returns what the loop's function takes after the head, or None if copies would not do."""
        values = tuple(marked(state.variables.get(name, UNBOUND)) for name in self.given)
        if under_construction(stack) or Snapshot(values).has_opaque:
            return None
        return values, tuple(f"{_MARK}{n}" for n in range(len(stack) - (self.loop.end is not None)))

    def variables(self, values: Sequence[Any]) -> dict[str, Any]:
        return {name: x for name, x in zip(self.given, values, strict=True) if not _is_mark(x)}

    def outcome(self, state: State) -> tuple[Any, ...]:
        """Returns the state after the loop, as the result of its function."""
        ways = (
            (at, way.flag, tuple(None if type(x) is Iterable else x for x in way.stack))
            for at, way in state.ways.items()
        )
        values = (marked(state.variables.get(name, UNBOUND)) for name in self.returned)
        return tuple(ways), tuple(values)

    def go_on(self, state: State, stack: list[Any], outcome: tuple[Any, ...]) -> None:
        """Takes in the result of the loop's function."""
        ways, values = outcome
        for name, value in zip(self.returned, values, strict=True):
            state.variables[name] = UNBOUND if _is_mark(value) else value
        ((position, _, left),) = (way for way in ways if way[1])
        left = [stack[int(x.removeprefix(_MARK))] if _is_mark(x) else x for x in left]
        state.arrive(specialise(position), Way(True, left))
