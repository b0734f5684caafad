"""Finds what the body of a loop or a branch has done to Python's objects.

A body is traced once, and may run any number of times. So an attribute, an item or a closure's
variable that it assigns has to cross the boundary as a local does. Any other change, such as a step
of an iterator, is one that only Python can repeat.
"""

import gc
import itertools
import operator
import pickle
from collections.abc import Callable, Hashable, Iterable
from contextvars import Token
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.state import ABSENT, Cell, Entries, Items, State, contents_of
from fusec.frontends.numpy.capture.trust import is_constant, is_instance_proxy, is_proxy, is_random
from fusec.frontends.numpy.control.choices import UNBOUND, Choice
from fusec.frontends.numpy.control.forms import Form
from fusec.frontends.numpy.control.lists import GrowingList
from fusec.frontends.numpy.frames import Globals
from fusec.frontends.numpy.trace import current_trace

_CHANGED = "it changes a Python object, such as a list or an iterator"


class Slot(NamedTuple):
    """A place that holds one value, with what it held when the snapshot was taken."""

    assign: Callable[[Any], object]
    former: Any


def _assign_cell(cell: CellType, value: Any) -> None:
    cell.cell_contents = value
    if value is UNBOUND:
        del cell.cell_contents


def _assign_items(holder: Items, values: tuple[Any, ...]) -> None:
    holder.now = holder.base(values)


def _entries(holder: Any) -> dict[Any, Any]:
    """Returns what is in a dict, a list or a cell, or what has been written to a state."""
    if type(holder) is CellType:
        return {None: UNBOUND if (value := contents_of(holder)) is ABSENT else value}
    if not issubclass(type(holder), State):
        return dict(enumerate(holder)) if type(holder) is list else dict(holder)
    found: dict[Any, Any] = {}
    for function, values in holder.changes():
        if values and type(values[0]) is GrowingList:
            continue
        if len(values) == 2:
            found[values[0]] = values[1]
        else:
            found[
                function, *map(id, values[0] if values and type(values[0]) is tuple else values)
            ] = None
    return found


def _grown(site: Hashable) -> BaseException:
    """Returns the exception for a list whose length has changed. It may do as a `GrowingList`."""
    trace = current_trace()
    if site is None or site in trace.shapes.strategies:
        return trace.unstage("it changes the length of a list that has other uses")
    return trace.shapes.revise(site, Form())


def _slot(holder: Any, key: Any, before: dict[Any, Any]) -> Slot:
    if type(holder) is CellType:
        return Slot(partial(_assign_cell, holder), before[key])
    if not issubclass(type(holder), State):
        return Slot(partial(operator.setitem, holder, key), before[key])
    former = before.get(key, ABSENT)
    if type(holder) is Cell and key == "cell_contents":
        assign = partial(_assign_cell, holder.now)
    elif issubclass(type(holder), Entries) and key in holder.now:
        assign = partial(dict.__setitem__, holder.now, key)
    elif type(holder) is Items and type(key) is int:
        assign = partial(operator.setitem, holder.now, key)
    elif type(holder) is Items and key[0] is list.extend and not holder.is_whole:
        raise _grown(("list", holder.name))
    else:
        raise current_trace().unstage(_CHANGED)
    if former is ABSENT and (former := holder.unwritten(key)) is ABSENT:
        raise current_trace().unstage("it adds an attribute or an entry to a Python object")
    return Slot(assign, former)


def _fingerprint(value: Any) -> Hashable:
    if type(value) in (np.ndarray, bytearray):
        return hash(bytes(value))
    if is_random(value) or type(value) is itertools.count:
        return repr(value) if type(value) is itertools.count else pickle.dumps(value)
    frame = getattr(value, "gi_frame", None)
    held = map(id, gc.get_referents(value))
    return operator.length_hint(value), frame and frame.f_lasti, *held


