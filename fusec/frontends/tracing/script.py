"""The Python half of a traced function, which is run on every call.

It fetches the inputs from the arguments and from wherever else the function found them, checks
that whatever the trace relied on still holds, does the arithmetic on plain numbers, calls the
kernels and packs the results. Nothing of the user's is written into its text but identifiers.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    """Conditions to test whenever the value is used."""

    def item(self, key: object) -> Source:
        return expression("{}[{}]", self, key)

    def attribute(self, name: str) -> Source:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return expression(f"({{}}).{name}", self) if is_plain else call(getattr, self, name)

    def check(self, template: str, *others: object) -> Source:
        self.checks.append(expression(template, self, *others))
        return self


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


class Script:
    def __init__(self) -> None:
        self.args, self.kwargs = Source("args"), Source("kwargs")
        self.results = Source("results", is_late=True)
        self.needed: list[Source] = [self.args, self.kwargs]
        """Evaluated on every call for the sake of their checks."""

    def require(self, condition: Source) -> None:
        self.needed.append(condition.check("{}"))

    def build(
        self,
        inputs: Sequence[Source],
        effects: Sequence[Source],
        returned: Source,
        run: Callable[..., Any],
        run_slowly: Callable[..., Any],
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """`run` may return None to ask for `run_slowly`, which may return MISS."""
        writer = _Writer({"MISS": MISS, "run": run, "run_slowly": run_slowly})
        stored = [operand for effect in effects for operand in effect.operands]
        everything = ancestors([*self.needed, *inputs, *stored, returned, *effects])
        early = [line for s in everything if not s.is_late for line in writer.lines(s)]
        arguments = ", ".join(writer.name(source) for source in inputs)
        lines = [
            "def script(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in early),
            "    except Exception:",
            "        return MISS",
            f"    results = run({arguments})",
            f"    if results is None and (results := run_slowly({arguments})) is MISS:",
            "        return MISS",
            *(f"    {line}" for s in everything if s.is_late for line in writer.lines(s)),
            f"    return {writer.name(returned)}",
        ]
        exec(compile("\n".join(lines), "<fusec>", "exec"), writer.namespace)
        return writer.namespace["script"]  # type: ignore[no-any-return]


class _Writer:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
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
        return fetch + [f"if not ({self._text(check)}): return MISS" for check in source.checks]
