"""Runs a function's bytecode on tracers, taking both ways wherever only a run could choose.

Every jump goes forwards (`routines.py`), so the call advances from its earliest position. Where it
has several, each arm of a branch runs until it has caught up with the other, and then they merge.
A `break` or a `return` is just a position that lies far ahead, and waits there under its flag.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from fusec._private.bytecode import has_handlers
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index
from fusec.frontends.numpy.control.branches import Branch, rule_out
from fusec.frontends.numpy.control.choices import UNBOUND
from fusec.frontends.numpy.control.effects import Slot, Snapshot, assign_slots
from fusec.frontends.numpy.control.forms import DEAD
from fusec.frontends.numpy.control.frames import (
    Frame,
    State,
    Way,
    is_comprehension,
    under_construction,
)
from fusec.frontends.numpy.control.handover import Handover
from fusec.frontends.numpy.control.iterables import Iterable, iterable_of
from fusec.frontends.numpy.control.loops import GOES_ON, Body, Values
from fusec.frontends.numpy.control.rounds import build_loop
from fusec.frontends.numpy.control.routines import Fold, Loop, Routine, routine_of
from fusec.frontends.numpy.control.unrolling import MOST_STEPS, Unrolling
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.frames import Globals, caller_location, is_from_real_code
from fusec.frontends.numpy.guards import source_of
from fusec.frontends.numpy.python_arithmetic import negation
from fusec.frontends.numpy.trace import Strategy, current_trace

_DONE = object()
MANY_STEPS = 1 << 13
"""The steps that a `while`, or a nest of loops, is taken to have."""
_COMPENSATES = sys.version_info >= (3, 12)
"""True if `sum` adds Python's floats more exactly than a loop does."""


def _routine_for(function: FunctionType, fold: Fold | None) -> Routine | None:
    """Returns the function's routine, if it might branch or loop, and can be interpreted."""
    trace, code = current_trace(), function.__code__
    if type(function.__globals__) is not Globals:
        return None
    if not trace.is_reusable:
        is_apart = has_handlers(code) or is_comprehension(function) or trace.is_on_device
        routine = None if is_apart else routine_of(code, code.co_filename)
        return routine if routine and routine.loops else None
    routine = None if code in trace.shapes.strategies else routine_of(code, code.co_filename, fold)
    return None if routine and routine.is_straight and not trace.has_choices else routine