def _is_inert(value: Any) -> bool:
    """Returns whether nothing that a traced function can change lies behind the object."""
    kind = type(value)
    if kind is FunctionType:
        return type(value.__globals__) is not Globals
    is_ours = kind.__module__.startswith(("fusec.", "xdsl.")) and not issubclass(kind, State)
    return is_ours or kind in (ModuleType, CodeType, Token, object) or is_constant(value)


class Snapshot:
    """The contents of every object that the roots, or the trace's captures and lists, lead to."""

    def __init__(self, roots: Iterable[Any], has_lists: bool = True) -> None:
        self._captures = captures = current_trace().captures
        self._printed = len(captures.printed)
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._others: list[tuple[Any, Hashable]] = []
        parts = (growing.parts for growing in captures.trace.lists.values() if has_lists)
        pending, seen = [*roots, *parts, *captures.states.values()], dict[int, Any]()
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._note(value)

    @property
    def has_opaque(self) -> bool:
        """True if the roots lead to an object whose state is its own, such as an iterator."""
        return bool(self._others)

    def _note(self, value: Any) -> Iterable[Any]:
        """Records one object, and returns those that it holds."""
        kind = type(value)
        if is_proxy(value):
            if not is_instance_proxy(value) or (watcher := watcher_of(value)).real is not ABSENT:
                return ()
            return watcher.attributes, watcher.slots, watcher.container and watcher.contents
        if kind in (dict, list, CellType) or issubclass(kind, State):
            self._holders[id(value)] = value, (entries := _entries(value))
            return [*entries.values(), *(value.now if kind is Items else ())]
        if kind in (GrowingList, Choice):
            return value.options if kind is Choice else [value.parts]
        if kind is tuple or _is_inert(value):
            return value if kind is tuple else ()
        if kind is FunctionType:
            return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        self._others.append((value, _fingerprint(value)))
        return [x for x in gc.get_referents(value) if type(x) is not Globals]

    def made_since(self, values: Iterable[Any]) -> dict[Hashable, Slot]:
        """Returns the slots of the newer objects that these values lead to, such as a result.

        Such an object can leave a branch or a loop as it is, once what it holds has crossed.
        """
        found: dict[Hashable, Slot] = {}
        for identity, (holder, entries) in Snapshot(values, has_lists=False)._holders.items():
            is_state = issubclass(type(holder), State)
            if identity in self._holders or (is_state and holder.real is not None):
                continue
            if type(holder) is Items:
                found[identity, None] = Slot(partial(_assign_items, holder), tuple(holder.now))
            else:
                found |= {(identity, key): _slot(holder, key, entries) for key in entries}
        return found

    def changes(self, known: dict[Hashable, Slot]) -> dict[Hashable, Any]:
        """Returns the value of each slot that has been assigned, and adds new ones to `known`."""
        trace = current_trace()
        if len(self._captures.printed) != self._printed:
            raise trace.unstage("it prints")
        if any(_fingerprint(value) != before for value, before in self._others):
            raise trace.unstage(_CHANGED)
        states: dict[int, tuple[Any, dict[Any, Any]]] = {
            id(state): (state, {}) for state in self._captures.states.values()
        }
        found: dict[Hashable, Any] = {}
        for identity, (holder, before) in (states | self._holders).items():
            now, is_state = _entries(holder), issubclass(type(holder), State)
            if type(holder) is list and len(now) != len(before):
                raise _grown(trace.list_sites.get(identity, (None, None))[1])
            if not is_state and [*now] != [*before]:
                raise trace.unstage(_CHANGED)
            for key in before.keys() - now.keys():  # It has been given its first value again.
                if (value := holder.unwritten(key)) is ABSENT:
                    raise trace.unstage(_CHANGED)
                now[key] = value
            for key, value in now.items():
                if value is not before.get(key, ABSENT):
                    if (identity, key) not in known:
                        known[identity, key] = _slot(holder, key, before)
                    found[identity, key] = value
        return found


def assign_slots(slots: dict[Hashable, Slot], values: dict[Hashable, Any]) -> None:
    """Gives each slot its value, or else the one that it had at first."""
    for key, slot in slots.items():
        slot.assign(values.get(key, slot.former))
