"""Mutable things as a traced function sees them: dicts, attributes, lists and closure cells.

Each read adds a guard. Each write stays here, where later reads find it, until the
guard function repeats it on the real thing.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from types import CellType
from typing import Any, NamedTuple, Protocol

from fusec.frontends.numpy.capture.trust import is_constant
from fusec.frontends.numpy.frames import Globals
from fusec.frontends.numpy.guards import Source, call, expression, source_of
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.trace import Trace

ABSENT: Any = object()


class Reader(Protocol):
    trace: Trace

    def tracer_for(self, value: Any, source: Source, name: str) -> Any: ...


class Change(NamedTuple):
    """A write, which each call repeats as `function(the real thing, *values)`."""

    function: Callable[..., object]
    values: tuple[Any, ...] = ()


def specialise(value: Any) -> Any:
    """Returns the value with real numbers in place of tracers, and guards on their values."""
    if type(value) is tuple:
        return tuple(map(specialise, value))
    return value.specialise() if type(value) is Number else value


def _are_identical(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return list(map(id, left)) == list(map(id, right))


class State:
    """The traced contents of one mutable object, with the writes that are pending.

    A state with no real object attached belongs to an object that the function has made.
    """

    real: Any = None
    source: Source
    is_whole = True
    """True if all of the contents have been read, and not just single items."""

    def __init__(self, reader: Reader, name: str) -> None:
        self.reader = reader
        self.name = name

    @property
    def alias_class(self) -> type:
        """Returns a key that is equal for two states whose real objects could be aliases."""
        return type(self)

    def attach(self, real: Any, source: Source) -> None:
        self.real, self.source = real, source

    def _require(self, template: str, *operands: object) -> None:
        self.reader.trace.guards.require(expression(template, *operands))

    def _members(self, listed: Sequence[Any], source: Source) -> list[Any]:
        """Returns tracers for the keys of a dict or the members of a set."""
        if all(is_constant(x) and type(x) is not tuple for x in listed):
            self._require("{} == {}", source, listed)
            if (kinds := [*map(type, listed)]) != [str] * len(listed):  # 1 equals 1.0.
                self._require("[*map(type, {})] == {}", source, kinds)
            return list(listed)
        self._require("len({}) == {}", source, len(listed))
        label = f"a key of {self.name}"
        return [
            specialise(self.reader.tracer_for(x, source.item(n), label))
            for n, x in enumerate(listed)
        ]

    def changes(self) -> list[Change]:
        raise NotImplementedError

    def unwritten(self, key: Any) -> Any:
        """Returns what lay under a key before the function wrote to it, or ABSENT if unknown."""
        return ABSENT

    def refresh(self) -> None:
        """Forgets the writes, which have been made, and follows whatever other code has done."""
        raise NotImplementedError


class Entries(State):
    """The state of a dict. `now` holds only the writes, until something needs the whole."""

    def __init__(self, reader: Reader, name: str, now: dict[Any, Any], is_whole: bool) -> None:
        super().__init__(reader, name)
        self.now = now
        self.is_whole = is_whole
        self.former: dict[Any, Any] = {}
        """The tracer that was read under each key."""
        self._keys: list[Any] = []
        self._is_counted = False
        self._snapshot: list[Any] | None = None
        self._base: Any = OrderedDict if isinstance(now, OrderedDict) else dict

    def _peek(self, key: Any) -> Any:
        return dict.get(self.real, key, ABSENT)

    def _source_of(self, key: Any) -> Source:
        """Returns an entry's source. It avoids a subclass's methods, which might have effects."""
        is_plain = type(self.real) is dict
        return self.source.item(key) if is_plain else call(dict.get, self.source, key, ABSENT)

    def _require_absent(self, key: Any) -> None:
        if type(self.real) is dict:
            self._require("{} not in {}", key, self.source)
        else:
            self._require("{} is {}", self._source_of(key), ABSENT)

    def _setter(self) -> Callable[..., object]:
        return operator.setitem if type(self.real) is dict else self._base.__setitem__

    def get(self, key: Any, source: Source | None = None, name: str = "") -> Any:
        """Returns the tracer under a key, or ABSENT.

        `source` is a quicker expression for the value, if there is one.
        """
        if key in self.now or self.is_whole:
            return dict.get(self.now, key, ABSENT)
        if key not in self.former:
            if (value := self._peek(key)) is ABSENT:
                self._require_absent(key)
            else:
                label = name or f"{self.name}[{key!r}]"
                value = self.reader.tracer_for(value, source or self._source_of(key), label)
            self.former[key] = value
        return self.former[key]

    def unwritten(self, key: Any) -> Any:
        if key in self.now and not self.is_whole:
            written = self.now.pop(key)
            self.get(key)
            self.now[key] = written
        return self.former.get(key, ABSENT)

    def length(self) -> Any:
        """Returns the length as a tracer, so that a dict may grow without a new trace."""
        if self.is_whole or self.now:
            return len(self.whole())
        self._is_counted = True
        return self.reader.tracer_for(
            dict.__len__(self.real), call(dict.__len__, self.source), self.name
        )

    def _real_items(self) -> list[Any]:
        return [part for item in self._base.items(self.real) for part in item]

    def _load(self, written: dict[Any, Any]) -> None:
        self._snapshot = self._real_items()
        keys, values = self._snapshot[::2], self._snapshot[1::2]
        self._keys = self._members(keys, call(list, call(self._base.keys, self.source)))
        listed = call(list, call(self._base.values, self.source))
        for n, (key, value) in enumerate(zip(self._keys, values, strict=True)):
            if key not in written and key not in self.former:
                source = self._source_of(key) if key is keys[n] else listed.item(n)
                label = f"{self.name}[{key!r}]" if key is keys[n] else f"a value of {self.name}"
                self.former[key] = self.reader.tracer_for(value, source, label)
        contents = {key: self.former.get(key) for key in self._keys} | written
        if not _are_identical(self.now, contents):  # An iterator survives new values.
            self.now.clear()
        self.now.update(contents)

    def whole(self) -> dict[Any, Any]:
        if not self.is_whole:
            self._load(dict(self.now))
            self.is_whole = True
        return self.now

    def changes(self) -> list[Change]:
        items = list(self._base.items(self.now))
        if type(self.now) is Globals:
            items = [(key, x) for key, x in items if key not in Globals.OWN_NAMES]
        setter = self._setter()
        if not _are_identical([key for key, _ in items[: len(self._keys)]], self._keys):
            return [Change(self._base.clear), *(Change(setter, item) for item in items)]
        former = self.former
        return [Change(setter, (k, x)) for k, x in items if x is not former.get(k, ABSENT)]

    def touches(self, keys: set[Any]) -> bool:
        return self.is_whole or self._is_counted or not keys.isdisjoint([*self.former, *self.now])

    def refresh(self) -> None:
        if not self.is_whole:
            self.former.clear()
            for key in [*self.now]:
                if key != "__builtins__":
                    del self.now[key]
        elif self._snapshot is None or self.changes() or self._has_moved(self._snapshot):
            self.former.clear()
            self._load({})

    def _has_moved(self, snapshot: list[Any]) -> bool:
        return not _are_identical(snapshot, self._real_items())


class ClassEntries(Entries):
    """The attributes that one class defines."""

    def _peek(self, key: Any) -> Any:
        return vars(self.real).get(key, ABSENT)

    def _source_of(self, key: Any) -> Source:
        return expression("{}[{}]", vars(self.real), key)

    def _require_absent(self, key: Any) -> None:
        self._require("{} not in {}", key, vars(self.real))

    def _setter(self) -> Callable[..., object]:
        return type.__setattr__


def _read_slot(owner: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return ABSENT


def _write_slot(owner: Any, descriptor: Any, value: Any) -> None:
    descriptor.__set__(owner, value)


class Slots(Entries):
    """The fields of an object that lie outside its `__dict__`, each under its descriptor."""

    def attach(self, real: Any, source: Source) -> None:
        super().attach(real, source)
        self.is_whole = False

    def _peek(self, key: Any) -> Any:
        return _read_slot(self.real, key)

    def _source_of(self, key: Any) -> Source:
        return call(_read_slot, self.source, key)

    def _setter(self) -> Callable[..., object]:
        return _write_slot


class Items(State):
    """The state of a list, tuple or deque.

    `now` holds only what was appended, until something needs the whole.
    """

    def __init__(self, reader: Reader, name: str, now: Any, is_whole: bool) -> None:
        super().__init__(reader, name)
        self.now = now
        self.is_whole = is_whole
        self.base: Any = type(now)
        self._read: dict[int, Any] = {}
        self._former: list[Any] = []
        self._snapshot: list[Any] | None = None

    @property
    def alias_class(self) -> type:
        return self.base  # type: ignore[no-any-return]

    def _native(self, method: str, plain: str, *operands: object) -> Source:
        if type(self.real) is self.base:
            return expression(plain, self.source, *operands)
        return call(getattr(self.base, method), self.source, *operands)

    @property
    def _growth(self) -> Any:
        """The `GrowingList` that holds what was appended, if a loop appends to the real list."""
        growth = self.reader.trace.lists.get(("list", self.name))
        if growth is not None and (self.is_whole or not growth.is_for(self)):
            growth.refuse()
        return growth

    def append(self, value: Any) -> None:
        (self.now if (growth := self._growth) is None else growth).append(value)

    def length(self) -> Any:
        """Returns the length as a tracer, so that a list may grow without a new trace."""
        if self.is_whole or self.base is not list:
            return len(self.whole())
        source, growth = self._native("__len__", "len({})"), self._growth
        appended = len(self.now) if growth is None else growth.count
        return self.reader.tracer_for(list.__len__(self.real), source, self.name) + appended

    def item(self, position: int) -> Any:
        count = self.base.__len__(self.real) if self.base in (list, tuple) else 0
        if self.is_whole or self.now or self._growth is not None or not -count <= position < count:
            return self.whole()[position]
        return self._item(position, position % count)

    def _item(self, position: int, offset: int) -> Any:
        # A position from the end may be another item's on a later call.
        if position not in self._read:
            value = self.base.__getitem__(self.real, offset)
            source = self._native("__getitem__", "{}[{}]", position)
            self._read[position] = self.reader.tracer_for(value, source, f"{self.name}[{position}]")
        return self._read[position]

    def _load(self) -> None:
        self._snapshot = listed = list(self.base.__iter__(self.real))
        if self.base is set:  # Only one that the function made, and a graph break made real.
            self._former = self._members(listed, source_of(listed))
        else:
            self._require("{} == {}", self._native("__len__", "len({})"), len(listed))
            self._former = [self._item(n, n) for n in range(len(listed))]

    def whole(self) -> Any:
        if (growth := self._growth) is not None:
            growth.refuse()
        if not self.is_whole:
            self._load()
            contents = [*self._former, *self.now]
            if self.base is deque:
                self._require("{}.maxlen == {}", self.source, self.real.maxlen)
                self.now = deque(contents, self.real.maxlen)
            else:
                self.now = self.base(contents)
            self.is_whole = True
        return self.now

    def unwritten(self, key: Any) -> Any:
        return self._former[key] if type(key) is int and key < len(self._former) else ABSENT

    def changes(self) -> list[Change]:
        now, former = list(self.now), self._former
        if (growth := self._growth) is not None:
            return [Change(list.extend, (growth,))]
        if self.base is tuple or _are_identical(now, former):
            return []
        extend = set.update if self.base is set else self.base.extend
        if _are_identical(now[: len(former)], former):
            return [Change(extend, (tuple(now[len(former) :]),))]
        if self.base is list and len(now) == len(former):
            changed = (n for n, x in enumerate(now) if x is not former[n])
            return [Change(list.__setitem__, (n, now[n])) for n in changed]
        return [Change(self.base.clear), Change(extend, (tuple(now),))]

    def refresh(self) -> None:
        if self.base is tuple:
            return
        self._read.clear()
        if not self.is_whole:
            self.now.clear()
        elif self._snapshot is None or self.changes() or self._has_moved(self._snapshot):
            self._load()
            if not _are_identical(self.now, self._former):
                self.now.clear()
                (self.now.update if self.base is set else self.now.extend)(self._former)
            self._former = list(self.now)

    def _has_moved(self, snapshot: list[Any]) -> bool:
        return not _are_identical(snapshot, self.base.__iter__(self.real))


class Members(State):
    """The state of a set. Its order depends on its history, so no copy could replace it."""

    def __init__(self, reader: Reader, name: str, *_: object) -> None:
        super().__init__(reader, name)
        self._changes: list[Change] = []
        self._now: dict[Any, bool] = {}

    def holds(self, member: Any) -> bool:
        if member not in self._now:
            self._now[member] = set.__contains__(self.real, member)
            found = call(set.__contains__, self.source, member)
            self._require("{} is {}", found, self._now[member])
        return self._now[member]

    def change(self, method: Callable[..., object], member: Any) -> None:
        self._now[member] = method is set.add
        self._changes.append(Change(method, (member,)))

    def whole(self) -> list[Any]:
        """Returns the members, in order, of a set that the function has not changed."""
        listed = list(set.__iter__(self.real))
        return self._members(listed, call(list, call(set.__iter__, self.source)))

    def changes(self) -> list[Change]:
        return self._changes

    def refresh(self) -> None:
        self._changes, self._now = [], {}


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class Cell(State):
    """The state of a closure cell. Python reads and writes `now` directly."""

    def __init__(self, reader: Reader, name: str, now: CellType) -> None:
        super().__init__(reader, name)
        self.now = now
        self._former = ABSENT

    def unwritten(self, key: Any) -> Any:
        return self._former

    def changes(self) -> list[Change]:
        if (value := contents_of(self.now)) is self._former:
            return []
        if value is ABSENT:
            return [Change(delattr, ("cell_contents",))]
        return [Change(setattr, ("cell_contents", value))]

    def refresh(self) -> None:
        if (value := contents_of(self.real)) is ABSENT:
            self._require("{} is {}", call(contents_of, self.source), ABSENT)
            self.now.cell_contents = self._former = ABSENT
            del self.now.cell_contents
        else:
            source = self.source.attribute("cell_contents")
            self.now.cell_contents = self._former = self.reader.tracer_for(value, source, self.name)
