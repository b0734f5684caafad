"""The Python half of a traced function, which is run on every call.

It fetches the inputs from the arguments and from wherever else the function found them, checks
that whatever the trace relied on still holds, does the arithmetic on plain numbers, calls the
kernels and packs the results. Nothing of the user's is written into its text but identifiers.
"""

from __future__ import annotations

import keyword
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from fusec.frontends.numpy.frames import user_location

MISS: Any = object()
"""What a script returns if the trace does not apply."""


@dataclass(eq=False)
class Source:
    """A Python expression: a template with a `{}` for each operand, or else a constant."""

    template: str | None
    operands: tuple[Source, ...] = ()
    constant: Any = None
    is_late: bool = False
    """Whether it must wait until the kernels have run."""
    checks: list[Source] = field(default_factory=list)
    """Guards: conditions to test whenever the value is used."""
    place: LocationAttr | None = None
    """For a guard, the line that made it necessary."""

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

    def check(self, template: str, *others: object) -> Source:
        self.checks.append(guard := expression(template, self, *others))
        guard.place = user_location()
        return self


_MISS = Source("MISS")
_OF_GUARDS = "(ArithmeticError, AttributeError, LookupError, TypeError, ValueError)"
"""The errors that mean a miss. Another, such as a signal handler's TimeoutError, must get out."""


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


def ancestors(sources: Iterable[Source]) -> dict[Source, None]:
    """The sources with all that they are computed from, operands first."""
    found: dict[Source, None] = {}
    pending = [(source, False) for source in reversed(list(sources))]
    while pending:
        source, is_ready = pending.pop()
        if is_ready:
            found[source] = None
        elif source not in found:
            pending += [
                (source, True),
                *((operand, False) for operand in reversed(source.operands)),
            ]
    return found


@lru_cache(maxsize=1024)
def _function_of(template: str, count: int) -> Callable[..., Any]:
    names = [f"v{n}" for n in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", {})  # type: ignore[no-any-return]


def evaluate(sources: Sequence[Source]) -> list[Any]:
    """For a trace that serves one call: runs each expression once, and tests no guard."""
    for source in ancestors(sources):
        if source.template is not None:
            function = _function_of(source.template, len(source.operands))
            source.fold(function(*(operand.constant for operand in source.operands)))
    return [source.constant for source in sources]


class Script:
    def __init__(self) -> None:
        self.args, self.kwargs = Source("args"), Source("kwargs")
        self.results = Source("results", is_late=True)
        self.needed: list[Source] = [self.args, self.kwargs]
        """Evaluated on every call for the sake of their checks."""

    def require(self, condition: Source) -> None:
        """Adds a guard. It is tested in line, without a variable for its outcome."""
        condition.place = user_location()
        self.needed.append(Source("None", condition.operands, checks=[condition]))

    def require_same(self, source: Source, value: Any) -> None:
        """Ties the trace to one object, without keeping that alive."""
        if type(value).__weakrefoffset__:
            self.require(expression("{} is {}() is not None", source, weakref.ref(value)))
        else:
            self.require(expression("{} is {}", source, value))

    def failed_guard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LocationAttr | None:
        """The line behind the first guard that a call fails, if that is known."""
        writer = _Writer({}, lambda guard: source_of(guard.place))
        lines = [line for source in ancestors(self.needed) for line in writer.lines(source)]
        body = [f"    {line}" for line in ("pass", *lines)]
        blame = writer.define(["try:", *body, "except Exception:", "    pass"])
        return blame(args, kwargs)  # type: ignore[no-any-return]

    def build(
        self,
        inputs: Sequence[Source],
        effects: Sequence[Source],
        returned: Source,
        run: Callable[..., Any],
        run_slowly: Callable[..., Any],
        on_error: Callable[[Exception], object] = id,
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """`run` may return None to ask for `run_slowly`, which may return MISS.

        `on_error` sees what either of them raises.
        """
        names = {"MISS": MISS, "run": run, "run_slowly": run_slowly, "on_error": on_error}
        writer = _Writer(names, lambda _: _MISS)
        stored = [operand for effect in effects for operand in effect.operands]
        everything = ancestors([*self.needed, *inputs, *stored, returned, *effects])
        early = [line for s in everything if not s.is_late for line in writer.lines(s)]
        arguments = ", ".join(writer.name(source) for source in inputs)
        return writer.define(
            [
                "try:",
                *(f"    {line}" for line in early),
                f"except {_OF_GUARDS}:",
                "    return MISS",
                "try:",
                f"    results = run({arguments})",
                f"    if results is None and (results := run_slowly({arguments})) is MISS:",
                "        return MISS",
                "except Exception as error:",
                "    on_error(error)",
                "    raise",
                *(line for s in everything if s.is_late for line in writer.lines(s)),
                f"return {writer.name(returned)}",
            ]
        )


class _Writer:
    def __init__(self, namespace: dict[str, Any], on_failure: Callable[[Source], Source]) -> None:
        self.namespace = namespace
        self.on_failure = on_failure
        self.names: dict[Source, str] = {}

    def name(self, source: Source) -> str:
        if (
            source.template is None
            and type(source.constant) is int
            and 0 <= source.constant < 1 << 63
        ):
            return str(source.constant)
        if source not in self.names:
            is_plain = source.template is not None and source.template.isidentifier()
            self.names[source] = str(source.template) if is_plain else f"v{len(self.names)}"
            if source.template is None:
                self.namespace[self.names[source]] = source.constant
        return self.names[source]

    def _text(self, source: Source) -> str:
        assert source.template is not None
        return source.template.format(*map(self.name, source.operands))

    def lines(self, source: Source) -> list[str]:
        name = self.name(source)
        fetch = [] if source.template in (None, name) else [f"{name} = {self._text(source)}"]
        return fetch + [
            f"if not ({self._text(guard)}): return {self.name(self.on_failure(guard))}"
            for guard in source.checks
        ]

    def define(self, body: Sequence[str]) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        text = "\n    ".join(["def script(args, kwargs):", *body])
        exec(compile(text, "<fusec>", "exec"), self.namespace)
        return self.namespace.pop("script")  # type: ignore[no-any-return]
