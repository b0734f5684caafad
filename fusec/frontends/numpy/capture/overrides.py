"""Traced code's versions of the built-in and library functions that would see through a proxy."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from fusec._private.cpython import get_frame
from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.objects import guard_identity, new_generator
from fusec.frontends.numpy.capture.proxies import (
    bind,
    call_method,
    class_of,
    lookup,
    peek,
    real_class,
    watcher_of,
)
from fusec.frontends.numpy.capture.state import ABSENT
from fusec.frontends.numpy.capture.trust import QUIET_MODES, is_proxy, is_value
from fusec.frontends.numpy.control.lists import GrowingList
from fusec.frontends.numpy.control.truths import extreme
from fusec.frontends.numpy.guards import source_of
from fusec.frontends.numpy.host.calls import host_calls
from fusec.frontends.numpy.host.templates import snapshot
from fusec.frontends.numpy.substitution import length
from fusec.frontends.numpy.trace import current_trace


class _Super:
    def __init__(self, owner: type, receiver: Any) -> None:
        self.parts = owner, receiver

    def __getattribute__(self, name: str) -> Any:
        owner, receiver = object.__getattribute__(self, "parts")
        watcher = watcher_of(receiver)
        is_on_class = not issubclass(watcher.kind, owner)
        kind = watcher.real if is_on_class else watcher.kind
        if (member := lookup(watcher.captures, kind, name, owner)) is ABSENT:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        if is_on_class:
            return bind(member, None, receiver)
        return bind(member, receiver, class_of(receiver))


def _super(*arguments: Any) -> Any:
    if not arguments:
        frame = get_frame(1)
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    owner, receiver = arguments
    return (_Super if is_proxy(receiver) else super)(real_class(owner), receiver)


def _id(value: Any) -> int:
    return id(
        guard_identity(value) if is_proxy(value) else current_trace().captures.guard_identity(value)
    )


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return class_of(value) if name == "__class__" else getattr(value, name, *default)


def _len(value: Any) -> Any:
    if type(value) is GrowingList:
        return value.count
    may_grow = is_proxy(value) and watcher_of(value).kind in (list, dict)
    return call_method(value, "__len__") if may_grow else length(value)


def _hash(value: Any) -> int:
    if is_proxy(value) and peek(watcher_of(value).kind, "__hash__") is object.__hash__:
        return hash(guard_identity(value))
    return hash(value)


def _print(*values: Any, **options: Any) -> None:
    """Defers a `print` of arrays and numbers to the guard function, after the kernels.

    Any other has to be made in its turn, as a host call or a graph break.
    """
    trace = current_trace()
    is_redirected = "stdout" in trace.captures.entries(vars(sys), source_of(vars(sys)), "sys").now
    may_wait = host_calls().may_defer_print([*values, *options.values()])
    if may_wait and not is_redirected and all(map(is_value, options.values())):
        with suppress(LookupError):
            return trace.captures.printed.append((snapshot(values), options))  # type: ignore[no-any-return]
    # A host call would print to the real stream, since the function's own stores come later.
    trace.graph_break("print", partial(print) if is_redirected else print, *values, **options)


def _errstate(**modes: Any) -> Any:
    """Returns an `np.errstate`.

    Kernels report no floating-point errors, so NumPy runs the rest of a call that asks for them.
    """
    if not all(mode in QUIET_MODES for mode in modes.values()):
        current_trace().graph_break("an np.errstate that raises", tuple)
        current_trace().is_in_numpy = True
    return np.errstate(**modes)


@contextmanager
def _catching_warnings(captures: Any) -> Iterator[None]:
    before, captures.is_catching_warnings = captures.is_catching_warnings, True
    try:
        yield
    finally:
        captures.is_catching_warnings = before


def _catch_warnings(**options: Any) -> Any:
    """Models `catch_warnings`.

    Whatever could warn within it is a graph break, so in a reusable trace it has no effect.
    """
    is_ignoring = options.get("action", "ignore") == "ignore" and "record" not in options
    if (trace := current_trace()).is_reusable and is_ignoring:
        return _catching_warnings(trace.captures)
    return trace.graph_break("catching warnings", warnings.catch_warnings, **options)


def _filter_warnings(real: Any, action: Any, *args: Any, **kwargs: Any) -> None:
    if not (current_trace().captures.is_catching_warnings and action == "ignore"):
        current_trace().graph_break("filtering warnings", real, action, *args, **kwargs)


def _with_memory(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that takes an array's memory, of which a tracer has none."""
    if any(type(x) is TracedArray or is_proxy(x) for x in (*args, *kwargs.values())):
        return current_trace().graph_break(f"{real.__name__}() of an array", real, *args, **kwargs)
    return real(*args, **kwargs)


def is_foreign(value: Any) -> bool:
    """Returns whether NumPy might take the object for an array, as it would a tensor."""
    return is_proxy(value) and watcher_of(value).container is None and not callable(value)


def call_numpy(real: Any, traced: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of NumPy's. If fusec refuses it, NumPy makes the call."""
    trace = current_trace()
    if (foreign := next(filter(is_foreign, (*args, *kwargs.values())), None)) is not None:
        watcher = watcher_of(foreign)
        action = f"giving NumPy {watcher.name}, which is a {watcher.kind.__name__},"
        return trace.graph_break(action, real, *args, **kwargs)
    try:
        return traced(*args, **kwargs)
    except FusecError as error:
        is_for_gpu = trace.is_on_device and trace.is_reusable
        if type(error) is not FusecError or trace.depth or is_for_gpu:
            raise
        cause = error.cause
    return trace.call_untraced(cause, real, args, kwargs)


OVERRIDES: dict[int, Any] = {
    id(super): _super,
    id(id): _id,
    id(getattr): _getattr,
    id(issubclass): lambda kind, bases: issubclass(real_class(kind), bases),
    id(hash): _hash,
    id(print): _print,
    id(warnings.catch_warnings): _catch_warnings,
    id(warnings.filterwarnings): partial(_filter_warnings, warnings.filterwarnings),
    id(warnings.simplefilter): partial(_filter_warnings, warnings.simplefilter),
    id(np.random.default_rng): partial(new_generator, np.random.default_rng),
}
"""The replacements for functions, by the `id` of the original."""
CALLED_OVERRIDES: dict[int, Any] = {
    id(len): _len,
    id(min): partial(extreme, min),
    id(max): partial(extreme, max),
    id(np.errstate): _errstate,
    **{
        id(real): partial(_with_memory, real)
        for real in (bytes, bytearray, memoryview, np.frombuffer, np.from_dlpack)
    },
}
"""The replacements that apply only where the name is about to be called."""
