"""`@fusec.jit`: compiles an ordinary NumPy function."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

import numpy as np
from xdsl.dialects.builtin import UnknownLoc

from fusec.dialects.errors import FusecError
from fusec.explain.analysis import explain
from fusec.explain.report import Report
from fusec.frontends.ir import check_target
from fusec.frontends.tracing.frames import function_location
from fusec.frontends.tracing.script import MISS
from fusec.frontends.tracing.trace import active_trace
from fusec.frontends.tracing.tracer import Traced, trace_call
from fusec.fusion.policy import Policy
from fusec.runtime import entry
from fusec.runtime.executable import MAX_PLANS, Dispatcher, Executable

MAX_TRACES = 64


class _Overlap(Exception):
    """An array that the function writes to shares memory with another that it uses."""


class _Variant:
    """One trace, ready to run. `script` gives MISS for a call that it does not apply to."""

    def __init__(self, traced: Traced, policy: str) -> None:
        self.shapes = traced.shapes
        self.executable = Executable(traced.graph, policy, uses_hints=True)
        self.dispatcher = Dispatcher()
        self.unsuited: set[bytes] = set()
        self.script = traced.script(self.dispatcher.run, self.run_slowly)

    def _suits(self, arrays: list[Any]) -> bool:
        try:
            return self.shapes.suits(self.executable.bind(arrays))
        except FusecError:
            return False

    def run_slowly(self, *inputs: Any) -> Any:
        key = entry.key_of(*inputs)
        if key in self.unsuited:
            return MISS
        arrays = [np.asarray(x) for x in inputs]
        if not self._suits([x.view(x.dtype.newbyteorder("=")) for x in arrays]):
            if len(self.unsuited) < MAX_PLANS and all(x.dtype.isbuiltin for x in arrays):
                self.unsuited.add(key)
            return MISS
        results = self.dispatcher.plan_and_run(self.executable, inputs)
        if results is None and self.executable.assigned:
            raise _Overlap
        return (
            self.dispatcher.run_on_copies(self.executable, inputs) if results is None else results
        )


class JitFunction:
    """Called as the function is. It traces again whenever no earlier trace applies."""

    def __init__(self, function: Callable[..., Any], policy: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self.traced_function = function
        self._policy = policy
        self._variants: list[_Variant] = []
        self._latest: Callable[..., Any] = lambda args, kwargs: MISS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._latest(args, kwargs)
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
        variant = _Variant(traced, self._policy)
        self._variants = [variant, *self._variants][:MAX_TRACES]
        self._latest = variant.script
        first_call = traced.script(variant.dispatcher.run, variant.run_slowly, is_first_call=True)
        result = first_call(args, kwargs)
        return traced.unless_missed(result)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        code = getattr(self.traced_function, "__code__", None)
        location = UnknownLoc() if code is None else function_location(code)
        return trace_call(self.traced_function, args, kwargs, location)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What is fused for arguments like these, and why the rest is not. Nothing is run."""
        traced = self._trace(args, kwargs)
        executable = Executable(traced.graph, self._policy, uses_hints=True)
        arrays = [np.asarray(x) for x in traced.inputs(args, kwargs)]
        native = [x.view(x.dtype.newbyteorder("=")) for x in arrays]
        return explain(*executable.source_for(native), self._policy)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """The traced graph as text, which `fusec-opt` and `fusec.compile` read."""
        return str(self._trace(args, kwargs).graph)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundJitFunction(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where the decorator has taken the function's."""
        module: Any = sys.modules.get(self.__module__)
        name: str = getattr(self, "__qualname__", "")
        if (
            functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
            is self
        ):
            return name
        return JitFunction, (self.traced_function, self._policy)


class _BoundJitFunction:
    """A jitted method, whose `explain` and `ir` know the instance too."""

    def __init__(self, function: JitFunction, instance: Any) -> None:
        self._function = function
        self._instance = instance

    @property
    def traced_function(self) -> Callable[..., Any]:
        return MethodType(self._function.traced_function, self._instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self._function.explain(self._instance, *args, **kwargs)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        return self._function.ir(self._instance, *args, **kwargs)


@overload
def jit(function: Callable[..., Any], *, target: str = ..., policy: str = ...) -> JitFunction: ...
@overload
def jit(*, target: str = ..., policy: str = ...) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    function: Callable[..., Any] | None = None, *, target: str = "cpu", policy: str = Policy.name
) -> Any:
    """Makes a NumPy function run as fused kernels. Use it as `@jit` or `@jit(...)`."""
    check_target(target)
    if function is None:
        return functools.partial(JitFunction, policy=policy)
    if not callable(function):
        raise FusecError(f"jit needs a function, got {type(function).__name__}")
    return JitFunction(function, policy)
