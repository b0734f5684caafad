"""Models of what objects and classes inherit: attributes, construction, identity and copying."""

import copyreg
import functools
import inspect
import operator
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from datetime import date, datetime, time
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from fusec.frontends.numpy.capture.natives import models
from fusec.frontends.numpy.capture.proxies import (
    CONTAINERS,
    Watcher,
    bind,
    call_method,
    class_of,
    graph_break,
    is_data_descriptor,
    lookup,
    new_proxy,
    peek,
    real_class,
    watcher_of,
)
from fusec.frontends.numpy.capture.state import ABSENT, Items
from fusec.frontends.numpy.capture.trust import (
    SEEDED,
    is_native,
    is_proxy,
    is_trusted,
)
from fusec.frontends.numpy.guards import Source
from fusec.frontends.numpy.trace import current_trace

CachedFunction = type(functools.cache(len))
_CONSTRUCTED = (OrderedDict, dict, list, tuple, SimpleNamespace, object)
"""The native classes that an object which the function makes may derive from."""
_ORDINARY = (
    *(object, *CONTAINERS, defaultdict, SimpleNamespace, threading.local, functools.partial),
    *(FunctionType, BuiltinFunctionType, MethodWrapperType, CachedFunction),
    *(property, classmethod, staticmethod, date, datetime, time, weakref.ref),
)
"""Native classes whose attributes work as those of `object` do."""


def _no_attribute(watcher: Watcher, name: str) -> AttributeError:
    return AttributeError(f"'{watcher.kind.__name__}' object has no attribute '{name}'")


def attribute_dict(proxy: Any) -> Any:
    """Returns `vars` of a proxy. An object that the function made has an ordinary dict."""
    watcher = watcher_of(proxy)
    if (own := watcher.attributes) is None:
        raise _no_attribute(watcher, "__dict__")
    if own.real is None:
        return own.now
    return watcher.captures.tracer_for(own.real, own.source, f"vars({watcher.name})")


@models("__getattribute__", *_ORDINARY)
def get_attribute(proxy: Any, name: str) -> Any:
    if name == "__dict__":
        return attribute_dict(proxy)
    watcher = watcher_of(proxy)
    own, member = watcher.attributes, lookup(watcher.captures, watcher.kind, name)
    if own and not is_data_descriptor(member):
        value = own.get(name, name=f"{watcher.name}.{name}")
        if value is not ABSENT:
            return value
    if member is ABSENT:
        raise _no_attribute(watcher, name)
    return bind(member, proxy, class_of(proxy), watcher.attribute_source(name))


@models("__getattribute__", ModuleType)
def _get_module_attribute(proxy: Any, name: str) -> Any:
    try:
        return get_attribute(proxy, name)
    except AttributeError:
        own = watcher_of(proxy).attributes
        if own is None or (fallback := own.get("__getattr__")) is ABSENT:
            raise
    return fallback(name)


@models("__getattribute__", MethodType)
def _get_method_attribute(proxy: Any, name: str) -> Any:
    if (member := lookup(watcher_of(proxy).captures, MethodType, name)) is ABSENT:
        return getattr(proxy.__func__, name)
    return bind(member, proxy, class_of(proxy), watcher_of(proxy).attribute_source(name))


@models("__getattribute__", type)
def _get_class_attribute(cls: Any, name: str) -> Any:
    watcher = watcher_of(cls)
    inherited = lookup(watcher.captures, watcher.kind, name)
    if not is_data_descriptor(inherited):
        if (member := lookup(watcher.captures, watcher.real, name)) is not ABSENT:
            return bind(member, None, cls)
        if inherited is ABSENT:
            raise AttributeError(f"type object '{watcher.name}' has no attribute '{name}'")
    return bind(inherited, cls, class_of(cls))


def _store(fallback: Any, proxy: Any, name: str, *value: Any) -> None:
    """Sets an attribute, or with no value, deletes it."""
    watcher = watcher_of(proxy)
    member, own = lookup(watcher.captures, watcher.kind, name), watcher.attributes
    is_class = issubclass(watcher.kind, type)
    if is_proxy(member) and is_data_descriptor(member):
        call_method(member, "__set__" if value else "__delete__", proxy, *value)
    elif value and type(member) is MemberDescriptorType and not is_native(member.__objclass__):
        watcher.slots.now[member] = value[0]
    elif is_data_descriptor(member) or (is_class and (not value or is_native(watcher.real))):
        graph_break("changing", fallback, proxy, name, *value)
    elif own is None or (not value and name not in own.whole()):
        raise _no_attribute(watcher, name)
    elif value:
        own.now[name] = value[0]
    else:
        del own.now[name]


for _owner in (*_ORDINARY, ModuleType, type):
    for _name in {"__setattr__", "__delattr__"}.intersection(vars(_owner)):
        models(_name, _owner)(functools.partial(_store, vars(_owner)[_name]))


def native_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if is_native(base) and not is_mixin(base))


def is_mixin(base: type) -> bool:
    return base.__module__ == "typing"


