"""`@fusec.jit`: compiles an ordinary NumPy function."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np
from xdsl.dialects.builtin import UnknownLoc

from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError
from fusec.explain.analysis import explain
from fusec.explain.report import Report
from fusec.frontends.ir import check_target, example_of, new_dispatcher
from fusec.frontends.tracing.frames import function_location
from fusec.frontends.tracing.script import MISS
from fusec.frontends.tracing.trace import active_trace
from fusec.frontends.tracing.tracer import Traced, trace_call
from fusec.fusion.policy import Policy
from fusec.runtime.arguments import Strided
from fusec.runtime.dispatch import MAX_PLANS
from fusec.runtime.executable import Executable
from fusec.runtime.libraries import place_for
from fusec.transforms.place import Choices, apply_choices, check_choices

MAX_TRACES = 64
_UNDECORATED = "._undecorated"

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
_Pairs = tuple[tuple[str, str], ...]


class _Overlap(Exception):
    """An array that the function writes to shares memory with another that it uses."""


def _native_example(value: Any) -> Strided:
    example = example_of(value)
    is_swapped = isinstance(example, np.ndarray) and not example.dtype.isnative
    return np.asarray(value).view(example.dtype.newbyteorder("=")) if is_swapped else example


def _target_of(traced: Traced, target: str | None) -> str:
    return target or ("cuda" if traced.is_on_device else "cpu")


class _Variant:
    """One trace, ready to run. `script` gives MISS for a call that it does not apply to."""

    def __init__(self, traced: Traced, policy: str, target: str | None, placement: Choices) -> None:
        if traced.is_on_device and target == "cpu":
            cause = "an array is on a GPU, but the function was jitted with target='cpu'"
            raise FusecError(cause, traced.graph.location)
        self.shapes = traced.shapes
        self.is_on_device = traced.is_on_device
        place_for(traced.graph, placement, _target_of(traced, target))
        self.executable = Executable(traced.graph, policy, uses_hints=True)
        self.dispatcher = new_dispatcher(_target_of(traced, target))
        self.unsuited: set[Hashable] = set()
        self.script = traced.script(self.dispatcher.run, self.run_slowly)

    def _suits(self, arrays: list[Any]) -> bool:
        try:
            return self.shapes.suits(self.executable.bind(arrays))
        except FusecError:
            return False

    def run_slowly(self, *inputs: Any) -> Any:
        key = self.dispatcher.key_of(inputs)
        if key in self.unsuited:
            return MISS
        if not self._suits([*map(_native_example, inputs)]):
            if len(self.unsuited) < MAX_PLANS and all(
                example_of(x).dtype.isbuiltin for x in inputs
            ):
                self.unsuited.add(key)
            return MISS
        results = self.dispatcher.plan_and_run(self.executable, inputs)
        if results is None and self.executable.assigned:
            if self.is_on_device:
                cause = "an array that is written to overlaps another, which on a GPU it may not"
                raise FusecError(f"{cause}; pass a copy", self.executable.function.location)
            raise _Overlap
        return (
            self.dispatcher.run_on_copies(self.executable, inputs) if results is None else results
        )


class JitFunction(Generic[P, R]):
    """Called as the function is. It traces again whenever no earlier trace applies."""

    def __init__(
        self, function: Callable[P, R], policy: str, target: str | None, placement: Choices
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.traced_function: Callable[..., R] = function
        self._policy = policy
        self._target = target
        self._placement = dict(placement)
        self._variants: list[_Variant] = []
        self._latest: Callable[..., Any] = lambda args, kwargs: MISS

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result: R = self._latest(args, kwargs)
            return self._search(args, kwargs) if result is MISS else result
        except _Overlap:
            return self.traced_function(*args, **kwargs)

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active_trace() is not None:
            return self.traced_function(*args, **kwargs)
        for variant in self._variants:
            if (result := variant.script(args, kwargs)) is not MISS:
                self._latest = variant.script
                return result
        traced = self._trace(args, kwargs)
        variant = _Variant(traced, self._policy, self._target, self._placement)
        self._variants = [variant, *self._variants][:MAX_TRACES]
        self._latest = variant.script
        first_call = traced.script(variant.dispatcher.run, variant.run_slowly, is_first_call=True)
        result = first_call(args, kwargs)
        return traced.unless_missed(result)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        code = getattr(self.traced_function, "__code__", None)
        location = UnknownLoc() if code is None else function_location(code)
        with paused_collector():
            return trace_call(self.traced_function, args, kwargs, location)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What is fused for arguments like these, and why the rest is not. Nothing is run."""
        traced = self._trace(args, kwargs)
        refusals = place_for(traced.graph, self._placement, _target_of(traced, self._target))
        executable = Executable(traced.graph, self._policy, uses_hints=True)
        native = [*map(_native_example, traced.inputs(args, kwargs))]
        return explain(*executable.source_for(native), self._policy, refusals)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """The traced graph as text, which `fusec-opt` and `fusec.compile` read."""
        apply_choices(graph := self._trace(args, kwargs).graph, self._placement)
        return str(graph)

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
        """A copy of the function that pickle can find, since the decorator has taken its name."""
        function = self.traced_function
        assert isinstance(function, FunctionType)
        copy = FunctionType(
            function.__code__,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
        )
        copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
        copy.__qualname__ = function.__qualname__ + _UNDECORATED
        return vars(self).setdefault("_copy", copy)  # type: ignore[no-any-return]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles as the function would: by name or, with cloudpickle in a script, by value."""
        function = self.traced_function
        if _holder_of_name(self) is self:
            if not isinstance(function, FunctionType):
                return self.__qualname__  # type: ignore[no-any-return]
            function = self._undecorated
        return _unpickled, (function, self._policy, self._target, tuple(self._placement.items()))


