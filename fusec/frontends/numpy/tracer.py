"""Traces one call of a function, into a graph and the guards under which it may be reused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from fusec.costs import NEGLIGIBLE
from fusec.dialects.errors import ERRORS, FusecError, FusecLimitError, located, recorded_errors
from fusec.dialects.function import estimate
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.sources import Fill
from fusec.dialects.index import Index
from fusec.dialects.solver import Solved
from fusec.dialects.tensors import Strided, spec_of
from fusec.frontends.numpy.capture.aliasing import require_distinct
from fusec.frontends.numpy.capture.captures import Captures
from fusec.frontends.numpy.control.lists import watch_outside_lists
from fusec.frontends.numpy.devices import Devices
from fusec.frontends.numpy.dispatch import Dispatch, refusal_behind
from fusec.frontends.numpy.frames import blame, has_reached_traced_code, is_from_real_code
from fusec.frontends.numpy.guards import Guards, Source, call, expression, source_of, tuple_of
from fusec.frontends.numpy.host.calls import host_calls
from fusec.frontends.numpy.host.lessons import Lessons
from fusec.frontends.numpy.results import Results
from fusec.frontends.numpy.shapes import Shapes
from fusec.frontends.numpy.storage import finished_graph
from fusec.frontends.numpy.trace import Interruption, Trace

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Call = Callable[[Arguments, Keywords], Any]

BYTES_TO_REPAY_TRACING = 1 << 20
"""The size of result for which fusing an op saves the time that tracing it takes, about 0.1 ms."""
MOST_BROKEN_SHAPES = 4
"""The number of attempts that end in a break, after which other shapes are taken to break too."""


@dataclass(frozen=True)
class TraceTarget:
    """A function to trace, with what any trace of it needs."""

    function: Callable[..., Any]
    location: LocationAttr
    devices: Devices
    lessons: Lessons
    module: str | None
    """The module of the user's function, which `function` is or runs a loop of."""


@dataclass
class Traced:
    """A trace that serves every call which passes its guards."""

    graph: FuncOp
    shapes: Shapes
    guards: Guards
    sources: list[Source]
    """The expression for each of the graph's arguments."""
    effects: list[Source]
    returned: Source
    is_on_device: bool
    is_pure: bool
    """True if an error would end the plain function with nothing done."""
    may_be_refuted: bool
    """True if a check that fails does not show which error the plain function raises, if any."""
    remarks: list[str]
    input_bytes: int
    host_calls: list[FusecError]
    """An account of each call that the graph makes to the host, with its line."""
    objects: Source
    """The expression for the objects that those take."""


@dataclass(eq=False)
class Fallback:
    """The reason that calls which pass some guards can reuse no trace."""

    cause: str
    place: LocationAttr | str | None
    is_traced: bool
    """True if such a call gets a single-use trace, and false if it runs unjitted."""
    guards: Guards
    is_on_device: bool
    error: Exception | None = None
    """The error that tracing raised. The plain function will probably raise it too."""
    call: Call = field(init=False)
    """The guard function, which the jitted function sets if it keeps the fallback."""
    is_small: bool = False
    """True if the arrays are so small that the plain function is quicker than a trace."""
    input_bytes: ClassVar[int] = 0

    def as_error(self) -> FusecError:
        how = "is traced on every call" if self.is_traced else "runs unjitted"
        if self.is_traced and self.is_small:
            how += " or, as these arrays are small, runs unjitted"
        return FusecError(f"{self.cause}, so the function {how}", self.place)


def is_worth_tracing(nbytes: Sequence[int]) -> bool:
    """Returns whether fusion repays a single-use trace of ops whose results have these sizes."""
    return sum(nbytes) >= BYTES_TO_REPAY_TRACING * max(len(nbytes), 1)


def result_bytes(block: Block, example: Callable[[Index], int] = estimate) -> list[int]:
    """Returns the size of each op's result, at the example sizes."""
    ops = (op for op in block.ops if isinstance(op, GraphOp) and not isinstance(op, View | Fill))
    return [sum(example(spec_of(x).nbytes) for x in op.results) for op in ops]


def _is_small(trace: Trace) -> bool:
    """Judges a call by the ops before its first break or, if those are few, by its inputs."""
    nbytes = result_bytes(trace.block, trace.shapes.example)
    if len(nbytes) < NEGLIGIBLE:
        examples = (storage.example for storage in trace.live_storages())
        nbytes = [max([*nbytes, *(x.nbytes for x in examples if x is not None)], default=0)]
    return not trace.is_on_device and not is_worth_tracing(nbytes)


def _fallback(
    trace: Trace, cause: str, place: LocationAttr | str | None, is_traced: bool
) -> Fallback:
    place = place or trace.location
    is_small = is_traced and _is_small(trace)
    return Fallback(cause, place, is_traced, trace.guards, trace.is_on_device, is_small=is_small)


def _layout(example: Strided) -> object:
    return example.flags.c_contiguous or (example.shape, example.strides)


def _type(example: Strided) -> object:
    return example.shape, example.dtype


