"""The table of one trace's tracers, and the choice of a tracer for each kind of value."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from types import (
    CellType,
    ClassMethodDescriptorType,
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from fusec._private.cpython import Facts
from fusec.dialects.dtypes import BY_NUMPY_NAME
from fusec.dialects.errors import FusecError
from fusec.dialects.solver import Solved
from fusec.frontends.numpy.capture import containers, functions, sets  # noqa: F401
from fusec.frontends.numpy.capture.natives import MODELS, NativeMethod
from fusec.frontends.numpy.capture.overrides import OVERRIDES
from fusec.frontends.numpy.capture.proxies import (
    CONTAINERS,
    StateT,
    Watcher,
    class_proxy,
    new_proxy,
    watcher_of,
)
from fusec.frontends.numpy.capture.scopes import library_attribute
from fusec.frontends.numpy.capture.state import ABSENT, Cell, ClassEntries, Entries, Slots, State
from fusec.frontends.numpy.capture.trust import (
    is_instance_proxy,
    is_library_module,
    is_native,
    is_proxy,
    is_trusted,
    is_value,
)
from fusec.frontends.numpy.frames import is_library_file
from fusec.frontends.numpy.guards import Source, call, expression, source_of
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.substitution import LibraryModule, substitute
from fusec.frontends.numpy.trace import Trace

_NAMED_FLOATS = frozenset(map(id, (np.nan, np.inf, math.nan, math.inf)))
"""The ids of NaN and infinity, which are never wrapped.

