"""Writes a Python function for numba: its lines, its names, and its index arithmetic.

All names are generated: nothing from the IR's own text reaches the source.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, DType
from fusec.dialects.index import Call, Expr, Index, from_terms, terms
from fusec.dialects.ranges import Conditions
from fusec.targets.python.primitives import Primitive, held_as


@dataclass(eq=False)
class Source:
    """One Python function, and what it calls."""

    name: str
    parameters: list[DType]
    result: DType | None = None
    text: str = ""
    primitives: set[Primitive] = field(default_factory=set)
    functions: dict[str, "Source"] = field(default_factory=dict)
    """The math functions. Each is written once however often it is used, which compiles faster."""
    callees: dict[str, object] = field(default_factory=dict)
    """The user's own jitted functions, by names that hold a hash of their code."""
    cluster: int = 1
    """The number of a GPU's blocks that must run together."""

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.functions.values()), self.text])


def type_name(dtype: DType) -> str:
    return "bool_" if dtype is BOOL else held_as(dtype).numpy_name


def python_function(
    source: Source,
    primitive: Callable[[Primitive], object],
    function: Callable[[Source], object],
    modules: Mapping[str, object],
) -> Any:
    """Returns the source as a function, with the given meanings for what it calls."""
    namespace = {"__name__": "fusec", "inf": math.inf, "nan": math.nan, **modules}
    namespace |= {type_name(d): d.numpy.type for d in dtypes.ALL if held_as(d) is d}
    namespace |= {each.name: primitive(each) for each in source.primitives}
    namespace |= {name: function(each) for name, each in source.functions.items()}
    namespace |= source.callees
    exec(compile(source.text, f"<{source.name}>", "exec"), namespace)
    return namespace[source.name]


def grouped(text: str) -> str:
    """Returns the expression in parentheses, if it needs them to be an operator's operand."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == " " and not depth:
            return f"({text})"
    return text


def sides_of(condition: Index) -> tuple[Index, Index]:
    """Returns `a` and `b` with no negative terms, such that the condition is `a >= b`."""
    above = from_terms({monomial: k for monomial, k in terms(condition).items() if k > 0})
    return above, above - condition


class FunctionWriter:
    """Writes indices as a person would, in Python's 64-bit arithmetic."""

    def __init__(self, source: Source, parameters: list[str]) -> None:
        self.source = source
        self.parameters = parameters
        self._lines = [f"def {source.name}({', '.join(parameters)}):"]
        self._depth = 1
        self._known: dict[object, str] = {}
        """The variable for each name of the IR, and each index or condition, that is in scope."""

    def finish(self) -> Source:
        self.source.text = "\n".join(self._lines) + "\n"
        return self.source

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def assign(self, text: str, stem: str = "v") -> str:
        name = f"{stem}{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        outer, count = dict(self._known), len(self._lines)
        self._depth += 1
        yield
        if len(self._lines) == count:
            self.line("pass")
        self._depth -= 1
        self._known = outer

    def call(self, primitive: Primitive, *operands: str) -> str:
        self.source.primitives.add(primitive)
        return f"{primitive.name}({', '.join(operands)})"

    def define(self, name: str, variable: str) -> None:
        """Makes a Python variable stand for a name of the IR."""
        if name in self._known:
            self._known = {key: x for key, x in self._known.items() if type(key) is str}
        self._known[name] = variable

    def index_variable(self, text: str) -> str:
        """Returns a variable that holds the integer expression, in the type of indices."""
        return self.assign(text, "at")

    def index(self, index: Index) -> str:
        return str(index) if isinstance(index, int) else self._sum(index)

    def _sum(self, index: Expr) -> str:
        if offset := index.terms.get((), 0):
            return f"{self.index(index - offset)} {'+' if offset > 0 else '-'} {abs(offset)}"
        text = ""
        for monomial, scale in sorted(index.terms.items(), key=lambda t: (t[1] < 0, t[0])):
            factors = [str(abs(scale))] * (abs(scale) != 1) + [*map(self._factor, monomial)]
            text += (" - " if scale < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip()

    def _factor(self, factor: str) -> str:
        if isinstance(factor, Call) and factor not in self._known:
            for call in factor.inner:  # From the inside out, as the nest may be deep.
                self._factor(call)
            self._known[factor] = self.index_variable(self._call(factor))
        return self._known[factor]

    def _call(self, call: Call) -> str:
        left, right = self.index(call.left), self.index(call.right)
        if call.function == "floordiv":
            return f"{grouped(left)} // {grouped(right)}"
        return f"{call.function}({left}, {right})"

    def holds(self, when: Conditions, *flags: str) -> str:
        """Returns the test that the flags are set and the conditions hold, or "" if none."""
        tests = (" >= ".join(map(self.index, sides_of(condition))) for condition in when)
        return " and ".join([*(map(grouped, flags) if when else flags), *tests])
