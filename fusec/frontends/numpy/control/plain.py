"""Runs one loop of a function on real values, where the function itself has already begun.

Python cannot enter a function in the middle, so this does, some ten times slower.
"""

import builtins
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from fusec._private.bytecode import NULL
from fusec.frontends.numpy.control.frames import Frame
from fusec.frontends.numpy.control.routines import Loop, Routine

_DONE = object()


class _PlainFrame(Frame):
    def compute(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.relay(function, *args, **kwargs)

    def truth(self, site: Any) -> bool:
        return self.relay(bool, self.stack.pop())  # type: ignore[no-any-return]

    def _load_global(self, name: str) -> None:
        if name in self.function.__globals__ or not hasattr(builtins, name):
            super()._load_global(name)
        else:
            self._push(getattr(builtins, name))

    def _import(self, name: str) -> None:
        level, names = self.taken(2)
        self._push(builtins.__import__(name, self.function.__globals__, None, names, level))

    def _apply(self, how: tuple[Callable[..., Any], int]) -> None:
        self._push(self.relay(how[0], *self.taken(how[1])))

    def _new_list(self, count: int) -> None:
        self._push(self.taken(count))

    def _is(self, _: None) -> None:
        self._apply((operator.is_, 2))

    def _called(self, slots: Sequence[Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.relay(*(each for each in slots if each is not NULL), *args, **kwargs)


def run_plainly(
    function: FunctionType,
    routine: Routine,
    loop: Loop,
    variables: dict[str, Any],
    stack: list[Any],
) -> int:
    """Runs the loop from its head, and returns the position that it leaves for."""
    frame, position = _PlainFrame(function, NotImplemented), loop.head
    frame.stack, frame.variables = stack, variables
    while position <= loop.latch:
        kind, argument, frame.offset = step = routine.steps[position]
        position += 1
        if kind == "for":
            if (item := frame.relay(next, stack[-1], _DONE)) is _DONE:
                position, _ = argument, stack.pop()
            else:
                stack.append(item)
        elif kind == "jump" or (kind == "jump_if" and frame.truth(None) == argument[1]):
            position = argument if kind == "jump" else argument[0]
        elif kind == "latch":
            position = routine.loops[position - 1].head
        elif kind == "return":
            position, stack[:] = routine.exit, stack[-1:]
        elif kind == "iterate":
            stack.append(frame.relay(iter, stack.pop()))
        elif kind not in ("loop", "jump_if"):
            frame.run(step)
    return position
