"""Stand-ins for the user's own objects, classes and modules, such as a layer with its weights."""

import inspect
import sys
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from fusec.dialects.errors import FusecError
from fusec.frontends.tracing.containers import Store
from fusec.frontends.tracing.script import Script, Source, call, expression

_NOT_FORWARDED = {"__init__", "__del__", "__getattribute__", "__getattr__", "__setattr__"}


def attribute_names(value: Any) -> list[str]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    named = (name for name in slots if not name.startswith("__") and hasattr(value, name))
    return [*getattr(value, "__dict__", ()), *named]


class ObjectWatcher:
    """`proxy` stands in for the object. Its methods and properties run on the proxy too."""

    def __init__(
        self,
        real: Any,
        source: Source,
        name: str,
        script: Script,
        stand_in: Callable[..., Any],
        is_users: Callable[[Any], bool],
    ) -> None:
        self.real = real
        self.source = source
        self.name = name
        self.script = script
        self.stand_in = stand_in
        self.read: dict[str, Any] = {}
        self.written: dict[str, Any] = {}
        own = {
            attribute: member
            for base in reversed(type(real).__mro__)
            if is_users(base)
            for attribute, member in vars(base).items()
            if attribute.startswith("__")
        }
        self.controls_stores = "__setattr__" in own
        members = {
            "__hash__": lambda _: self._hash(),
            "__eq__": lambda proxy, other: proxy is other or (other is real and self._pin()),
            **({"__call__": lambda _, *a, **k: real(*a, **k)} if isinstance(real, type) else {}),
            **{n: m for n, m in own.items() if n.startswith("__dataclass")},
            **{
                attribute: self._forwarded(attribute)
                for attribute, member in own.items()
                if attribute not in _NOT_FORWARDED and inspect.isroutine(member)
                if not isinstance(member, staticmethod)
            },
            "__getattribute__": lambda _, attribute: self._fetch(attribute),
            "__setattr__": lambda _, attribute, value: self._store(attribute, value),
            "__delattr__": lambda _, attribute: self._refuse(f"deleting {name}.{attribute}"),
        }
        self.proxy = type(type(real).__name__, (), members)()

    def _refuse(self, action: str) -> None:
        raise FusecError(f"{action} is not supported")

    def _pin(self) -> bool:
        """Ties the trace to this very object, rather than to any with such attributes."""
        self.script.require(expression("{} is {}", self.source, self.real))
        return True

    def _hash(self) -> int:
        self._pin()
        return hash(self.real)

    def _forwarded(self, special: str) -> Callable[..., Any]:
        return lambda _, *args, **kwargs: self._fetch(special)(*args, **kwargs)

    def _accessor(self, attribute: str, which: str) -> Callable[..., Any] | None:
        kind = type(self.real)
        member = inspect.getattr_static(kind, attribute, None)
        if not isinstance(member, property):
            return None
        if (function := getattr(member, which)) is None:
            raise AttributeError(f"property '{attribute}' of '{kind.__name__}' has no {which}")
        source = call(getattr, kind, attribute).attribute(which)
        return self.stand_in(function, source, self.name)  # type: ignore[no-any-return]

    def _state(self) -> dict[str, Any]:
        listed = attribute_names(self.real)
        self.script.require(expression("{} == {}", call(attribute_names, self.source), listed))
        return {attribute: self._fetch(attribute) for attribute in (*listed, *self.written)}

    def _fetch(self, attribute: str) -> Any:
        if attribute == "__class__":
            return type(self.real)
        if attribute == "__dict__":
            return MappingProxyType(self._state())
        if attribute == "__reduce_ex__":  # This is how `copy` makes another.
            return lambda _: (object.__new__, (type(self.real),), self._state())
        if attribute in self.written:
            return self.written[attribute]
        if getter := self._accessor(attribute, "fget"):
            return getter(self.proxy)
        if attribute not in self.read:
            if not hasattr(self.real, attribute):
                self.script.require(expression("not {}", call(hasattr, self.source, attribute)))
            value, source = getattr(self.real, attribute), self.source.attribute(attribute)
            label = f"{self.name}.{attribute}"
            self.read[attribute] = self.stand_in(value, source, label, sys._getframe(2))
        return self.read[attribute]

    def _store(self, attribute: str, value: Any) -> None:
        if setter := self._accessor(attribute, "fset"):
            setter(self.proxy, value)
        elif self.controls_stores:
            self._refuse(f"setting {self.name}.{attribute} through a __setattr__ method")
        else:
            self.written[attribute] = value

    def stores(self) -> list[Store]:
        return [
            Store(setattr, self.source, attribute, value)
            for attribute, value in self.written.items()
            if attribute not in self.read or value is not self.read[attribute]
        ]
