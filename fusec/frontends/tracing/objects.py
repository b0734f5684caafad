"""Stand-ins for the user's own objects and modules, such as a layer that holds its weights."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from fusec.frontends.tracing.containers import Store
from fusec.frontends.tracing.script import Source, call

StandIn = Callable[..., Any]

_NOT_FORWARDED = {"__init__", "__del__", "__getattribute__", "__getattr__", "__setattr__"}


def proxy_for(
    real: Any, source: Source, name: str, stand_in: StandIn, is_users: Callable[[Any], bool]
) -> tuple[Any, Callable[[], list[Store]]]:
    """The proxy, and a function that lists the attributes that were set on it."""
    kind = type(real)
    read: dict[str, Any] = {}
    written: dict[str, Any] = {}

    def fetch(proxy: Any, attribute: str) -> Any:
        if attribute == "__class__":
            return kind
        if attribute in written:
            return written[attribute]
        member = inspect.getattr_static(kind, attribute, None)
        if isinstance(member, property) and member.fget is not None:
            return stand_in(member.fget, call(getattr, kind, attribute).attribute("fget"), name)(
                proxy
            )
        if attribute not in read:
            if not hasattr(real, attribute):
                stand_in(False, call(hasattr, source, attribute), name)
            value = getattr(real, attribute)
            label = f"{name}.{attribute}"
            read[attribute] = stand_in(value, source.attribute(attribute), label, sys._getframe(1))
        return read[attribute]

    def store(proxy: Any, attribute: str, value: Any) -> None:
        written[attribute] = value

    def forwarded(special: str) -> Callable[..., Any]:
        return lambda proxy, *args, **kwargs: fetch(proxy, special)(*args, **kwargs)

    specials = {
        attribute: forwarded(attribute)
        for base in kind.__mro__
        if is_users(base)
        for attribute, member in vars(base).items()
        if attribute.startswith("__") and attribute not in _NOT_FORWARDED
        if callable(member) and not isinstance(member, staticmethod | type)
    }
    proxy = type(kind.__name__, (), {**specials, "__getattribute__": fetch, "__setattr__": store})()

    def stores() -> list[Store]:
        changed = {key: value for key, value in written.items() if value is not read.get(key, read)}
        return [Store(setattr, source, key, x, read.get(key)) for key, x in changed.items()]

    return proxy, stores