def _size_class(example: Any) -> object:
    """Returns a value that is equal for arrays which would repay a single-use trace alike."""
    return (
        len(example.shape),
        example.dtype,
        (example.nbytes // max(BYTES_TO_REPAY_TRACING, 1)).bit_length(),
    )


def _require_same(trace: Trace, measure: Callable[[Strided], object]) -> None:
    for storage in trace.live_storages():
        if (source := storage.source) is not None:
            if not isinstance(storage.example, np.ndarray):
                source = call(trace.devices.example_of, source)
            trace.guards.require(
                expression("{} == {}", call(measure, source), measure(storage.example))
            )


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    skipped = int(hasattr(function, "__self__"))
    named = list(code.co_varnames[skipped : code.co_argcount]) if code else []
    return [*named, *(f"args[{n}]" for n in range(len(named), count))]


@contextmanager
def tracing(
    subject: TraceTarget,
    shapes: Shapes,
    *,
    shares_numbers: bool,
    is_reusable: bool = True,
    copies_arrays: bool = False,
) -> Iterator[Captures]:
    trace = Trace(shapes, Dispatch(subject.lessons), subject.devices, subject.location, is_reusable)
    home = (subject.module or "__main__").partition(".")[0]
    home = "__main__" if home in ("numpy", "fusec") else home
    trace.captures = captures = Captures(trace, home, shares_numbers, copies_arrays)
    try:
        with trace.activated():
            yield captures
    finally:
        if trace.breaks is None or not trace.breaks.is_outlived:
            captures.close()
            trace.close()


def call_on_tracers(captures: Captures, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    guards, names = captures.trace.guards, _argument_names(function, len(args))
    watch_outside_lists()
    guards.check(guards.args, "len({}) == {}", len(args))
    guards.check(guards.kwargs, "[*{}] == {}" if kwargs else "not {}", list(kwargs))
    positional = [captures.tracer_for(x, guards.args.item(n), names[n]) for n, x in enumerate(args)]
    named = {k: captures.tracer_for(x, guards.kwargs.item(k), k) for k, x in kwargs.items()}
    name = getattr(function, "__name__", "the function")
    return captures.tracer_for(function, source_of(function), name)(*positional, **named)


def _finish(captures: Captures, returned: Any) -> Traced:
    trace = captures.trace
    results = Results(captures, returned)
    (host := host_calls()).finish()
    require_distinct(captures)
    graph = finished_graph(trace, results.outputs)
    # Whether a reshape copies shows only if an array is written to afterwards.
    if trace.relies_on_layout and trace.mutates:
        _require_same(trace, _layout)
    return Traced(
        graph,
        trace.shapes,
        trace.guards,
        list(trace.inputs),
        results.effects,
        results.returned,
        trace.is_on_device,
        not (host.made or captures.has_handlers or captures.printed or captures.has_written()),
        trace.may_be_refuted,
        [*trace.remarks],
        sum(storage.example.nbytes for storage in trace.input_storages),
        list(host.made.values()),
        tuple_of(host.objects),
    )


def at_users_line(error: Exception, location: LocationAttr) -> Exception:
    """Returns the error with the user's line, if it arose below the user's code and not in it."""
    line, is_below = blame(error.__traceback__)
    is_ours = isinstance(error, FusecError) or (is_below and isinstance(error, tuple(ERRORS)))
    return located(error, line or location) if is_ours else error


def _attempt(
    captures: Captures, function: Any, args: Arguments, kwargs: Keywords
) -> Traced | Fallback:
    """Traces the call once.

    It records the tracer's errors too, as the function's own handlers may catch them.
    """
    trace, failure, line = captures.trace, None, None
    with recorded_errors() as errors:
        try:
            traced = _finish(captures, call_on_tracers(captures, function, args, kwargs))
        except Interruption:
            pass
        except Exception as error:
            if not isinstance(error, FusecError) and is_from_real_code(error.__traceback__):
                raise
            failure, line = error, blame(error.__traceback__)[0]
    failure = refusal_behind(failure) or failure
    caught = [x for x in errors if x is not failure and has_reached_traced_code(x.__traceback__)]
    errors.clear()
    if trace.shapes.is_revised:
        raise Solved
    if trace.interruption is None and failure is None and not caught:
        return traced
    lessons = host_calls().lessons
    is_break = trace.interruption is not None or type(failure) is FusecError
    lessons.breaks += is_break
    _require_same(trace, _size_class if is_break and lessons.breaks > MOST_BROKEN_SHAPES else _type)
    if (stop := trace.interruption) is not None:
        return _fallback(trace, stop.cause, stop.place, stop.is_break)
    if not caught and type(failure) is FusecError and not trace.is_on_device:
        return _fallback(trace, failure.cause, failure.place or line, True)
    first = caught[0] if caught else failure
    assert first is not None
    with trace.suspended():
        return _after_error(trace, first, bool(caught))


def _after_error(trace: Trace, error: Exception, was_caught: bool) -> Fallback:
    """Returns the fallback for an error in tracing, or raises it.

    The plain function decides whether it is one, except past a limit, or on a GPU.
    """
    shown = at_users_line(error, trace.location)
    if not was_caught and (trace.is_on_device or isinstance(error, FusecLimitError)):
        raise shown from None
    text = (
        f"{type(error).__name__}: {shown.cause}"
        if isinstance(shown, FusecError)
        else type(error).__name__
    )
    fallback = _fallback(trace, f"tracing raised {text}", blame(error.__traceback__)[0], False)
    fallback.error = None if was_caught else shown
    return fallback


def trace_call(
    subject: TraceTarget, args: Arguments, kwargs: Keywords, shapes: Shapes
) -> Traced | Fallback:
    """Traces a call, and has no effects."""
    shares_numbers = False
    while True:
        shapes.is_revised = False
        with tracing(subject, shapes, shares_numbers=shares_numbers) as captures, suppress(Solved):
            try:
                return _attempt(captures, subject.function, args, kwargs)
            finally:
                shares_numbers = captures.shares_numbers
