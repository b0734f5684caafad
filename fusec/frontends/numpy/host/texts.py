"""Text that is made from tracers, on its way to `print`.

Python wants a real string at once, so it gets a placeholder, which `print` turns back into the call
that makes the text. That is right only if nothing else sees the string, which the bytecode shows.
"""

import operator
import re
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from fusec._private.bytecode import NULL, Step, Unknown, decode, join_strings
from fusec._private.cpython import instruction_of
from fusec.frontends.numpy.control.routines import target_of
from fusec.frontends.numpy.frames import traced_frame
from fusec.frontends.numpy.host.templates import Later, Unsuitable, snapshot

_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
_BUILTINS = {"print": print, "str": str, "repr": repr, "format": format}


class _Text(NamedTuple):
    """A string on the stack. Each of its makers is an instruction's offset and a formatter."""

    makers: frozenset[tuple[int, Any]] = frozenset()
    constant: str | None = None


def _joined(parts: Sequence[Any], *makers: tuple[int, Any]) -> _Text:
    return _Text(frozenset(makers).union(*(x.makers for x in parts if type(x) is _Text)))


def _result(function: Any, operands: Sequence[Any], offset: int) -> Any:
    """Returns what is known of a call's result, or None. Only joining keeps placeholders whole."""
    texts = [type(x) is _Text for x in operands]
    is_literal = texts[:1] == [True] and operands[0].constant is not None
    if function is join_strings or (function is operator.add and all(texts)):
        return _joined(operands)
    if function is getattr and is_literal and operands[1] == _Text(constant="format"):
        return str.format
    if function is str.format or (function is operator.mod and is_literal):
        return _joined((), (offset, format if function is str.format else function))
    if function is format and operands[1:] in ([], [_Text(constant="")]):
        return _joined(operands[:1], (offset, format))
    return _joined((), (offset, function)) if function in (format, repr, str) else None


def _printed_in(steps: Sequence[Step], shadowed: frozenset[str]) -> set[tuple[int, Any]]:
    found: set[tuple[int, Any]] = set()
    stack: list[Any] = []
    targets = set(map(target_of, steps))

    def taken(count: int) -> list[Any]:
        return [stack.pop() if stack else None for _ in range(count)][::-1]

    for number, (kind, argument, offset) in enumerate(steps):
        stack = [] if number in targets else stack
        if kind == "push":
            stack.append(_Text(constant=argument) if type(argument) is str else argument)
        elif kind in ("load", "load_cell", "load_global"):
            is_builtin = kind == "load_global" and argument not in shadowed
            stack.append(_BUILTINS.get(argument) if is_builtin else None)
        elif kind in ("apply", "build"):
            stack.append(_result(argument[0], taken(argument[1]), offset))
        elif kind == "swap":
            values = taken(argument)
            stack += values[-1], *values[1:-1], values[0]
        elif kind == "call":
            callee, *values = (x for x in taken(argument[0] + 2) if x is not NULL)
            if callee is print:
                found |= _joined(values).makers
            stack.append(_result(callee, values, offset))
        else:
            stack = []
    return found


@lru_cache(maxsize=256)
def _printed(code: CodeType, shadowed: frozenset[str]) -> dict[int, set[Any]]:
    """Returns, for each step's offset, the formatters whose text goes from it only to `print`."""
    try:
        steps = decode(code, {})
    except Unknown:
        return {}
    found: dict[int, set[Any]] = {step.offset: set() for step in steps}
    for offset, formatter in _printed_in(steps, shadowed):
        found[offset].add(formatter)
    return found


def _is_printed(formatter: Any) -> bool:
    if (frame := traced_frame()) is None:
        return False
    code, at = instruction_of(frame.f_code, frame.f_lasti)
    names = (*frame.f_globals, *frame.f_globals.real)  # type: ignore[attr-defined]
    printed = _printed(code, frozenset(_BUILTINS).intersection(names))
    # CPython may make a call at the instruction before its step.
    return formatter in next((x for offset, x in printed.items() if offset >= at), ())


def is_print_builtin() -> bool:
    """Returns whether the running code calls `print` by that name, so a rerun can skip it."""
    if (frame := traced_frame()) is None:
        return False
    is_shadowed = "print" in frame.f_globals.real  # type: ignore[attr-defined]
    return "print" in instruction_of(frame.f_code, 0)[0].co_names and not is_shadowed


class Texts:
    """The placeholders of one trace."""

    def __init__(self) -> None:
        self._calls: list[Later] = []

    def placeholder(self, formatter: Any, args: Sequence[Any]) -> str:
        if not _is_printed(formatter):
            raise Unsuitable
        try:
            self._calls.append(Later(formatter, tuple(map(self.restored, snapshot(tuple(args))))))
        except LookupError:
            raise Unsuitable from None
        return f"\ue000{len(self._calls) - 1}\ue001"

    def is_in(self, value: Any) -> bool:
        return bool(self._calls) and type(value) is str and bool(_PLACEHOLDER.search(value))

    def restored(self, value: Any) -> Any:
        """Returns the value or, for a string with placeholders, the call that makes its text."""
        if not self.is_in(value):
            return value
        parts: list[Any] = _PLACEHOLDER.split(value)
        parts[1::2] = (self._calls[int(number)] for number in parts[1::2])
        return Later(str.join, ("", tuple(parts)))
