"""`@fusec.jit`: compiles an ordinary NumPy function."""

from __future__ import annotations

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import FunctionType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from xdsl.dialects.builtin import UnknownLoc

from fusec._private.numpy import public_class
from fusec.api import guard_function
from fusec.api.breaks import run_traced
from fusec.api.compiled import example_of
from fusec.api.guard_function import MISS
from fusec.api.loop_calls import run_loop
from fusec.api.single_use import Explained, SingleUse
from fusec.api.variants import GraphCache, GraphCall, Options, Rerun, Variant
from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError
from fusec.explain.report import Report, joined
from fusec.frontends.numpy.capture.natives import models
from fusec.frontends.numpy.control.routines import has_long_loops
from fusec.frontends.numpy.devices import Devices
from fusec.frontends.numpy.frames import function_location
from fusec.frontends.numpy.guards import Guards, call
from fusec.frontends.numpy.host.lessons import Lessons, Retrace
from fusec.frontends.numpy.host.running import skipping_prints
from fusec.frontends.numpy.shapes import Shapes
from fusec.frontends.numpy.trace import Interruption, active_trace
from fusec.frontends.numpy.tracer import (
    Arguments,
    Call,
    Fallback,
    Keywords,
    Traced,
    TraceTarget,
    trace_call,
)
from fusec.fusion.engine.planning import check_target
from fusec.fusion.engine.policy import Policy
from fusec.programs import cuda_views as views
from fusec.runtime.cuda.arrays import describe, is_on_device
from fusec.transforms.place import Choices, apply_choices, check_choices

MAX_SPECIALISED = 64
"""The number of traces after which a new trace leaves short axes symbolic too."""
MAX_TRACES = 128
RETRY_INTERVAL = 256
"""The interval, past the limit, at which a call that no trace fits replaces the oldest trace."""
SMALLEST_SINGLE_USE = 1 << 22
"""The fewest bytes of arrays for which a call past the limit gets a single-use trace.

With fewer it runs unjitted, which is quicker than tracing.
"""
_UNDECORATED = "._undecorated"
_DEVICES = Devices(
    is_on_device=is_on_device,
    layout_of=lambda array: describe(array).layout,
    example_of=example_of,
    placeholder=views.placeholder,
    reshaping=views.Reshaping,
    view=views.on_device,
    item=views.on_host,
)

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")


def _miss(args: Arguments, kwargs: Keywords) -> Any:
    return MISS