def new_generator(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return current_trace().graph_break("making a random generator", make, *args, **kwargs)


def _can_construct(watcher: Watcher) -> bool:
    """Returns whether an instance of the watched class can be made as a proxy."""
    kind, captures = watcher.real, watcher.captures
    is_known = captures.trace.is_reusable or kind in _CONSTRUCTED or captures.is_users(kind)
    return is_known and native_base(kind) in _CONSTRUCTED and peek(kind, "__del__") is ABSENT


@models("__call__", type)
def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher = watcher_of(cls)
    if watcher.real is type and len(args) == 1:
        return class_of(args[0])
    if watcher.real not in (type, object) and is_trusted(watcher.real):
        return watcher.real(*args, **kwargs)
    if watcher.real in SEEDED:
        return new_generator(watcher.real, *args, **kwargs)
    if not _can_construct(watcher):
        return graph_break("calling", type.__call__, cls, *args, **kwargs)
    made = cls.__new__(cls, *args, **kwargs)
    if isinstance(made, cls):
        call_method(made, "__init__", *args, **kwargs)
    return made


@models("__new__", *_CONSTRUCTED)
def _new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, kind = watcher_of(cls), real_class(cls)
    if not _can_construct(owner) or inspect.isabstract(kind):
        return graph_break("making a", native_base(kind).__new__, cls, *args, **kwargs)
    watcher = Watcher(owner.captures, kind, ABSENT, Source(None), f"a new {kind.__name__}")
    if watcher.container is tuple:
        watcher.contents = Items(owner.captures, watcher.name, tuple(*args), True)
    return new_proxy(watcher)


@models("__init__", object)
def _init(proxy: Any, /, *args: Any, **kwargs: Any) -> None:
    kind = watcher_of(proxy).kind
    has_own_init = peek(kind, "__init__") is not object.__init__
    if (args or kwargs) and (has_own_init or peek(kind, "__new__") is object.__new__):
        raise TypeError(f"{kind.__name__}() takes no arguments")


@models("__init__", SimpleNamespace)
def _init_namespace(proxy: Any, /, *args: Any, **kwargs: Any) -> None:
    attribute_dict(proxy).update(*args, **kwargs)


@models("__eq__", object)
def _equals(proxy: Any, other: Any) -> Any:
    watcher_of(proxy).captures.compares_identities = True
    return proxy is other or NotImplemented


@models("__ne__", object)
def _differs(proxy: Any, other: Any) -> Any:
    equal = call_method(proxy, "__eq__", other)
    return equal if equal is NotImplemented else not equal


for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    models(_name, object)(lambda proxy, other: NotImplemented)


def guard_identity(proxy: Any) -> Any:
    """Returns the real object and guards on its identity.

    An object that the function made has only its proxy, which is returned.
    """
    watcher = watcher_of(proxy)
    if watcher.real is ABSENT:
        return proxy
    watcher.captures.trace.guards.require_same(watcher.source, watcher.real)
    return watcher.real


@models("__hash__", object)
def _hash(proxy: Any) -> int:
    """Returns a hash that stays the same when a graph break builds the real object."""
    watcher = watcher_of(proxy)
    watcher.captures.compares_identities = True
    own = object.__hash__(proxy if watcher.real is ABSENT else watcher.real)
    return vars(watcher).setdefault("hash", own)  # type: ignore[no-any-return]


models("__str__", object)(repr)
models("__format__", object)(lambda proxy, spec: format(str(proxy), spec))


@models("__reduce_ex__", object)
@models("__reduce__", SimpleNamespace)
def _reduce(proxy: Any, protocol: int = 4) -> Any:
    """Returns the recipe from which `copy` makes a copy, or a name to keep the original."""
    watcher = watcher_of(proxy)
    kind, base = watcher.kind, native_base(watcher.kind)
    if kind in (FunctionType, BuiltinFunctionType, MethodType):
        return watcher.name
    if type(peek(kind, "__reduce__")) is FunctionType:
        return proxy.__reduce__()
    if base not in (object, dict, list, tuple, SimpleNamespace):
        return graph_break("copying", operator.methodcaller("__reduce_ex__", protocol), proxy)
    arguments = proxy.__getnewargs__() if hasattr(kind, "__getnewargs__") else ()
    if kind in (dict, list):
        maker: Any = kind, ()
    else:
        maker = copyreg.__newobj__, (class_of(proxy), *arguments)  # type: ignore[attr-defined]
    items, entries = (iter(proxy) if base is list else None), None
    if base is dict:
        entries = iter(proxy.items())
    return (*maker, proxy.__getstate__(), items, entries)


@models("__getstate__", object)
def _state(proxy: Any) -> Any:
    watcher = watcher_of(proxy)
    own = dict(watcher.attributes.whole()) if watcher.attributes else None
    slots = {
        member.__name__: value
        for base in watcher.kind.__mro__
        for member in vars(base).values()
        if type(member) is MemberDescriptorType and not is_native(base)
        if (value := watcher.slots.get(member)) is not ABSENT
    }
    return (own or None, slots) if slots else own or None
