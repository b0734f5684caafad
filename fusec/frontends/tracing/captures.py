"""Gives a function stand-ins for all that it reaches: arguments, globals, closures, attributes.

Each stand-in knows where its value came from, so the script fetches it afresh on every call.
Nothing that the function read can therefore go stale.
"""

from __future__ import annotations

import builtins
import operator
import sys
from abc import ABC
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.containers import Store, WatchedDict, WatchedList
from fusec.frontends.tracing.dispatch import Dispatch
from fusec.frontends.tracing.frames import compares_identities, is_library_file, is_loading_owner
from fusec.frontends.tracing.numbers import Number
from fusec.frontends.tracing.objects import ObjectWatcher
from fusec.frontends.tracing.script import Source, call, expression, source_of, tuple_of
from fusec.frontends.tracing.snapshots import check_unchanged
from fusec.frontends.tracing.substitution import Globals, library_stand_in, with_globals
from fusec.frontends.tracing.trace import Trace
from fusec.runtime.cuda.arrays import describe, is_on_device

_PLAIN_BASES = (object, ABC, Generic, SimpleNamespace, Namespace)


class Captures:
    def __init__(self, trace: Trace, dispatch: Dispatch, home: str) -> None:
        self.trace = trace
        self.dispatch = dispatch
        self.home = home
        """The traced function's top-level package, which is the user's wherever it is installed."""
        self.seen: dict[int, tuple[Any, Any, Source]] = {}
        self.origins: dict[int, Source] = {}
        """Where each stand-in that is not an array or a number came from."""
        self.kept: list[Any] = []
        self.collectors: list[Callable[[], list[Store]]] = []
        self.globals: dict[int, Globals] = {}
        self.compares_identities = False
        self.classes: dict[type, Any] = {}
        self.cells: dict[int, CellType] = {}

    def is_users(self, thing: Any) -> bool:
        """Whether a module, class or function is the user's own code."""
        name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or "__main__"
        if name.partition(".")[0] == self.home:
            return True
        if isinstance(thing, FunctionType):
            return not is_library_file(thing.__code__.co_filename)
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(name)
        file = getattr(module, "__file__", None)
        return (
            not is_library_file(file)
            if file
            else name.partition(".")[0] not in sys.stdlib_module_names
        )

    def stand_in(
        self, value: Any, source: Source, name: str, reader: FrameType | None = None
    ) -> Any:
        kind = type(value)
        if kind in (int, float) or isinstance(value, np.number):
            return Number(value, source.check("type({}) is {}", kind))
        if id(value) in self.seen:
            _, known, first = self.seen[id(value)]
            self.trace.script.require(expression("{} is {}", source, first))
            return known
        if kind in (np.ndarray, np.memmap):
            source.check("type({}) is {}", kind)
            plain = source if kind is np.ndarray else call(np.asarray, source)
            return self._remember(value, self.dispatch.input_array(value, plain, name), source)
        if is_on_device(value):
            self.trace.is_on_device = True
            described = call(describe, source.check("type({}) is {}", kind))
            array = self.dispatch.input_array(describe(value).layout, described, name)
            return self._remember(value, array, source)
        made = (
            self._container(value, source, name) if isinstance(value, tuple | list | dict) else None
        )
        if made is None:
            self.trace.script.needed.append(source)
            made = self._other(value, source, name, reader)
        if made is not value:
            self.origins[id(made)] = source
            self.kept.append(made)
        return made

    def _remember(self, value: Any, made: Any, source: Source) -> Any:
        self.seen[id(value)] = value, made, source
        return made

    def _container(self, value: Any, source: Source, name: str) -> Any:
        kind = type(value)
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
        if kind is tuple or is_named_tuple:
            self.trace.script.needed.append(
                source.check("type({0}) is {1} and len({0}) == {2}", kind, len(value))
            )
            items = [self.stand_in(x, source.item(n), f"{name}[{n}]") for n, x in enumerate(value)]
            return kind._make(items) if is_named_tuple else tuple(items)
        is_plain_dict = isinstance(value, dict) and kind.__getitem__ is dict.__getitem__
        if kind is not list and not (is_plain_dict and kind is not Counter):
            return None

        def item(key: Any) -> Any:
            return self.stand_in(value[key], source.item(key), f"{name}[{key!r}]")

        def key_stand_in(key: Any) -> Any:
            return self.stand_in(key, source_of(key), "a key") if self.has_proxy(key) else key

        script = self.trace.script
        watched = (WatchedList if kind is list else WatchedDict)(value, source, script)
        self._remember(value, watched, source)
        if isinstance(watched, WatchedList):
            watched.fill(item)
        else:
            watched.fill(item, key_stand_in)
        self.collectors.append(watched.stores)
        return watched

    def _other(self, value: Any, source: Source, name: str, reader: FrameType | None) -> Any:
        kind = type(value)
        if hasattr(kind, "traced_function"):
            return self.stand_in(value.traced_function, source.attribute("traced_function"), name)
        if kind is FunctionType and self.is_users(value):
            return self._function(value, source)
        if kind is MethodType and (
            self.has_proxy(owner := value.__self__) or self._is_class(owner)
        ):
            function = self.stand_in(value.__func__, source.attribute("__func__"), name)
            make = self._class_proxy if isinstance(owner, type) else self.stand_in
            return MethodType(function, make(owner, source.attribute("__self__"), name))
        if isinstance(value, Iterator):
            raise FusecError(f"{name} is an iterator, which would be advanced only while tracing")
        if kind is partial:
            function, args, keywords = (
                self.stand_in(getattr(value, a), source.attribute(a), name)
                for a in ("func", "args", "keywords")
            )
            return partial(function, *args, **keywords)
        if self.has_proxy(value):
            source.check("type({}) is {}", kind)
            return self._remember(value, self._proxy(value, source, name), source)
        check_unchanged(source, value, name, self.is_users)
        return library_stand_in(value, reader)

    def _proxy(self, value: Any, source: Source, name: str) -> Any:
        watcher = ObjectWatcher(
            value, source, name, self.trace.script, self.stand_in, self.is_users
        )
        self.collectors.append(watcher.stores)
        return watcher.proxy

    def _is_class(self, value: Any) -> bool:
        return isinstance(value, type) and self.is_users(value) and not issubclass(value, Enum)

    def _class_proxy(self, value: type, source: Source, name: str) -> Any:
        """Only for reaching a class's attributes: Python itself needs the real one elsewhere."""
        self.trace.script.needed.append(source.check("{} is {}", value))
        if value not in self.classes:
            self.classes[value] = self._proxy(value, source_of(value), name)
        return self.classes[value]

    def _identity(self, value: Any) -> int:
        """`id`, of what a stand-in stands for."""
        for real, made, source in self.seen.values():
            if made is value:
                self.trace.script.require(expression("{} is {}", source, real))
                return id(real)
        return id(value)

    def _super(self, *arguments: Any) -> Any:
        """`super`, with the inherited methods given stand-ins too."""
        frame = sys._getframe(1)
        names = "__class__", *frame.f_code.co_varnames[:1]
        real = super(*(arguments or [frame.f_locals[name] for name in names]))

        def fetch(_: object, name: str) -> Any:
            member = getattr(real, name)
            if type(member) is not MethodType:
                return member
            function = self.stand_in(member.__func__, source_of(member.__func__), name)
            return MethodType(function, member.__self__)

        return type("super", (), {"__getattribute__": fetch})()

    def require_distinct(self, has_stores: bool) -> None:
        """Things that were two must not turn out to be one, if the function could have told."""
        if not has_stores and not self.compares_identities:
            return
        sources = [
            source
            for _, made, source in self.seen.values()
            if self.compares_identities or type(made) is not TracedArray
        ]
        count = expression("len(set(map(id, {})))", tuple_of(sources))
        self.trace.script.require(expression("{} == {}", count, len(sources)))

    def has_proxy(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return self.is_users(value)
        if isinstance(value, type | Enum | np.ndarray) or any(
            not self.is_users(base) and base not in _PLAIN_BASES for base in type(value).__mro__
        ):
            return False
        return type(value) is not object

    def _function(self, function: FunctionType, source: Source) -> FunctionType:
        """A copy that reads stand-ins. A new closure over the same code will do as well."""
        self.compares_identities |= compares_identities(function.__code__)
        real = function.__globals__
        source.check("{0}.__code__ is {1} and {0}.__globals__ is {2}", function.__code__, real)
        if id(real) not in self.globals:
            self.globals[id(real)] = self._globals(real)
        cells = function.__closure__ or ()
        fresh = [id(cell) not in self.cells for cell in cells]
        closure = tuple(self.cells.setdefault(id(cell), CellType()) for cell in cells)
        copy = self._remember(
            function, with_globals(function, self.globals[id(real)], closure), source
        )
        for n, name in enumerate(function.__code__.co_freevars):
            if fresh[n]:
                self._fill_cell(closure[n], cells[n], source.attribute("__closure__").item(n), name)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if given := getattr(function, defaults):
                made = self.stand_in(given, source.attribute(defaults), "default")
                setattr(copy, defaults, made if type(made) is tuple else dict(made.items()))
        if vars(function):
            copy.__dict__ = self.stand_in(
                vars(function), source.attribute("__dict__"), function.__name__
            )
        return copy  # type: ignore[no-any-return]

    def _fill_cell(self, copy: CellType, cell: CellType, source: Source, name: str) -> None:
        if cell == CellType():
            return
        contents = cell.cell_contents
        former = contents
        if name != "__class__":
            former = self.stand_in(contents, source.attribute("cell_contents"), name)
        copy.cell_contents = former

        def stores() -> list[Store]:
            now = copy.cell_contents
            return [] if now is former else [Store(setattr, source, "cell_contents", now, former)]

        self.collectors.append(stores)

    def _globals(self, real: dict[str, Any]) -> Globals:
        known: dict[str, Any] = {}
        source = source_of(real)

        def read(name: str, reader: FrameType) -> Any:
            if self._is_class(real[name]) and is_loading_owner(reader):
                return self._class_proxy(real[name], source.item(name), name)
            if name not in known:
                known[name] = self.stand_in(real[name], source.item(name), name)
            return (
                library_stand_in(known[name], reader) if known[name] is real[name] else known[name]
            )

        def import_(name: str, *arguments: Any) -> Any:
            module = builtins.__import__(name, *arguments)
            return self.stand_in(module, source_of(module), name)

        globals_ = Globals(real, read, {"id": self._identity, "super": self._super})
        globals_["__builtins__"] = vars(builtins) | {"__import__": import_}
        self.collectors.append(
            lambda: [
                Store(operator.setitem, source, name, value, known.get(name))
                for name, value in globals_.stores().items()
            ]
        )
        return globals_
