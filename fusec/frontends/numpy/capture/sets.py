"""Models of the methods of sets, where the order of their members cannot matter or is known."""

import operator
from functools import partial
from typing import Any

from fusec._private.cpython import is_updating_in_place
from fusec.frontends.numpy.capture.natives import models
from fusec.frontends.numpy.capture.proxies import COMPARISONS, graph_break, watcher_of
from fusec.frontends.numpy.capture.state import specialise
from fusec.frontends.numpy.capture.trust import is_constant, is_proxy
from fusec.frontends.numpy.frames import traced_frame


def _use_member(method: Any, proxy: Any, member: Any, /) -> Any:
    if not is_constant(plain := specialise(member)):
        return graph_break("using the set", method, proxy, member)
    members = watcher_of(proxy).contents
    return members.holds(plain) if method is set.__contains__ else members.change(method, plain)


def _use_members(method: Any, use: Any, proxy: Any, /, *args: Any) -> Any:
    if (members := watcher_of(proxy).contents).changes():
        return graph_break("using the set", method, proxy, *args)
    return use(members.whole(), *args)


def _compare_members(method: Any, listed: list[Any], other: Any) -> Any:
    return method(set(listed), set(other) if is_proxy(other) and isinstance(other, set) else other)


def _update_from_set(name: str, proxy: Any, left: Any) -> Any:
    """Applies a reflected set operator.

    `mine |= proxy` must change `mine`, although Python has already fallen back from doing that.
    """
    is_in_place = type(left) is set and (frame := traced_frame()) and is_updating_in_place(frame)
    operation = getattr(operator, f"i{name}") if is_in_place else getattr(operator, f"__{name}__")
    return watcher_of(proxy).captures.trace.graph_break("combining sets", operation, left, proxy)


for _name in ("__contains__", "add", "discard"):
    models(_name, set)(partial(_use_member, getattr(set, _name)))
models("__iter__", set)(partial(_use_members, set.__iter__, iter))
models("__len__", set)(partial(_use_members, set.__len__, len))
for _name in (*(f"__{name}__" for name in COMPARISONS), "isdisjoint", "issubset", "issuperset"):
    _method = getattr(set, _name)
    models(_name, set)(partial(_use_members, _method, partial(_compare_members, _method)))
for _name in ("and", "or", "sub", "xor"):
    models(f"__r{_name}__", set)(partial(_update_from_set, _name))