class JitFunction(Generic[P, R]):
    """A jitted function, which is called as the plain one is.

    It traces again whenever no earlier trace applies.
    """

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.traced_function: Callable[..., R] = function
        self._options = options
        self._variants: list[Variant | Fallback] = []
        self._latest: Call = _miss
        self._graph_cache = GraphCache(options)
        self._lessons = Lessons(options.is_strict, options.target_for(False) == "cpu")
        self._loops: dict[Hashable, _LoopFunction] = {}
        self._unfitted_calls = 0
        self._refutation: tuple[str, Any] | None = None
        """The last check that failed in a call for which the plain function had no error."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result: R = (tried := self._latest)(args, kwargs)
            if result is MISS:
                result = self._search(args, kwargs, tried)
            if type(result) is not Fallback:
                return result
        except Rerun as rerun:
            expected = [rerun.error]  # Handed over, since an error holds its frames.
            prints, refutation = rerun.prints, rerun.refutation
            if rerun.refuted is not None:
                self._variants = [each for each in self._variants if each is not rerun.refuted]
                self._latest = _miss
            may_retry = rerun.refuted is not None and refutation is not None and not prints
        else:
            return self._run_fallback(result, args, kwargs)  # type: ignore[arg-type]
        if may_retry:
            return self(*args, **kwargs)
        with skipping_prints(prints) if prints else nullcontext():
            result = self._run_unjitted(args, kwargs, expected.pop())
        if refutation is not None:
            self._refutation = f"{refutation[0]}, so the call ran unjitted", refutation[1]
            if self._options.is_strict:
                raise FusecError(*self._refutation)
        return result

    def _search(self, args: Arguments, kwargs: Keywords, tried: Call) -> Any:
        """Returns the result, or the fallback that the call has to take. `tried` has missed."""
        if active_trace() is not None:
            raise Rerun
        for variant in self._variants:
            if variant.call is not tried and (result := variant.call(args, kwargs)) is not MISS:
                self._latest = variant.call
                return result
        if len(self._variants) >= MAX_TRACES and not self._may_trace_again(args, kwargs):
            if self._variants[0].input_bytes < SMALLEST_SINGLE_USE:
                raise Rerun
            return Fallback("", None, True, Guards(False), self._variants[0].is_on_device)
        traced = self._trace(args, kwargs)
        if isinstance(traced, Fallback) and traced.error is not None:
            return traced
        variant = (
            Variant(traced, self._options, self._lessons) if isinstance(traced, Traced) else traced
        )
        if isinstance(variant, Fallback) and variant.is_small:
            variant.is_small = not has_long_loops(self.traced_function)
        self._add(variant)
        # Only another thread can have made the call's own trace miss.
        if (result := variant.call(args, kwargs)) is MISS:
            raise Rerun
        return result

    def _add(self, variant: Variant | Fallback) -> None:
        if isinstance(variant, Fallback):
            variant.call = guard_function.for_fallback(variant)
        self._variants = [variant, *self._variants][:MAX_TRACES]
        self._latest = variant.call

    def _exhaustion(self, args: Arguments, kwargs: Keywords) -> FusecError:
        place = guard_function.failed_guard(self._variants[0].guards, args, kwargs)
        what = "an argument" if place is None else "what this line reads"
        cause = f"{what} has needed {MAX_TRACES} traces, so further calls keep none"
        return FusecError(cause, place or self._subject.location)

    def _may_trace_again(self, args: Arguments, kwargs: Keywords) -> bool:
        if self._options.is_strict:
            raise self._exhaustion(args, kwargs)
        if not self._unfitted_calls:
            warnings.warn(str(self._exhaustion(args, kwargs)), RuntimeWarning, stacklevel=4)
        self._unfitted_calls += 1
        return not self._unfitted_calls % RETRY_INTERVAL or self._variants[0].is_on_device

    def _run_fallback(self, fallback: Fallback, args: Arguments, kwargs: Keywords) -> R:
        if fallback.error is not None:
            expected, fallback.error = [fallback.error], None
            if self._options.is_strict and isinstance(expected[0], FusecError):
                raise expected.pop()
            result = self._run_unjitted(args, kwargs, expected.pop())
            self._add(fallback)  # It was the tracers that failed, and they would again.
            return result
        if self._options.is_strict or (fallback.is_on_device and not fallback.is_traced):
            raise fallback.as_error()
        is_quicker_unjitted = fallback.is_small or self._graph_cache.is_full
        if fallback.is_traced and (fallback.is_on_device or not is_quicker_unjitted):
            return self._run_traced(fallback, args, kwargs)
        return self.traced_function(*args, **kwargs)

    def _run_traced(self, fallback: Fallback, args: Arguments, kwargs: Keywords) -> R:
        """Makes the call in a single-use trace, and notes if that was not worth its cost."""
        caller = SingleUse(self._graph_cache, self._call_loop)
        try:
            return run_traced(self._subject, args, kwargs, caller)  # type: ignore[no-any-return]
        finally:
            fallback.is_small = not caller.is_worthwhile()

    def _loop_function(self, site: Any) -> _LoopFunction:
        if site not in self._loops:
            self._loops[site] = _LoopFunction(self._options, self._subject)
        return self._loops[site]

    def _call_loop(self, site: Hashable, args: Arguments) -> Any:
        return self._loop_function(site)(*args)

    def _run_unjitted(self, args: Arguments, kwargs: Keywords, expected: Exception | None) -> R:
        """Runs the unjitted function, which raises with real values, after earlier stores."""
        try:
            return self.traced_function(*args, **kwargs)
        except Exception as error:
            if isinstance(expected, FusecError) and isinstance(expected, public_class(error)):
                raise expected from None
            raise
        finally:
            del expected

    @property
    def _subject(self) -> TraceTarget:
        code = getattr(self.traced_function, "__code__", None)
        location = UnknownLoc() if code is None else function_location(code)
        return TraceTarget(
            self.traced_function,
            location,
            _DEVICES,
            self._lessons,
            getattr(self.traced_function, "__module__", None),
        )

    def _trace(self, args: Arguments, kwargs: Keywords) -> Traced | Fallback:
        longest_static = 1 if len(self._variants) >= MAX_SPECIALISED else None
        earlier = [x.specialised_sizes for x in self._variants if isinstance(x, Variant)]
        lessons = self._lessons
        try:
            while True:
                version = lessons.version
                with paused_collector(), suppress(Retrace):
                    traced = trace_call(
                        self._subject,
                        args,
                        kwargs,
                        Shapes(longest_static, earlier, lessons.has_negative_sizes),
                    )
                    if lessons.version == version:  # A bare `except` would swallow Retrace.
                        return traced
        finally:
            lessons.outcomes.clear()

    def _graphs(self, args: Arguments, kwargs: Keywords) -> tuple[list[GraphCall], list[str]]:
        """Returns the graphs that a call would run, and any reason for not reusing them."""
        traced = self._trace(args, kwargs)
        if isinstance(traced, Traced):
            inputs = guard_function.graph_inputs(traced, args, kwargs)
            return [GraphCall(traced.graph, inputs, traced.is_on_device, traced.remarks)], [
                *map(str, traced.host_calls)
            ]
        fallbacks = (each for each in self._variants if isinstance(each, Fallback))
        if traced.error and all(each.call(args, kwargs) is MISS for each in fallbacks):
            raise traced.error
        caller = Explained(
            self._graph_cache,
            lambda site, args: self._loop_function(site).rehearse(args, caller),
            traced.as_error(),
        )
        if traced.is_traced and not traced.is_on_device:
            try:
                run_traced(self._subject, args, kwargs, caller, has_stores=False)
            except (Interruption, Exception) as error:
                # Without a loop's stores, the rest of the function may well fail.
                if not (caller.has_run_loop or isinstance(error, Interruption)):
                    raise
        return [*caller.calls.values()], [*map(str, caller.breaks.values())]

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Returns a report of what is fused for arguments like these, and why the rest is not."""
        calls, breaks = self._graphs(args, kwargs)
        if self._refutation is not None:
            breaks.append(str(FusecError(*self._refutation)))
        if self._unfitted_calls:
            breaks.append(str(self._exhaustion(args, kwargs)))
        return replace(joined(call.explain(self._options) for call in calls), breaks=breaks)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns the traced graph as text, which `fusec-opt` and `fusec.compile` read."""
        calls, breaks = self._graphs(args, kwargs)
        if len(calls) != 1:
            raise FusecError(f"{breaks[0]}, and has {len(calls)} graphs, not one")
        apply_choices(calls[0].graph, dict(self._options.placement))
        return str(calls[0].graph)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: JitFunction[Concatenate[Any, Rest], R], instance: object, owner: type | None = None
    ) -> _BoundJitFunction[Rest, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundJitFunction(self, instance)

    @property
    def _undecorated(self) -> FunctionType:
        """Returns a copy of the function that pickle can find, as the decorator took its name."""
        function = self.traced_function
        assert isinstance(function, FunctionType)
        twin = FunctionType(
            function.__code__,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
        )
        twin.__kwdefaults__, twin.__module__ = function.__kwdefaults__, function.__module__
        twin.__qualname__ = function.__qualname__ + _UNDECORATED
        return vars(self).setdefault("_copy", twin)  # type: ignore[no-any-return]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles as the function would: by name or, with cloudpickle in a script, by value."""
        function = self.traced_function
        if _holder_of_name(self) is self:
            if not isinstance(function, FunctionType):
                return self.__qualname__  # type: ignore[no-any-return]
            function = self._undecorated
        return _unpickled, (function, self._options)