def _arguments(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the values of the parameters, or None if the call does not suit them."""
    if is_comprehension(function):
        return {function.__code__.co_varnames[0]: args[0]}
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments


def invoke(
    function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any], fold: Fold | None = None
) -> Any:
    """Calls a function whose globals are tracers. With a `fold`, it is a generator expression."""
    trace, code, routine = current_trace(), function.__code__, _routine_for(function, fold)
    if routine is None or (variables := _arguments(function, args, kwargs)) is None:
        if is_comprehension(function):
            args = [iter(args[0].real() if type(args[0]) is Iterable else args[0])]
        made = function(*args, **kwargs)
        return made if fold is None else fold(made)
    variables |= zip(code.co_freevars, function.__closure__ or (), strict=True)
    interpreter, sites = Interpreter(function, routine), len(trace.sites)
    try:
        result = interpreter.call(variables)
        if fold is sum and _COMPENSATES and result.__class__ is float:
            raise trace.shapes.revise(code, Strategy.UNROLLED)
        return result
    except Exception as error:
        is_refusal = type(error) is FusecError or is_from_real_code(error.__traceback__)
        if fold is not None or is_refusal or not has_handlers(code):
            raise
        if len(trace.sites) > sites:
            raise trace.give_up("an exception may be handled around a loop or a branch") from None
        raise trace.shapes.revise(code, Strategy.UNROLLED) from None  # Only Python runs handlers.
    finally:
        for leave in reversed(interpreter.frame.managers):
            leave(None, None, None)


class Interpreter:
    def __init__(self, function: FunctionType, routine: Routine) -> None:
        self.trace = current_trace()
        self.routine = routine
        self.frame = Frame(function, invoke)
        self.site: Hashable = None
        """The branch or the loop that last gave the call several positions."""

    def call(self, variables: dict[str, Any]) -> Any:
        state = State(variables, {0: Way(True, [])})
        try:
            self.run(state, self.routine.exit)
        finally:
            self.frame.stack, self.frame.variables = [], {}
        return state.ways[self.routine.exit].stack[0]

    def _site(self, position: int) -> tuple[CodeType, int]:
        return self.routine.code, self.routine.steps[position].offset

    def run(self, state: State, limit: float) -> None:
        """Advances until no position lies before the limit."""
        while state.first < limit:
            if len(state.ways) > 1:
                self._fork(state, limit)
            else:
                position, way = state.ways.popitem()
                self._advance(state, position, way.stack, limit)

    def _advance(self, state: State, position: int, stack: list[Any], limit: float) -> None:
        """Runs from the one position up to the next jump."""
        frame, steps = self.frame, self.routine.steps
        frame.stack, frame.variables = stack, state.variables
        for position in itertools.count(position):  # noqa: B020
            if position >= limit:
                return state.arrive(position, Way(True, stack))
            kind, argument, frame.offset = step = steps[position]
            if kind == "jump":
                return state.arrive(argument, Way(True, stack))
            if kind == "return":
                return state.arrive(self.routine.exit, Way(True, frame.taken(1)))
            if kind == "jump_if":
                return self._jump_if(state, position, *argument)
            if kind in ("for", "loop", "latch"):
                return self._loop(state, self.routine.loops[position], stack, kind == "latch")
            if kind != "iterate":  # The loop does that, if it needs an iterator at all.
                frame.run(step)
        return None

    def _jump_if(self, state: State, position: int, target: int, when: bool) -> None:
        frame, self.site = self.frame, self._site(position)
        truth, stack = frame.truth(self.site), frame.stack
        if_true, if_false = (target, position + 1) if when else (position + 1, target)
        if type(truth) is not Converted:
            return state.arrive(if_true if truth else if_false, Way(True, stack))
        ways = [(if_true, truth), (if_false, frame.relay(negation, truth))]
        for (to, flag), (other, _) in (ways, ways[::-1]):
            if self.routine.only_raises(to):
                frame.relay(rule_out, flag, "the function raises an error")
                return state.arrive(other, Way(True, stack))
        for to, flag in ways:
            state.arrive(to, Way(flag, [*stack]))
        return None

    @contextmanager
    def _staging(self, site: Hashable) -> Iterator[None]:
        """Has Python run a loop or a branch whose body cannot be traced, as it may never run."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, FusecError) and is_from_real_code(error.__traceback__):
                raise
            cause = error.cause if isinstance(error, FusecError) else type(error).__name__
            if isinstance(
                revised := self.trace.unstage(f"tracing it raised: {cause}", site), Exception
            ):
                raise
            raise revised from None

    def _values(self, state: State, positions: Sequence[int]) -> Values:
        """Returns all that the state holds and can still be read, with a flag for each position."""
        live = frozenset[str]().union(*(self.routine.live[at] for at in state.ways))
        values: Values = {name: state.variables.get(name, UNBOUND) for name in sorted(live)}
        for at in positions:
            way = state.ways.get(at, Way(False, []))
            values["flag", at] = True if [*state.ways] == [at] else way.flag
            values |= {("stack", at, n): value for n, value in enumerate(way.stack)}
        return values

    @staticmethod
    def _ways(values: Values, positions: Sequence[int]) -> dict[int, Way]:
        keys = (key for key in values if type(key) is tuple and key[0] == "stack")
        ways = {at: Way(values["flag", at], []) for at in positions}
        for key in sorted(keys):
            ways[key[1]].stack.append(values[key])
        return ways

    @staticmethod
    def _variables(values: Values) -> dict[str, Any]:
        return {key: x for key, x in values.items() if type(key) is str and x is not DEAD}

    def _fork(self, state: State, limit: float) -> None:
        """Runs from the earliest position under its flag, and else from the others."""
        trace, site = self.trace, self.site
        way = state.ways.pop(first := min(state.ways))
        arms = [State(dict(state.variables), x) for x in ({first: way}, state.ways)]
        stacks = [x.stack for arm in arms for x in arm.ways.values()]
        snapshot = Snapshot([*state.variables.values(), *itertools.chain(*stacks)])
        state.variables, offset = {}, self.frame.offset
        if sum(scope.site == site for scope in trace.scope.outwards()) > 1:
            raise trace.unstage("it is in a recursive call", site)
        branch, slots = Branch(way.flag, site), dict[Hashable, Slot]()
        assigned: list[Values] = [{}, {}]
        with self._staging(site):
            while (behind := int(arms[1].first < arms[0].first)) in (0, 1):
                target = min(arms[1 - behind].first, limit)
                if arms[behind].first >= target:
                    break
                with trace.inside(branch.scopes[behind]):
                    assign_slots(slots, assigned[behind])
                    self.run(arms[behind], target)
                    assigned[behind] = snapshot.changes(slots)
                    assign_slots(slots, {})
            positions = sorted({*arms[0].ways, *arms[1].ways})
            formers = {key: slot.former for key, slot in slots.items()}
            given = [
                self._values(x, positions) | formers | y
                for x, y in zip(arms, assigned, strict=True)
            ]
            for values in given:
                slots |= (made := snapshot.made_since(values.values()))
                values |= {key: slot.former for key, slot in made.items()}
            self.frame.offset = offset
            merged = self.frame.relay(branch.merge, given)
        assign_slots(slots, merged)
        state.variables, state.ways = self._variables(merged), self._ways(merged, positions)
        self.site = site

    def _loop(self, state: State, loop: Loop, stack: list[Any], is_peeled: bool) -> None:
        site = self._site(loop.head)
        iterable: Iterable | None = None
        if loop.end is not None:
            stack[-1] = iterable = self.frame.relay(iterable_of, stack[-1])
        if not self.trace.is_reusable:
            return self._hand_over(state, loop, stack, iterable)
        unrolling = Unrolling(site, iterable)
        if unrolling.is_wanted and not is_peeled:
            location = self.frame.relay(caller_location)
            self._unroll(state, loop, stack, unrolling)
            return unrolling.remark(location)
        self.frame.relay(unrolling.note_staged)
        with self._staging(site):
            items = iterable and iterable.items and self.frame.relay(iterable.items)
            if items and self.trace.shapes.decide(items[0] - 1) is False:
                return state.arrive(loop.end or 0, Way(True, stack[:-1]))
            if self.trace.shapes.strategies.get(site) is Strategy.PEELED and not is_peeled:
                if iterable and items:
                    stack[-1:] = iterable.rest(), self.frame.relay(items[1], 0)
                return state.arrive(loop.head + 1, Way(True, stack))
            return self._stage(state, loop, stack, items or None)

    def _stage(self, state: State, loop: Loop, stack: list[Any], items: Any) -> None:
        routine, frame, offset = self.routine, self.frame, self.frame.offset
        assigned = routine.assigned_in(loop)
        before: Values = {name: state.variables.get(name, UNBOUND) for name in sorted(assigned)}
        read = routine.live[loop.head + 1]
        exits: set[int] = set()

        def step(counter: Index | None, values: Values) -> Values:
            item = [] if counter is None else [frame.relay(items[1], counter)]
            variables = state.variables | self._variables(values)
            inner = State(variables, {loop.head + 1: Way(True, [*stack, *item])})
            self.run(inner, loop.latch)
            exits.clear()
            exits.update(inner.ways.keys() - {loop.latch})
            given = self._values(inner, sorted(exits))
            way = inner.ways.get(loop.latch)
            given[GOES_ON] = way is not None and (way.flag if exits else True)
            frame.offset = offset
            return {key: x for key, x in given.items() if type(key) is not str or key in assigned}

        mentioned = routine.names_in(loop, "load", "load_cell", "store_cell")
        roots = [x for name, x in state.variables.items() if name in mentioned]
        roots += under_construction(stack)
        flags: Values = {("flag", at): False for at in range(loop.latch, routine.exit + 1)}
        carried: Values = {name: x for name, x in before.items() if name in read}
        body = Body(step, carried, before | flags, roots, not items or routine.can_leave(loop))
        site = self._site(loop.head)
        values = frame.relay(build_loop, site, items[0] if items else None, body)
        for name in assigned:
            state.variables.pop(name, None)
        state.variables |= self._variables(values)
        state.ways = self._ways(values, sorted(exits))
        if loop.end is not None:
            flag = Converted(values[GOES_ON], bool) if exits else True
            frame.relay(state.arrive, loop.end, Way(flag, stack[:-1]))
        elif not exits:
            raise self.trace.unstage("it never ends", site)
        self.site = site

    def _hand_over(
        self, state: State, loop: Loop, stack: list[Any], items: Iterable | None
    ) -> None:
        """Runs a loop of a single-use trace: compiled by itself, or else a step at a time."""
        frame, offset, breaks = self.frame, self.frame.offset, self.trace.breaks
        assert breaks is not None
        handover = Handover(self.routine, loop)

        def run_apart(recipe: Any, steps: int | None) -> bool:
            if (arguments := handover.arguments(state, stack)) is None:
                return False
            given = frame.function, loop.head, recipe, *arguments
            outcome = frame.relay(breaks.call_loop, self._site(loop.head), given, steps)
            if outcome is not None:
                handover.go_on(state, stack, outcome)
            return outcome is not None

        length = (items.length or 0) if items and items.recipe and items.items else 0
        is_long = not items or length > MOST_STEPS
        is_flat = items and not any(loop.head < at < loop.latch for at in self.routine.loops)
        if is_long and run_apart(items and items.recipe, length if is_flat else MANY_STEPS):
            return None
        iterator, may_leave = items and frame.relay(iter, frame.relay(items.real)), True
        for count in itertools.count():
            frame.offset = offset
            if may_leave and (not items or items.is_private) and breaks.count_step():
                if run_apart(iterator and (iterator,), None):
                    break
                may_leave = False
            if is_long and count:
                frame.relay(breaks.end_step)
            if iterator is not None:
                if (item := frame.relay(next, iterator, _DONE)) is _DONE:
                    return state.arrive(loop.end or 0, Way(True, stack[:-1]))
                is_counter = is_long and type(item) is int  # As an input, it compiles nothing.
                item = (
                    self.trace.captures.tracer_for(item, source_of(item), "")
                    if is_counter
                    else item
                )
            state.arrive(loop.head + 1, Way(True, [*stack, *([item] if iterator else [])]))
            self.run(state, loop.latch)
            if state.ways.pop(loop.latch, None) is None:
                break
        return None

    def _unroll(self, state: State, loop: Loop, stack: list[Any], unrolling: Unrolling) -> None:
        frame, offset = self.frame, self.frame.offset
        if loop.end is not None:
            iterator = frame.relay(iter, frame.relay(stack[-1].real))
        way: Way | None = Way(True, stack)
        with unrolling:
            while way is not None:
                frame.offset = offset
                if state.ways:
                    frame.relay(unrolling.note_uncertain, way.flag)
                if loop.end is not None:
                    if (item := frame.relay(next, iterator, _DONE)) is _DONE:
                        return frame.relay(state.arrive, loop.end, Way(way.flag, way.stack[:-1]))  # type: ignore[no-any-return]
                    way.stack.append(item)
                frame.relay(unrolling.note_step)
                state.arrive(loop.head + 1, way)
                self.run(state, loop.latch)
                way = state.ways.pop(loop.latch, None)
        return None
