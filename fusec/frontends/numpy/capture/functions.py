"""Models of calls: of functions, methods, and the standard library's wrappers for them."""

import builtins
import functools
import inspect
import logging
import operator
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from fusec._private.cpython import facts_of
from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.capture.natives import models
from fusec.frontends.numpy.capture.objects import CachedFunction, attribute_dict
from fusec.frontends.numpy.capture.overrides import call_numpy
from fusec.frontends.numpy.capture.proxies import graph_break, watcher_of
from fusec.frontends.numpy.capture.scopes import traced_copy
from fusec.frontends.numpy.capture.state import ABSENT
from fusec.frontends.numpy.capture.trust import (
    QUIET_MODES,
    is_constant,
    is_library_module,
    is_proxy,
    is_value,
)
from fusec.frontends.numpy.control.interpreter import invoke
from fusec.frontends.numpy.control.routines import needs_python
from fusec.frontends.numpy.guards import Source, expression, source_of, tuple_of
from fusec.frontends.numpy.host.calls import host_calls
from fusec.frontends.numpy.host.libraries import is_drawing, is_scipys
from fusec.frontends.numpy.host.running import is_from_users_code
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.special import scipy_model

_HAVE_TRACED_METHODS = (dict, list, set, deque, np.ndarray)
_ERRSTATE_WRAPPER = np.errstate()(len).__code__


def _is_quiet(wrapper: Any) -> bool:
    """Returns whether a function decorated with `np.errstate` asks for no more than warnings."""
    settings = inspect.getclosurevars(wrapper).nonlocals["self"]
    modes = (getattr(settings, name, None) for name in np.errstate.__slots__)
    return all(mode in QUIET_MODES for mode in modes if type(mode) is str)


@contextmanager
def _refusing_on_errors() -> Iterator[None]:
    """Turns the errors of a library's source, which tracers may have caused, into a refusal."""
    try:
        yield
    except Exception as error:
        if is_from_users_code(error.__traceback__):
            raise
        raise FusecError(f"tracing raised {error!r}") from None


