"""The function that runs one loop of another, for a call that has a graph break elsewhere."""

import operator
from types import CellType
from typing import Any

from fusec._private.cpython import facts_of
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.scopes import traced_copy
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.control.frames import State, Way
from fusec.frontends.numpy.control.handover import Handover
from fusec.frontends.numpy.control.interpreter import Interpreter
from fusec.frontends.numpy.control.iterables import Recipe, made_from
from fusec.frontends.numpy.control.plain import run_plainly
from fusec.frontends.numpy.control.routines import routine_of
from fusec.frontends.numpy.trace import active_trace


def _as_variable(value: Any) -> Any:
    if not is_proxy(value) or (watcher := watcher_of(value)).kind is not CellType:
        return value
    return watcher.captures.watch_cell(watcher.real, watcher.source, "a variable")


def run_loop(
    function: Any,
    head: int,
    recipe: Recipe | None,
    values: tuple[Any, ...],
    beneath: tuple[str, ...],
) -> tuple[Any, ...]:
    """Runs the function's loop that starts at `head`, on tracers or on real values."""
    if is_traced := (trace := active_trace()) is not None:
        function = traced_copy(function)
        trace.captures.note_calling(facts_of(function.__code__))
    routine = routine_of(function.__code__, function.__code__.co_filename)
    assert routine is not None
    handover = Handover(routine, loop := routine.loops[operator.index(head)])
    state, stack = State(handover.variables([*map(_as_variable, values)])), list[Any](beneath)
    if recipe is not None:
        stack.append(made_from(recipe) if is_traced else iter(made_from(recipe)))
    if is_traced:
        state.arrive(loop.head, Way(True, stack))
        Interpreter(function, routine).run(state, loop.latch + 1)
    else:
        position = run_plainly(function, routine, loop, state.variables, stack)
        state.arrive(position, Way(True, stack))
    return handover.outcome(state)