def _holder_of_name(function: object) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    path = getattr(function, "__qualname__", "").removesuffix(_UNDECORATED).split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)


@functools.lru_cache(MAX_TRACES)
def _shared(
    function: Callable[..., Any], policy: str, target: str | None, placement: _Pairs
) -> JitFunction[..., Any]:
    return JitFunction(function, policy, target, dict(placement))


def _unpickled(
    function: Callable[..., Any], policy: str, target: str | None, placement: _Pairs
) -> JitFunction[..., Any]:
    """A pool unpickles its function for each task. One that came by name keeps its traces."""
    holder = _holder_of_name(function)
    if isinstance(holder, JitFunction) and vars(holder).get("_copy") is function:
        return holder
    make = _shared if holder is function else _shared.__wrapped__
    return make(function, policy, target, placement)


class _BoundJitFunction(Generic[P, R]):
    """A jitted method, whose `explain` and `ir` know the instance too."""

    def __init__(self, function: JitFunction[..., R], instance: Any) -> None:
        self._function = function
        self._instance = instance

    @property
    def traced_function(self) -> Callable[..., Any]:
        return MethodType(self._function.traced_function, self._instance)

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
) -> JitFunction[P, R]: ...
@overload
def jit(
    *, target: str | None = ..., policy: str = ..., placement: Choices = ...
) -> Callable[[Callable[P, R]], JitFunction[P, R]]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    policy: str = Policy.name,
    placement: Mapping[str, str] = {},
) -> Any:
    """Makes a NumPy function run as fused kernels. Use it as `@jit` or `@jit(...)`.

    Without a `target`, it runs on a GPU if any array that it uses is on one.
    `placement` maps ops' names to "native", "library" or "unfused".
    """
    check_choices(placement)
    if target is not None:
        check_target(target)
    if function is None:
        return functools.partial(JitFunction, policy=policy, target=target, placement=placement)
    if not callable(function):
        raise FusecError(f"jit needs a function, got {type(function).__name__}")
    return JitFunction(function, policy, target, placement)