class _LoopFunction(JitFunction[..., Any]):
    """One loop of a function that has a graph break. It gives None if it can reuse no trace."""

    def __init__(self, options: Options, whole: TraceTarget) -> None:
        super().__init__(run_loop, options)
        self._target = replace(whole, function=run_loop, lessons=self._lessons)

    @property
    def _subject(self) -> TraceTarget:
        return self._target

    def _run_fallback(self, fallback: Fallback, args: Arguments, kwargs: Keywords) -> None:
        if fallback.error is not None:
            fallback.error = None
            self._add(fallback)

    def rehearse(self, args: Arguments, explained: Explained) -> Any:
        """Adds the loop to a report, and runs it on copies of the arrays and with no stores."""
        if not isinstance(traced := self._trace(args, {}), Traced):
            return explained.note_break(traced.cause, traced.place)
        inputs = guard_function.graph_inputs(traced, args, {})
        explained.note_graph(traced.graph, inputs, False)
        explained.breaks.update((each.place, each) for each in traced.host_calls)
        copies = [call(copy.copy, each) for each in traced.sources]
        variant = Variant(replace(traced, effects=[], sources=copies), self._options, self._lessons)
        try:
            return variant.call(args, {})
        except Rerun:
            raise Interruption("the loop fails", None, True) from None


