"""Models of the methods of dicts, lists, tuples and deques.

A method runs on a real container of tracers. The commonest need only one item of it, so that a
trace depends on nothing else that the container holds.
"""

from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

from fusec.frontends.numpy.capture.natives import MODELS, models
from fusec.frontends.numpy.capture.proxies import (
    COMPARISONS,
    CONTAINERS,
    OPERATORS,
    method_of,
    watcher_of,
)
from fusec.frontends.numpy.capture.state import ABSENT, Entries, specialise
from fusec.frontends.numpy.capture.trust import is_constant, is_proxy

_BINARY = {
    *(f"__{name}__" for name in COMPARISONS),
    *(f"__{prefix}{name}__" for name in OPERATORS for prefix in ("", "r", "i")),
}
_NEED_THE_REAL_TYPE = ("__reduce__", "__sizeof__")


def contents(value: Any) -> Any:
    """Returns a container's proxy as a real container of tracers, and any other value unchanged."""
    is_container = is_proxy(value) and watcher_of(value).container not in (None, set)
    return watcher_of(value).contents.whole() if is_container else value


def _delegate(method: Any, proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    whole, name = contents(proxy), method.__name__
    if name in _BINARY:
        args = tuple(map(contents, args))
    result = method(whole, *args, **kwargs)
    return proxy if result is whole and name in _BINARY else result


for _container in {*CONTAINERS} - {set}:
    for _name, _method in vars(_container).items():
        is_method = type(_method) in (MethodDescriptorType, WrapperDescriptorType)
        if is_method and _name not in _NEED_THE_REAL_TYPE:
            MODELS.setdefault(id(_method), partial(_delegate, _method))


def _entries_for(proxy: Any, key: Any) -> tuple[Entries, Any]:
    entries, plain = watcher_of(proxy).contents, specialise(key)
    if not is_constant(plain):
        entries.whole()
    return entries, plain


@models("get", dict)
def _get(proxy: Any, key: Any, default: Any = None, /) -> Any:
    entries, key = _entries_for(proxy, key)
    return default if (value := entries.get(key)) is ABSENT else value


@models("__contains__", dict)
def _contains(proxy: Any, key: Any) -> bool:
    return _get(proxy, key, ABSENT) is not ABSENT


@models("__getitem__", dict)
def _get_item(proxy: Any, key: Any) -> Any:
    if (value := _get(proxy, key, ABSENT)) is not ABSENT:
        return value
    if (fallback := method_of(proxy, "__missing__")) is ABSENT:
        raise KeyError(key)
    return fallback(key)


@models("__setitem__", dict, OrderedDict)
def _set_item(proxy: Any, key: Any, value: Any) -> None:
    entries, key = _entries_for(proxy, key)
    entries.now[key] = value


@models("setdefault", dict)
def _set_default(proxy: Any, key: Any, default: Any = None, /) -> Any:
    if (value := _get(proxy, key, ABSENT)) is ABSENT:
        _set_item(proxy, key, value := default)
    return value


@models("update", dict)
def _update(proxy: Any, /, *args: Any, **kwargs: Any) -> None:
    for key, value in dict(*args, **kwargs).items():
        _set_item(proxy, key, value)


@models("__missing__", defaultdict)
def _missing(proxy: Any, key: Any) -> Any:
    if proxy.default_factory is None:
        raise KeyError(key)
    proxy[key] = value = proxy.default_factory()
    return value


@models("append", list, deque)
def _append(proxy: Any, value: Any, /) -> None:
    watcher_of(proxy).contents.append(value)


@models("extend", list)
def _extend(proxy: Any, values: Any, /) -> None:
    values = list(values)
    for value in values:
        _append(proxy, value)


@models("__iadd__", list)
def _add_in_place(proxy: Any, values: Any) -> Any:
    _extend(proxy, values)
    return proxy


@models("__len__", list, dict)
def _length(proxy: Any) -> Any:
    return watcher_of(proxy).contents.length()


@models("__getitem__", list, tuple)
def _item(proxy: Any, key: Any) -> Any:
    if type(key := specialise(key)) is int:
        return watcher_of(proxy).contents.item(key)
    return contents(proxy)[key]
