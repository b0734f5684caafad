"""Guards that distinct objects do not become aliases, where the function could tell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.captures import Captures
from fusec.frontends.numpy.capture.state import Entries, State
from fusec.frontends.numpy.capture.trust import is_instance_proxy
from fusec.frontends.numpy.guards import Source, expression, tuple_of
from fusec.frontends.numpy.numbers import Number


def _affected(states: Sequence[State]) -> Sequence[State]:
    """Returns the states that would see a write to another, if the two were aliases."""
    if not (changed := [state for state in states if state.changes()]):
        return []
    written = [state for state in changed if isinstance(state, Entries) and not state.is_whole]
    if len(written) < len(changed):
        return states
    keys = {key for state in written for key in state.now}
    return [state for state in states if isinstance(state, Entries) and state.touches(keys)]


def _groups(captures: Captures) -> Iterator[list[Source]]:
    alias_classes: dict[type, list[State]] = defaultdict(list)
    for state in captures.states.values():
        alias_classes[state.alias_class].append(state)
    for states in alias_classes.values():
        yield [state.source for state in _affected(states)]
    if captures.compares_identities:
        yield [
            source
            for _, made, source in captures.seen.values()
            if type(made) in (TracedArray, Number) or is_instance_proxy(made)
        ]


def require_distinct(captures: Captures) -> None:
    guards = captures.trace.guards
    for sources in _groups(captures):
        if len(sources) < 2 or all(source.is_constant for source in sources):
            continue
        if len(sources) == 2:
            guards.require(expression("{} is not {}", *sources))
        else:
            guards.require(
                expression("len(set(map(id, {}))) == {}", tuple_of(sources), len(sources))
            )
