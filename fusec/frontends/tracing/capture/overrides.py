"""Traced code's versions of the built-in and library functions that would see through a proxy."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.capture.objects import new_generator, pinned
from fusec.frontends.tracing.capture.proxies import (
    bind,
    call_method,
    class_of,
    lookup,
    real_class,
    watcher_of,
)
from fusec.frontends.tracing.capture.state import ABSENT
from fusec.frontends.tracing.capture.trust import QUIET_MODES, is_proxy, is_value
from fusec.frontends.tracing.conversions import Converted
from fusec.frontends.tracing.numbers import Number
from fusec.frontends.tracing.substitution import length
from fusec.frontends.tracing.trace import current_trace


class _Super:
    def __init__(self, owner: type, receiver: Any) -> None:
        self.parts = owner, receiver

    def __getattribute__(self, name: str) -> Any:
        owner, receiver = object.__getattribute__(self, "parts")
        watcher = watcher_of(receiver)
        is_on_class = not issubclass(watcher.kind, owner)
        kind = watcher.real if is_on_class else watcher.kind
        if (member := lookup(watcher.world, kind, name, owner)) is ABSENT:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        if is_on_class:
            return bind(member, None, receiver)
        return bind(member, receiver, class_of(receiver))


def _super(*arguments: Any) -> Any:
    if not arguments:
        frame = sys._getframe(1)
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    owner, receiver = arguments
    return (_Super if is_proxy(receiver) else super)(real_class(owner), receiver)


def _id(value: Any) -> int:
    return id(pinned(value) if is_proxy(value) else current_trace().captures.pinned(value))


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return class_of(value) if name == "__class__" else getattr(value, name, *default)


def _len(value: Any) -> Any:
    is_list = is_proxy(value) and watcher_of(value).kind is list
    return call_method(value, "__len__") if is_list else length(value)


def _print(*values: Any, **options: Any) -> None:
    """The script prints arrays and numbers itself, once the kernels have run."""
    trace = current_trace()
    is_plain = all(type(x) in (TracedArray, Number, Converted) or is_value(x) for x in values)
    if trace.is_reusable and is_plain and all(map(is_value, options.values())):
        now = (
            TracedArray.new(x.tensor, [x], x.is_scalar) if type(x) is TracedArray else x
            for x in values
        )
        trace.captures.printed.append((tuple(now), options))
    else:
        trace.call_outside("print", print, *values, **options)


def _errstate(**modes: Any) -> Any:
    if not all(mode in QUIET_MODES for mode in modes.values()):
        raise current_trace().give_up("np.errstate asks for errors that kernels do not report")
    return np.errstate(**modes)


def is_foreign(value: Any) -> bool:
    """Whether the value is an object that NumPy might take for an array, such as a tensor."""
    return is_proxy(value) and watcher_of(value).container is None and not callable(value)


def call_numpy(real: Any, traced: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (foreign := next(filter(is_foreign, (*args, *kwargs.values())), None)) is None:
        return traced(*args, **kwargs)
    cause = (
        f"giving NumPy {watcher_of(foreign).name}, which is a {watcher_of(foreign).kind.__name__},"
    )
    return current_trace().call_outside(cause, real, *args, **kwargs)


OVERRIDES: dict[int, Any] = {
    id(super): _super,
    id(id): _id,
    id(getattr): _getattr,
    id(issubclass): lambda kind, bases: issubclass(real_class(kind), bases),
    id(print): _print,
    id(np.random.default_rng): partial(new_generator, np.random.default_rng),
}
"""By the `id` of the original."""
CALLED_OVERRIDES: dict[int, Any] = {
    id(len): _len,
    id(np.errstate): _errstate,
}
"""These stand in only where the name is about to be called."""
