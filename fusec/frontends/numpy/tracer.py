"""Traces one call of a function: for reuse if its world is closed, and else for that call alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp

from fusec.dialects.errors import ERRORS, FusecError, located, recorded_errors
from fusec.frontends.numpy.breaks import Breaks, Runner
from fusec.frontends.numpy.capture.aliasing import require_distinct
from fusec.frontends.numpy.capture.captures import Captures
from fusec.frontends.numpy.dispatch import Dispatch
from fusec.frontends.numpy.frames import blame, has_reached_traced_code, is_from_real_code
from fusec.frontends.numpy.results import Results, is_stand_in
from fusec.frontends.numpy.script import MISS, Script, Source, call, expression, source_of
from fusec.frontends.numpy.shapes import Retrace, Shapes
from fusec.frontends.numpy.storage import finished_graph
from fusec.frontends.numpy.trace import Interruption, Trace
from fusec.runtime.cuda.arrays import DeviceArray

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Call = Callable[[Arguments, Keywords], Any]


@dataclass
class Traced:
    """A trace that serves every call which passes its guards."""

    graph: FuncOp
    shapes: Shapes
    guards: Script
    sources: list[Source]
    """Of the graph's arguments."""
    effects: list[Source]
    returned: Source
    is_on_device: bool
    is_pure: bool
    """Whether an error would end the plain function with nothing done."""
    input_bytes: int

    def script(self, *runners: Callable[..., Any]) -> Call:
        return self.guards.build(self.sources, self.effects, self.returned, *runners)

    def inputs(self, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        """What the graph would be called with."""
        script = self.guards.build(self.sources, [], self.guards.results, _gather, _gather)
        if (inputs := script(args, kwargs)) is MISS:
            raise FusecError(
                "what the function reads changed as it was traced", self.graph.location
            )
        return tuple(inputs)


@dataclass
class Fallback:
    """Why calls that pass some guards can reuse no trace. They have none of its effects yet."""

    cause: str
    place: LocationAttr | str | None
    is_traced: bool
    """Whether such a call is traced by itself, rather than run unjitted."""
    guards: Script
    is_on_device: bool
    error: Exception | None = None
    """What tracing raised. The plain function will probably raise it too."""

    def as_error(self) -> FusecError:
        how = "is traced on every call" if self.is_traced else "runs unjitted"
        return FusecError(f"{self.cause}, so the function {how}", self.place)


def _gather(*values: Any) -> tuple[Any, ...]:
    return values


def _described(array: Any) -> Any:
    return array.layout if type(array) is DeviceArray else array


def _layout(array: Any) -> object:
    array = _described(array)
    return array.flags.c_contiguous or (array.shape, array.strides)


def _type(array: Any) -> object:
    return _described(array).shape, _described(array).dtype


def _require_same(trace: Trace, measure: Callable[[Any], object]) -> None:
    for storage in trace.live_storages():
        if storage.source is not None:
            now = call(measure, storage.source)
            trace.script.require(expression("{} == {}", now, measure(storage.example)))


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    skipped = int(hasattr(function, "__self__"))
    named = list(code.co_varnames[skipped : code.co_argcount]) if code else []
    return [*named, *(f"args[{n}]" for n in range(len(named), count))]


@contextmanager
def _tracing(
    function: Callable[..., Any],
    shapes: Shapes,
    location: LocationAttr,
    copies_arrays: bool = False,
) -> Iterator[Captures]:
    trace = Trace(shapes, Dispatch(), location)
    home = (getattr(function, "__module__", None) or "__main__").partition(".")[0]
    home = "__main__" if home in ("numpy", "fusec") else home
    trace.captures = captures = Captures(trace, home, copies_arrays)
    try:
        with trace.activated():
            yield captures
    finally:
        captures.close()
        trace.close()


def _call(captures: Captures, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    script, names = captures.trace.script, _argument_names(function, len(args))
    script.args.check("len({}) == {}", len(args))
    script.kwargs.check("[*{}] == {}" if kwargs else "not {}", list(kwargs))
    positional = [captures.stand_in(x, script.args.item(n), names[n]) for n, x in enumerate(args)]
    named = {k: captures.stand_in(x, script.kwargs.item(k), k) for k, x in kwargs.items()}
    name = getattr(function, "__name__", "the function")
    return captures.stand_in(function, source_of(function), name)(*positional, **named)


def _finish(captures: Captures, returned: Any) -> Traced:
    trace = captures.trace
    results = Results(captures, returned)
    require_distinct(captures)
    graph = finished_graph(trace, results.outputs)
    # Whether a reshape copies shows only if an array is written to afterwards.
    if trace.relies_on_layout and trace.mutates:
        _require_same(trace, _layout)
    return Traced(
        graph,
        trace.shapes,
        trace.script,
        list(trace.inputs),
        results.effects,
        results.returned,
        trace.is_on_device,
        not (captures.has_handlers or captures.printed or captures.has_written()),
        sum(storage.example.nbytes for storage in trace.input_storages),
    )


def _at_users_line(error: Exception, location: LocationAttr) -> Exception:
    """Errors that arise under the user's code, rather than in it, are given the user's line."""
    line, is_below = blame(error.__traceback__)
    is_ours = isinstance(error, FusecError) or (is_below and isinstance(error, tuple(ERRORS)))
    return located(error, line or location) if is_ours else error


def _attempt(
    captures: Captures, function: Any, args: Arguments, kwargs: Keywords
) -> Traced | Fallback:
    """The function's own handlers may catch what the tracer raises, so that is noted as well."""
    trace, failure = captures.trace, None
    with recorded_errors() as errors:
        try:
            traced = _finish(captures, _call(captures, function, args, kwargs))
        except Interruption:
            pass
        except Exception as error:
            if not isinstance(error, FusecError) and is_from_real_code(error.__traceback__):
                raise
            failure = error
    caught = [x for x in errors if x is not failure and has_reached_traced_code(x.__traceback__)]
    errors.clear()
    if trace.shapes.is_revised:
        raise Retrace
    if trace.interruption is None and failure is None and not caught:
        return traced
    _require_same(trace, _type)
    if (stop := trace.interruption) is not None:
        place = stop.place or trace.location
        return Fallback(stop.cause, place, stop.is_break, trace.script, trace.is_on_device)
    first = caught[0] if caught else failure
    assert first is not None
    with trace.suspended():
        return _after_error(trace, first, bool(caught))


def _after_error(trace: Trace, error: Exception, was_caught: bool) -> Fallback:
    """Only what fusec refuses is certain to be an error. The plain function decides the rest."""
    shown = _at_users_line(error, trace.location)
    if not was_caught and (type(error) is FusecError or trace.is_on_device):
        raise shown from None
    text = (
        f"{type(error).__name__}: {shown.cause}"
        if isinstance(shown, FusecError)
        else type(error).__name__
    )
    place = blame(error.__traceback__)[0] or trace.location
    fallback = Fallback(f"tracing raised {text}", place, False, trace.script, trace.is_on_device)
    fallback.error = None if was_caught else shown
    return fallback


def trace_call(
    function: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
    location: LocationAttr,
    is_general: bool = False,
) -> Traced | Fallback:
    """Has no effects. A general trace leaves short axes symbolic too."""
    shapes = Shapes(longest_static=1 if is_general else None)
    compares_identities = False
    while True:
        shapes.is_revised = False
        with _tracing(function, shapes, location) as captures, suppress(Retrace):
            captures.compares_identities = captures.shares_numbers = compares_identities
            try:
                return _attempt(captures, function, args, kwargs)
            finally:
                compares_identities = captures.shares_numbers


def run_traced(
    function: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
    location: LocationAttr,
    run: Runner,
    has_stores: bool = True,
) -> Any:
    """Calls the function, with its array work in graphs that `run` is given as they are needed.

    The function cannot be started again, so every size is a number from the start.
    """
    shapes = Shapes(longest_static=1 << 63)
    with _tracing(function, shapes, location, copies_arrays=not has_stores) as captures:
        captures.shares_numbers = True
        captures.trace.breaks = breaks = Breaks(captures, run, has_stores)
        try:
            returned = _call(captures, function, args, kwargs)
        except Exception as error:
            if breaks.failure is None:
                _commit_before_raising(breaks, error)
            if (shown := _at_users_line(error, location)) is error:
                raise
            raise shown from None
        try:
            return breaks.commit([returned], is_last=True)[0]
        except FusecError as error:
            raise located(error, location) from None


def _commit_before_raising(breaks: Breaks, error: Exception) -> None:
    """The work before an error is done, and the error holds real values."""
    held = {name: x for name, x in vars(error).items() if is_stand_in(x)}
    args = error.args if is_stand_in(error.args) else ()
    args, *values = breaks.commit([args, *held.values()], is_last=True)
    error.args = args or error.args
    vars(error).update(zip(held, values, strict=True))
