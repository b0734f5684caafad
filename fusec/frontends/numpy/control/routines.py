"""A function's steps, with its loops marked so that every jump goes forwards.

for i in it:          loop    takes the next item, or leaves for the end
    body      ->      body    `continue` goes to the latch, and `break` past it
                      latch   goes back to the loop
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

from fusec._private.bytecode import Step, Unknown, decode, has_handlers
from fusec.dialects.lazy import cached_property
from fusec.frontends.numpy.control.choices import NOTHING

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEED_A_FRAME = {"super", "locals", "vars", "dir", "_getframe", "currentframe"}
_FOLDS = {"sum", "min", "max"}
_TOTAL = ".total"
Fold = Callable[..., Any]
"""Python's `sum`, or the tracer for its `min` or `max`."""


@dataclass
class Loop:
    head: int
    latch: int
    end: int | None
    """Where a `for` goes once its items are used up. A `while` has None."""


def target_of(step: Step) -> int | None:
    if step.kind == "jump_if":
        return step.argument[0]  # type: ignore[no-any-return]
    return step.argument if step.kind in ("jump", "for") else None


def _spans(steps: list[Step]) -> dict[int, int] | None:
    """Returns the last step of each loop by its first, or None if jumps lead into a loop."""
    jumps = [(n, target) for n, step in enumerate(steps) if (target := target_of(step)) is not None]
    spans = {target: source for source, target in jumps if target <= source}
    for first in sorted(spans, reverse=True):  # A loop covers those that start inside it.
        spans[first] = max(last for x, last in spans.items() if first <= x <= spans[first])
    for first, last in spans.items():
        if any(first < to <= last and not first <= source <= last for source, to in jumps):
            return None
    return spans


class Routine:
    def __init__(self, code: CodeType, steps: list[Step], spans: dict[int, int]) -> None:
        self.code = code
        self.steps: list[Step] = []
        self.loops: dict[int, Loop] = {}
        """The loops, under both the head and the latch."""
        starts, sources, latches = dict[int, int](), dict[int, int](), dict[int, int]()
        for number, step in enumerate(steps):
            starts[number] = len(self.steps)
            is_for = step.kind == "for"
            if number in spans and not is_for:
                self.steps.append(Step("loop", None, step.offset))
            sources[len(self.steps)] = number
            self.steps.append(step)
            closed = [first for first, last in spans.items() if last == number]
            if closed and step.kind != "jump":
                sources[len(self.steps)] = number
                self.steps.append(Step("jump", number + 1, step.offset))
            for first in sorted(closed, reverse=True):
                latches[first] = len(self.steps)
                self.steps.append(Step("latch", None, steps[first].offset))
        for at, source in sources.items():
            if (target := target_of(step := self.steps[at])) is not None:
                to = latches[target] if target <= source else starts[target]
                moved = (to, step.argument[1]) if step.kind == "jump_if" else to
                self.steps[at] = step._replace(argument=moved)
        for first, latch in latches.items():
            head = starts[first]
            self.loops[head] = self.loops[latch] = Loop(head, latch, target_of(self.steps[head]))
        self.exit = len(self.steps)
        """The position that a `return` goes to."""

    def _successors(self, at: int) -> Iterator[int]:
        step = self.steps[at]
        if (target := target_of(step)) is not None:
            yield target
        if step.kind in ("latch", "return"):
            yield self.loops[at].head if step.kind == "latch" else self.exit
        elif step.kind not in ("jump", "raise"):
            yield at + 1

    @cached_property
    def live(self) -> list[frozenset[str]]:
        """For each position, the variables that may be read before they are assigned."""
        cells = frozenset((*self.code.co_cellvars, *self.code.co_freevars))
        live, has_changed = [cells] * (self.exit + 1), True
        while has_changed:
            has_changed = False
            for at in reversed(range(self.exit)):
                kind, name, _ = self.steps[at]
                names = cells.union(*(live[each] for each in self._successors(at)))
                if kind in ("load", "delete", "take"):
                    names |= {name}
                elif kind == "store" and name not in cells:
                    names -= {name}
                has_changed, live[at] = has_changed or names != live[at], names
        return live

    def only_raises(self, at: int) -> bool:
        """Returns whether the steps from here lead straight to a `raise`."""
        while at < self.exit and len(following := [*self._successors(at)]) == 1:
            at = following[0] if following[0] > at else self.exit
        return at < self.exit and self.steps[at].kind == "raise"

    def names_in(self, loop: Loop, *kinds: str) -> set[str]:
        """Returns the variables that the loop's steps of these kinds name."""
        return {step.argument for step in self.steps[loop.head : loop.latch] if step.kind in kinds}

    def assigned_in(self, loop: Loop) -> set[str]:
        return self.names_in(loop, "store", "delete", "take")

    @property
    def may_be_long(self) -> bool:
        """True if it has a `while`, or a `for` and a use of `range`."""
        has_range = not {"range", "prange"}.isdisjoint(self.code.co_names)
        return any(loop.end is None or has_range for loop in self.loops.values())

    def can_leave(self, loop: Loop) -> bool:
        """Returns whether the loop has a `break` or a `return`."""
        targets = (to for at in range(loop.head + 1, loop.latch) for to in self._successors(at))
        return any(to > loop.latch and not self.only_raises(to) for to in targets)

    @cached_property
    def is_straight(self) -> bool:
        """True if it has no jump, no function of its own, and no call that may be a loop."""
        return _FOLDS.isdisjoint(
            x.argument for x in self.steps if x.kind == "load_global"
        ) and not any(
            step.kind in ("jump_if", "for", "loop", "make_function") for step in self.steps
        )


def _folding(fold: Fold) -> dict[str, list[tuple[str, Any]]]:
    """Returns the steps with which a generator expression gives its total, and not its items."""
    combine = operator.add if fold is sum else fold
    return {
        "start": [("push", 0 if fold is sum else NOTHING), ("store", _TOTAL), ("push", None)],
        "yield": [
            ("load", _TOTAL),
            ("swap", 2),
            ("apply", (combine, 2)),
            ("store", _TOTAL),
            ("push", None),
        ],
        "return": [("pop", None), ("load", _TOTAL), ("return", None)],
    }


def has_long_loops(function: Any, depth: int = 3) -> bool:
    """Returns whether a function, or one of its globals that it names, may have a long loop."""
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType or not depth:
        return False
    code, scope = function.__code__, function.__globals__
    if (routine := routine_of(code, code.co_filename)) is not None and routine.may_be_long:
        return True
    named = (scope.get(name) for name in code.co_names)
    own = (x for x in named if type(x) is FunctionType and x.__globals__ is scope)
    return any(has_long_loops(each, depth - 1) for each in own)


def needs_python(code: CodeType) -> bool:
    """Returns whether a single-use trace could only unroll the code's loops, however long."""
    routine = routine_of(code, code.co_filename)
    return routine is not None and routine.may_be_long and has_handlers(code)


@lru_cache(maxsize=1024)
def routine_of(code: CodeType, file: str, fold: Fold | None = None) -> Routine | None:
    """Returns the code's routine, or None if only Python can run it. Equal codes differ by file."""
    if (code.co_flags & _SUSPENDS and fold is None) or _NEED_A_FRAME.intersection(code.co_names):
        return None
    try:
        steps = decode(code, {} if fold is None else _folding(fold))
    except Unknown:
        return None
    return None if (spans := _spans(steps)) is None else Routine(code, steps, spans)