@models("__call__", FunctionType)
def _call_function(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of a Python function.

    In a single-use trace, a library's function is a graph break.
    """
    watcher = watcher_of(proxy)
    captures, facts = watcher.captures, facts_of(watcher.real.__code__)
    if watcher.real.__code__ is _ERRSTATE_WRAPPER and _is_quiet(watcher.real):
        captures.trace.guards.require_same(watcher.source, watcher.real)
        return proxy.__wrapped__(*args, **kwargs)
    if watcher.real is logging.getLogger:
        captures.trace.guards.require_same(watcher.source, watcher.real)
        return _call_before_kernels(proxy, args, kwargs)
    if (model := scipy_model(watcher.real)) is not None:
        captures.trace.guards.require_same(watcher.source, watcher.real)
        return call_numpy(watcher.real, model, *args, **kwargs)
    is_users = captures.is_users(watcher.real)
    if (
        is_users
        and (breaks := captures.trace.breaks)
        and needs_python(watcher.real.__code__)
        and not captures.trace.is_on_device
    ):
        return breaks.call(
            operator.call, (proxy, *args), kwargs, f"{watcher.name} has a loop and a handler"
        )
    is_opaque = is_drawing(watcher.real) or host_calls().is_opaque(watcher.real)
    if facts.obstacle or is_opaque or not (is_users or captures.trace.is_reusable):
        cause = f"{watcher.name} {facts.obstacle or 'is not traced'}, so calling it"
        captures.trace.guards.require(
            expression("{}.__code__ is {}", watcher.source, watcher.real.__code__)
        )
        return captures.trace.graph_break(cause, operator.call, proxy, *args, **kwargs)
    captures.note_calling(facts)
    if not is_users and is_scipys(watcher.real) and host_calls().are_possible:
        with host_calls().tracing_source_of(watcher.real), _refusing_on_errors():
            return traced_copy(proxy)(*args, **kwargs)
    try:
        return (
            invoke(traced_copy(proxy), args, kwargs)
            if is_users
            else traced_copy(proxy)(*args, **kwargs)
        )
    except FusecError as error:
        if is_users or type(error) is not FusecError:
            raise
    return graph_break("calling", operator.call, proxy, *args, **kwargs)


@models("__get__", FunctionType, CachedFunction, type(np.random.Generator.random))
def _bind_function(proxy: Any, instance: Any, owner: Any = None) -> Any:
    return proxy if instance is None else MethodType(proxy, instance)


models("__get__", MethodType)(lambda proxy, instance, owner=None: proxy)
models("__get__", staticmethod)(lambda proxy, instance, owner=None: proxy.__func__)
models("__get__", classmethod)(lambda proxy, instance, owner: MethodType(proxy.__func__, owner))


@models("__call__", MethodType)
def _call_method(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    return proxy.__func__(proxy.__self__, *args, **kwargs)


@models("__call__", BuiltinFunctionType, MethodWrapperType)
def _call_builtin(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a bound method, such as `table.get`, on the tracer for its object."""
    owner = watcher_of(proxy).real.__self__
    is_followed = type(owner) in _HAVE_TRACED_METHODS or (owner is not None and is_constant(owner))
    if is_followed and watcher_of(proxy).captures.trace.is_reusable:
        return getattr(proxy.__self__, proxy.__name__)(*args, **kwargs)
    return graph_break("calling", operator.call, proxy, *args, **kwargs)


@models("__call__", functools.partial)
def _call_partial(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    return proxy.func(*proxy.args, *args, **{**proxy.keywords, **kwargs})


def _use_accessor(which: str, proxy: Any, instance: Any, *value: Any) -> Any:
    if (accessor := getattr(proxy, which)) is None:
        raise AttributeError(f"the property {watcher_of(proxy).name} has no {which}")
    return accessor(instance, *value)


models("__set__", property)(functools.partial(_use_accessor, "fset"))
models("__delete__", property)(functools.partial(_use_accessor, "fdel"))


@models("__get__", property)
def _get_property(proxy: Any, instance: Any, owner: Any = None) -> Any:
    return proxy if instance is None else _use_accessor("fget", proxy, instance)


@models("__get__", functools.cached_property)
def _get_cached_property(proxy: Any, instance: Any, owner: Any = None) -> Any:
    """Models `cached_property`.

    Before Python 3.12 the real one takes a lock, which would be a graph break.
    """
    if instance is None:
        return proxy
    cache = attribute_dict(instance)
    if proxy.attrname not in cache:
        cache[proxy.attrname] = proxy.func(instance)
    return cache[proxy.attrname]


def _early_source(value: Any) -> Source | None:
    """Returns an expression for an argument that needs no kernel's result, or else None."""
    if type(value) is Number:
        return value.source
    if type(value) is tuple:
        parts = [*map(_early_source, value)]
        return None if None in parts else tuple_of(parts)
    if is_proxy(value):
        return None if watcher_of(value).real is ABSENT else watcher_of(value).source
    return source_of(value) if is_constant(value) else None


def _is_self_contained(function: Any) -> bool:
    """Returns whether a function names nothing but its arguments and pure libraries."""
    if type(function) is not FunctionType or function.__closure__:
        return False
    facts = facts_of(function.__code__)
    named = (function.__globals__.get(name, vars(builtins).get(name)) for name in facts.names)
    return "random" not in facts.attributes and all(
        x is None or is_library_module(x) or (is_constant(x) and not is_value(x)) for x in named
    )


def _with_keywords(function: Any, args: Any, names: Any, values: Any) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))


def _call_before_kernels(proxy: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Has the guard function make a repeatable lookup on every call, before the kernels run."""
    watcher = watcher_of(proxy)
    captures = watcher.captures
    given = _early_source((args, tuple(kwargs), tuple(kwargs.values())))
    if given is None or not captures.trace.is_reusable:
        return graph_break("calling", operator.call, proxy, *args, **kwargs)
    real_args, real_values = map(_example, (args, tuple(kwargs.values())))
    with captures.trace.suspended():
        result = _with_keywords(watcher.real, real_args, kwargs, real_values)
    if kwargs:
        source = expression("{}({}, *{})", _with_keywords, watcher.source, given)
    else:
        source = expression("{}(*{})", watcher.source, given.operands[0])
    return captures.tracer_for(result, source, f"{watcher.name}()")


models("__call__", weakref.ref)(lambda proxy: _call_before_kernels(proxy, (), {}))


@models("__call__", CachedFunction)
def _call_cached(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Models a call of a `functools.cache`.

    A miss runs the user's code early, so it must come before any write, only once, and for certain.
    """
    watcher = watcher_of(proxy)
    captures, cached = watcher.captures, watcher.real
    captures.cached_calls[id(cached)] += 1
    size = cached.cache_parameters()["maxsize"]
    may_evict = size is not None and captures.cached_calls[id(cached)] > size
    is_pure = _is_self_contained(cached.__wrapped__) and not any(
        map(is_proxy, (*args, *kwargs.values()))
    )
    if not is_pure and (may_evict or captures.trace.scope.parent or captures.has_written()):
        return graph_break("calling", operator.call, proxy, *args, **kwargs)
    captures.trace.guards.require_same(watcher.source, cached)
    return _call_before_kernels(proxy, args, kwargs)


def _example(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_example, value))
    if is_proxy(value):
        return watcher_of(value).real
    return value.example if type(value) is Number else value