Programs test for them by identity, and libraries' modules give them without tracers.
"""


class Capture(NamedTuple):
    real: Any
    tracer: Any
    source: Source


class Captures:
    """The tracers and the pending writes of one trace, for the Python objects that it reaches."""

    def __init__(self, trace: Trace, home: str, shares_numbers: bool, copies_arrays: bool) -> None:
        self.trace = trace
        self.home = home
        """The traced function's top-level package, which is the user's wherever it is installed."""
        self.copies_arrays = copies_arrays
        self.seen: dict[int, Capture] = {}
        """The captures by the `id` of the real object, so that one object has one tracer."""
        self.states: dict[Hashable, State] = {}
        self.kept: list[State] = []
        """The states that Python changes directly, which no proxy keeps alive."""
        self.printed: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.shares_numbers = shares_numbers
        """True if each number has one tracer. That costs guards, so only an `is` turns it on."""
        self.compares_identities = shares_numbers
        self.has_handlers = False
        self.cached_calls: Counter[int] = Counter()
        self.is_catching_warnings = False
        self._classes: dict[int, Watcher] = {}

    def is_users(self, thing: Any) -> bool:
        """Returns whether a class or a function is the user's own code."""
        name = thing.__module__ if type(thing.__module__) is str else "__main__"
        if name.partition(".")[0] == self.home:
            return True
        if type(thing) is FunctionType:
            return not is_library_file(thing.__code__.co_filename)
        if file := getattr(sys.modules.get(name), "__file__", None):
            return not is_library_file(file)
        return name.partition(".")[0] not in sys.stdlib_module_names

    def guard(self, source: Source, template: str, *operands: object) -> None:
        if not source.is_constant:
            self.trace.guards.check(source, template, *operands)

    def remember(self, real: Any, tracer: Any, source: Source) -> Any:
        self.seen[id(real)] = Capture(real, tracer, source)
        return tracer

    def tracer_for(self, value: Any, source: Source, name: str) -> Any:
        """Returns the tracer for the value at `source`, and guards all that it reveals."""
        if not self.trace.is_reusable:
            source = source_of(value)
        kind = type(value)
        if id(value) in _NAMED_FLOATS:
            self.guard(source, "{} is {}", value)
            return value
        if (known := self.seen.get(id(value))) is not None:
            if source is not known.source and not (source.is_constant and known.source.is_constant):
                self.trace.guards.require(expression("{} is {}", source, known.source))
            return known.tracer
        if kind in (int, float, complex) or (issubclass(kind, np.number) and is_value(value)):
            self.guard(source, "type({}) is {}", kind)
            if not self.shares_numbers:
                return Number(value, source)
            self.guard(source, "id({}) not in {}", _NAMED_FLOATS)
            return self.remember(value, Number(value, source), source)
        if kind is tuple:
            self.guard(source, "type({0}) is tuple and len({0}) == {1}", len(value))
            items = (
                self.tracer_for(x, source.item(n), f"{name}[{n}]") for n, x in enumerate(value)
            )
            return self.remember(value, tuple(items), source)
        if is_value(value):
            self._guard_value(value, source)
            return value
        if (array := self._array(value, source, name)) is not None:
            return self.remember(value, array, source)
        if (code := self._code(value)) is not ABSENT:
            self.guard(source, "{} is {}", value)
            return code if code is value else self.remember(value, code, source_of(value))
        if str(kind.__module__).startswith("numba."):  # Others do without numba's slow import.
            from fusec.frontends.numpy.njit import calls  # noqa: F401
        if not (source.is_constant and is_native(kind)):
            self.trace.guards.require(expression("type({}) is {}", source, kind))
        return self.remember(value, new_proxy(Watcher(self, kind, value, source, name)), source)

    def _guard_value(self, value: Any, source: Source) -> None:
        if value is None or type(value) is bool:
            self.guard(source, "{} is {}", value)
        elif isinstance(value, np.generic):  # 0.0 equals -0.0, and NaN does not equal itself.
            template = "type({0}) is {1} and {0}.dtype == {2} and {0}.tobytes() == {3}"
            self.guard(source, template, type(value), value.dtype, value.tobytes())
        else:
            self.guard(source, "{0} is {2} or type({0}) is {1} and {0} == {2}", type(value), value)

    def _array(self, value: Any, source: Source, name: str) -> Any:
        kind, make = type(value), self.trace.numpy.input_array
        if kind in (np.ndarray, np.memmap):
            if not self.trace.is_reusable and value.dtype.name not in BY_NUMPY_NAME:
                return None
            self.guard(source, "type({}) is {}", kind)
            if self.copies_arrays:
                source = source_of(value := np.array(value))
            return make(value, source if kind is not np.memmap else call(np.asarray, source), name)
        if issubclass(kind, np.ndarray) and self.trace.is_reusable:
            raise FusecError(f"{name} is a {kind.__name__}; only plain NumPy arrays are supported")
        devices = self.trace.devices
        if kind is FunctionType or kind in CONTAINERS or not devices.is_on_device(value):
            return None
        self.trace.is_on_device = True
        self.guard(source, "type({}) is {}", kind)
        return make(devices.layout_of(value), source, name)

    def _code(self, value: Any) -> Any:
        """Returns the tracer for code that is guarded by identity, or ABSENT for other values."""
        kind = type(value)
        if id(value) in OVERRIDES:
            return OVERRIDES[id(value)]
        if id(value) in MODELS or kind in (MethodDescriptorType, WrapperDescriptorType):
            return NativeMethod(value)
        if is_library_module(value):
            return LibraryModule(value, partial(library_attribute, self))
        if kind is ClassMethodDescriptorType and is_trusted(value.__objclass__):
            return value
        if value is not type and value is not object and is_trusted(value):
            return substitute(value)
        if not issubclass(kind, type):
            return ABSENT
        if not issubclass(value, BaseException):
            return class_proxy(value)
        if self.trace.is_reusable:  # `raise` and `except` take no proxy.
            raise self.trace.give_up(f"the exception {value.__name__} has code or data of its own")
        return value

    def guard_identity(self, tracer: Any) -> Any:
        """Returns the real object behind a tracer, and guards on its identity."""
        for real, made, source in self.seen.values():
            if made is tracer:
                self.trace.guards.require_same(source, real)
                return real
        return tracer

    def state(self, key: Hashable, real: Any, source: Source, make: Callable[[], StateT]) -> StateT:
        source = source if self.trace.is_reusable else source_of(real)
        if (state := self.states.get(key)) is None:
            state = self.states[key] = make()
            state.attach(real, source)
        elif source is not state.source and not (source.is_constant and state.source.is_constant):
            self.trace.guards.require(expression("{} is {}", source, state.source))
        return state  # type: ignore[return-value]

    def entries(self, real: dict[Any, Any], source: Source, name: str) -> Entries:
        return self.state(id(real), real, source, partial(Entries, self, name, {}, False))

    def namespace(self, kind: type) -> Entries:
        if id(kind) not in self.states:
            self.trace.guards.require(expression("{}.__mro__ is {}", kind, kind.__mro__))
        make = partial(ClassEntries, self, kind.__name__, {}, False)
        return self.state(id(kind), kind, source_of(kind), make)

    def class_watcher(self, kind: type) -> Watcher:
        if id(kind) not in self._classes:
            watcher = Watcher(self, type(kind), kind, source_of(kind), kind.__name__)
            self._classes[id(kind)] = watcher
        return self._classes[id(kind)]

    def watch_cell(self, cell: CellType, source: Source, name: str) -> CellType:
        is_new = id(cell) not in self.states
        state = self.state(id(cell), cell, source, lambda: Cell(self, name, CellType()))
        if is_new:
            self.kept.append(state)
            self.remember(cell, state.now, state.source)
            state.refresh()
        return state.now

    def note_calling(self, facts: Facts) -> None:
        self.has_handlers |= facts.has_handlers
        self.compares_identities |= facts.compares_identities
        if facts.compares_names and not self.shares_numbers:
            self.shares_numbers = self.trace.shapes.is_revised = True
            raise Solved

    def has_written(self) -> bool:
        arrays = (storage.is_changed for storage in self.trace.input_storages)
        return any(arrays) or any(state.changes() for state in list(self.states.values()))

    def adopt(self, state: State, real: Any) -> None:
        """Attaches the state of an object that the function made to its real counterpart."""
        state.attach(real, source_of(real))
        self.states[("slots", id(real)) if type(state) is Slots else id(real)] = state
        if type(state) is not Slots:
            self.kept.append(state)

    def refresh(self) -> None:
        """Reads the real objects again after a graph break, which may have changed them."""
        self._forget_unused()
        for capture in self.seen.values():
            if is_instance_proxy(capture.tracer):  # Its `__dict__` may have been replaced.
                vars(watcher_of(capture.tracer)).pop("attributes", None)
        for state in list(self.states.values()):
            state.refresh()

    def _forget_unused(self) -> None:
        """Drops the tracers that the function no longer holds, so that memory stays bounded."""
        lasting = {id(state.real) for state in self.kept}
        weak = [
            (real, weakref.ref(made), source)
            for real, made, source in self.seen.values()
            if id(real) not in lasting and (is_proxy(made) or type(made).__weakrefoffset__)
        ]
        states = weakref.WeakValueDictionary(self.states)
        self.seen = {key: capture for key, capture in self.seen.items() if key in lasting}
        self.states = {}
        for real, reference, source in weak:
            if (made := reference()) is not None:
                self.remember(real, made, source)
        self.states = dict(states)

    def close(self) -> None:
        """Breaks the cycles among tracers, so that the caller's objects are freed at once."""
        watchers = [watcher_of(x.tracer) for x in self.seen.values() if is_instance_proxy(x.tracer)]
        for owner in (*watchers, *self.states.values(), *self._classes.values(), self):
            vars(owner).clear()
