"""Generates the Python function that makes each call of a trace.

It fetches the inputs from the arguments and from wherever else the traced function found them,
tests the guards, does the arithmetic on plain numbers, calls the kernels, repeats the stores and
packs the results. Nothing of the user's is written into its text but identifiers.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.guards import Guards, Source, source_of
from fusec.frontends.numpy.tracer import Arguments, Call, Fallback, Keywords, Traced

MISS: Any = object()
"""The result of a guard function for a call that fails its guards."""
_MISS = Source("MISS")
_OF_GUARDS = "(ArithmeticError, AttributeError, LookupError, TypeError, ValueError)"
"""The errors that count as a failed guard.

Another, such as a signal handler's TimeoutError, must get out.
"""


def _ancestors(sources: Sequence[Source]) -> dict[Source, None]:
    """Returns the sources with all that they are computed from, operands first."""
    found: dict[Source, None] = {}
    pending = [(source, False) for source in reversed(sources)]
    while pending:
        source, is_ready = pending.pop()
        if is_ready:
            found[source] = None
        elif source not in found:
            pending += [(source, True), *((x, False) for x in reversed(source.operands))]
    return found


@lru_cache(maxsize=1024)
def _function_of(template: str, count: int) -> Callable[..., Any]:
    names = [f"v{n}" for n in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", {})  # type: ignore[no-any-return]


def evaluate(sources: Sequence[Source]) -> list[Any]:
    """Evaluates each expression once and tests no guard, for a single-use trace."""
    for source in _ancestors(sources):
        if source.template is not None:
            function = _function_of(source.template, len(source.operands))
            source.fold(function(*(operand.constant for operand in source.operands)))
    return [source.constant for source in sources]


def _generate(
    guards: Guards,
    inputs: Sequence[Source],
    effects: Sequence[Source],
    returned: Source,
    run: Callable[..., Any],
    run_slowly: Callable[..., Any],
    on_error: Callable[[Exception], object] = id,
) -> Call:
    names = {"MISS": MISS, "run": run, "run_slowly": run_slowly, "on_error": on_error}
    writer = _Writer(names, lambda _: _MISS)
    stored = [operand for effect in effects for operand in effect.operands]
    everything = _ancestors([*guards.needed, *inputs, *stored, returned, *effects])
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


def for_trace(
    traced: Traced,
    run: Callable[..., Any],
    run_slowly: Callable[..., Any],
    on_error: Callable[[Exception], object],
) -> Call:
    """Returns the function that makes a call with the trace's graph, or gives MISS.

    `run` may return None to ask for `run_slowly`, which may return MISS. `on_error` sees what
    either of them raises. If the graph has host calls, both first take the objects for those.
    """
    inputs = [traced.objects, *traced.sources] if traced.host_calls else traced.sources
    parts = traced.guards, inputs, traced.effects, traced.returned
    return _generate(*parts, run, run_slowly, on_error)


def for_fallback(fallback: Fallback) -> Call:
    """Returns a function that gives the fallback for a call that passes its guards, or MISS."""
    return _generate(fallback.guards, [], [], source_of(fallback), tuple, tuple)


def _gather(*values: Any) -> tuple[Any, ...]:
    return values


def graph_inputs(traced: Traced, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
    """Returns the arguments that a call would give the trace's graph."""
    fetch = _generate(traced.guards, traced.sources, [], traced.guards.results, _gather, _gather)
    if (inputs := fetch(args, kwargs)) is MISS:
        raise FusecError("what the function reads changed as it was traced", traced.graph.location)
    return tuple(inputs)


def failed_guard(guards: Guards, args: Arguments, kwargs: Keywords) -> LocationAttr | None:
    """Returns the line behind the first guard that a call fails, if that is known."""
    writer = _Writer({}, lambda guard: source_of(guard.place))
    lines = [line for source in _ancestors(guards.needed) for line in writer.lines(source)]
    body = [f"    {line}" for line in ("pass", *lines)]
    blame = writer.define(["try:", *body, "except Exception:", "    pass"])
    return blame(args, kwargs)  # type: ignore[no-any-return]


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

    def define(self, body: Sequence[str]) -> Call:
        text = "\n    ".join(["def guarded(args, kwargs):", *body])
        exec(compile(text, "<fusec>", "exec"), self.namespace)
        return self.namespace.pop("guarded")  # type: ignore[no-any-return]
