"""Stand-ins for lists and dicts. They note whether they were read, and how they were changed."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusec.dialects.errors import FusecError
from fusec.frontends.tracing.script import Script, Source, call, expression


@dataclass
class Store:
    """The function did `setter(source, key, value)`, where it had read `former`."""

    setter: Callable[[Any, Any, Any], object]
    source: Source
    key: Any
    value: Any
    former: Any = None


def append_to(target: list[Any], _: None, value: Any) -> None:
    target.append(value)


def _replace_contents(target: Any, _: None, contents: Any) -> None:
    target.clear()
    (target.extend if isinstance(target, list) else target.update)(contents)


def refilled(model: Any, keys: Iterable[Any] = (), values: Iterable[Any] = ()) -> Any:
    """A mapping of the model's kind, with these items."""
    made = copy.copy(model)
    made.clear()
    made.update(zip(keys, values, strict=True))
    return made


class _Watched:
    """The trace depends on a container's length or keys only if it was read."""

    def __init__(self, real: Any, source: Source, script: Script) -> None:
        self._real = real
        self._source = source
        self._script = script
        self._keys = list(range(len(real)) if isinstance(real, list) else real)
        self._former: dict[Any, Any] = {}
        self._was_read = False
        script.needed.append(source.check("type({}) is {}", type(real)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Makes `copy` give a container of the real kind."""
        self._note_read()
        if isinstance(self, list):
            return list, (), None, list.__iter__(self)
        return partial(refilled, self._real), (), None, None, iter(dict.items(self))  # type: ignore[arg-type]

    def _note_read(self) -> None:
        if not self._was_read:
            self._was_read = True
            measure = len if isinstance(self._real, list) else list
            self._script.require(
                expression("{} == {}", call(measure, self._source), measure(self._keys))
            )

    def _changes(self, now: dict[Any, Any], whole: Any) -> list[Store]:
        if list(now)[: len(self._keys)] != self._keys:
            return [Store(_replace_contents, self._source, None, whole)]
        is_list = isinstance(self._real, list)
        return [
            Store(append_to, self._source, None, value)
            if is_list and key not in self._former
            else Store(operator.setitem, self._source, key, value, self._former.get(key))
            for key, value in now.items()
            if key not in self._former or value is not self._former[key]
        ]


class WatchedList(_Watched, list[Any]):
    def fill(self, stand_in: Callable[[Any], Any]) -> None:
        self._former = {key: stand_in(key) for key in self._keys}
        list.extend(self, self._former.values())

    def stores(self) -> list[Store]:
        now = list.copy(self)
        return self._changes(dict(enumerate(now)), now)


class WatchedDict(_Watched, dict[Any, Any]):
    def fill(self, stand_in: Callable[[Any], Any], key_stand_in: Callable[[Any], Any]) -> None:
        self._former = {key_stand_in(key): stand_in(key) for key in self._keys}
        dict.update(self, self._former)

    def _is_item(self, name: str) -> bool:
        """Whether the real one is a dict whose items are its attributes too."""
        return name in self._real and getattr(self._real, name, None) is self._real[name]

    def __getattr__(self, name: str) -> Any:
        if self._is_item(name):
            return self[name]
        if name.startswith("_") or not hasattr(self._real, name):
            raise AttributeError(name)
        raise FusecError(f"{type(self._real).__name__}.{name} is not supported")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        elif self._is_item(name):
            self[name] = value
        else:
            raise FusecError(f"setting {type(self._real).__name__}.{name} is not supported")

    def __missing__(self, key: Any) -> Any:
        if not isinstance(self._real, defaultdict) or self._real.default_factory is None:
            raise KeyError(key)
        return self.setdefault(key, self._real.default_factory())

    def stores(self) -> list[Store]:
        now = dict(dict.items(self))
        return self._changes(now, now)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        for each in (self, *args):
            if issubclass(type(each), _Watched):
                each._note_read()
        return method(self, *args, **kwargs)

    return noted


_BLIND = {"append", "__init__", "__new__", "__getattribute__", "__class_getitem__", "fromkeys"}
for _class, _base in ((WatchedList, list), (WatchedDict, dict)):
    for _name, _method in vars(_base).items():
        if callable(_method) and _name not in _BLIND:
            setattr(_class, _name, _noting(_method))
# Having this makes `[] + watched` ask first, where list's own addition would read it unseen.
WatchedList.__radd__ = lambda self, other: other + self[:]  # type: ignore[attr-defined]
