"""The Python half of a trace: expressions for the values that each call fetches, and the guards.

A guard is a condition that the trace relied on. `api/guard_function.py` turns these into code.
"""

from __future__ import annotations

import keyword
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from fusec.frontends.numpy.frames import user_location


@dataclass(eq=False)
class Source:
    """A Python expression: a template with a `{}` for each operand, or else a constant."""

    template: str | None
    operands: tuple[Source, ...] = ()
    constant: Any = None
    is_late: bool = False
    """True if the expression can be evaluated only after the kernels have run."""
    checks: list[Source] = field(default_factory=list)
    """The guards to test whenever the value is used."""
    place: LocationAttr | None = None
    """The line that made a guard necessary."""

    @property
    def is_constant(self) -> bool:
        return self.template is None

    def fold(self, value: Any) -> None:
        self.template, self.operands, self.constant = None, (), value

    def item(self, key: object) -> Source:
        return expression("{}[{}]", self, key)

    def attribute(self, name: str) -> Source:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return expression(f"({{}}).{name}", self) if is_plain else call(getattr, self, name)


def source_of(value: object) -> Source:
    return value if type(value) is Source else Source(None, constant=value)


def expression(template: str, *operands: object, late: bool = False) -> Source:
    sources = tuple(map(source_of, operands))
    return Source(template, sources, is_late=late or any(each.is_late for each in sources))


def call(function: object, *arguments: object, late: bool = False) -> Source:
    return expression(
        f"{{}}({', '.join(['{}'] * len(arguments))})", function, *arguments, late=late
    )


def tuple_of(items: Sequence[object]) -> Source:
    return expression(f"({'{}, ' * len(items)})", *items)


class Guards:
    """The guards of one trace. A single-use trace records none."""

    def __init__(self, is_recording: bool) -> None:
        self.is_recording = is_recording
        self.args, self.kwargs = Source("args"), Source("kwargs")
        self.results = Source("results", is_late=True)
        self.needed: list[Source] = [self.args, self.kwargs]
        """The expressions that every call evaluates, for the sake of their guards."""

    def check(self, source: Source, template: str, *others: object) -> None:
        """Adds a guard on the source, which is tested before anything is computed from it."""
        if self.is_recording:
            source.checks.append(guard := expression(template, source, *others))
            guard.place = user_location()
            self.needed.append(source)

    def require(self, condition: Source) -> None:
        """Adds a guard. It is tested in line, without a variable for its outcome."""
        if self.is_recording:
            condition.place = user_location()
            self.needed.append(Source("None", condition.operands, checks=[condition]))

    def require_same(self, source: Source, value: Any) -> None:
        """Guards on an object's identity, without keeping the object alive."""
        if type(value).__weakrefoffset__:
            self.require(expression("{} is {}() is not None", source, weakref.ref(value)))
        else:
            self.require(expression("{} is {}", source, value))