@models("__call__", JitFunction)
def _call_inline(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
    return jitted.traced_function(*args, **kwargs)


def _holder_of_name(function: object) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    path = getattr(function, "__qualname__", "").removesuffix(_UNDECORATED).split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)


@functools.lru_cache(MAX_SPECIALISED)
def _shared(function: Callable[..., Any], options: Options) -> JitFunction[..., Any]:
    return JitFunction(function, options)


def _unpickled(function: Callable[..., Any], options: Options) -> JitFunction[..., Any]:
    """Rebuilds a pickled function.

    A process pool does so for each task, so one that came by name keeps its traces.
    """
    holder = _holder_of_name(function)
    if isinstance(holder, JitFunction) and vars(holder).get("_copy") is function:
        return holder
    return _shared(function, options) if holder is function else JitFunction(function, options)


class _BoundJitFunction(Generic[P, R]):
    """A jitted method, whose `explain` and `ir` know the instance too."""

    def __init__(self, function: JitFunction[..., R], instance: Any) -> None:
        self._function = function
        self._instance = instance

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self._function.explain(self._instance, *args, **kwargs)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        return self._function.ir(self._instance, *args, **kwargs)


@overload
def jit(
    function: Callable[P, R],
    *,
    target: str | None = ...,
    policy: str = ...,
    placement: Choices = ...,
    strict: bool = ...,
) -> JitFunction[P, R]: ...
@overload
def jit(
    *, target: str | None = ..., policy: str = ..., placement: Choices = ..., strict: bool = ...
) -> Callable[[Callable[P, R]], JitFunction[P, R]]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    policy: str = Policy.name,
    placement: Mapping[str, str] = {},
    strict: bool = False,
) -> Any:
    """Makes a NumPy function run as fused kernels. Use it as `@jit` or `@jit(...)`.

    Without a `target`, it runs on a GPU if any array that it uses is on one.
    `placement` maps ops' names to "native", "library" or "unfused".
    With `strict`, it is an error for a call to run unjitted, or to be traced and not reused.
    """
    check_choices(placement)
    if target is not None:
        check_target(target)
    options = Options(policy, target, tuple(placement.items()), strict)
    if function is None:
        return functools.partial(JitFunction, options=options)
    if not callable(function):
        raise FusecError(f"jit needs a function, got {type(function).__name__}")
    return JitFunction(function, options)
