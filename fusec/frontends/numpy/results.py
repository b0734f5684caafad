"""Works out how each call rebuilds what the function gave, and repeats what it stored.

Whatever the function made is built empty and then filled, so depth and cycles need no care.
"""

import copy
import gc
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, TracebackType
from typing import Any

import numpy as np

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.captures import Captures
from fusec.frontends.numpy.capture.objects import native_base
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.state import ABSENT, Cell, Entries, Items, State
from fusec.frontends.numpy.capture.trust import is_constant, is_named_tuple, is_proxy
from fusec.frontends.numpy.control.choices import UNBOUND, Choice
from fusec.frontends.numpy.control.iterables import Iterable as Deferred
from fusec.frontends.numpy.control.lists import GrowingList, listed
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.frames import Globals
from fusec.frontends.numpy.guards import Source, call, expression, source_of, tuple_of
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.storage import Storage
from fusec.frontends.numpy.view_steps import Component, DynamicSliced, Reshaped, Sliced

_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_SEQUENCES: tuple[Iterable[Any], ...] = ([], (), "", range(0))
_ITERATORS = (enumerate, filter, map, zip, *(type(iter(x)) for x in _SEQUENCES))
_VIEWS: dict[type, Any] = {type(view({})): view for view in (dict.keys, dict.values, dict.items)}
_PASSED_AS_THEY_ARE = (BaseException, TracebackType, re.Match, np.ndarray)
"""The types of value that a single-use trace returns unchanged."""


def holds_tracer(value: Any) -> bool:
    """Returns whether the value is a tracer, or a tuple, list or dict with one in it."""
    if type(value) in (tuple, list, dict):
        return any(map(holds_tracer, value.values() if type(value) is dict else value))
    return type(value) in (TracedArray, Number, Converted) or is_proxy(value)


def _closure(model: FunctionType, real_globals: dict[str, Any], *parts: Any) -> FunctionType:
    cells, defaults, keyword_defaults, attributes = parts
    made = FunctionType(model.__code__, real_globals, model.__name__, defaults, cells or None)
    made.__kwdefaults__, made.__dict__ = keyword_defaults, attributes
    made.__qualname__, made.__doc__ = model.__qualname__, model.__doc__
    return made


def _code_only(function: FunctionType) -> FunctionType:
    """Returns a copy with only the function's code and names, which keeps no tracer alive."""
    cells = tuple(CellType() for _ in function.__code__.co_freevars)
    return _closure(function, {}, cells, None, None, {})


class Results:
    """The expressions that rebuild a trace's results and repeat its stores.

    `storages` are wanted whole, beside the arrays that `returned` and the stores hold.
    """

    def __init__(
        self,
        captures: Captures,
        returned: Any,
        storages: Iterable[Storage] = (),
        has_stores: bool = True,
    ) -> None:
        self.captures = captures
        self.trace = captures.trace
        self.outputs: list[Tensor] = []
        self.made: list[tuple[Any, Source]] = []
        """The objects that the function made, each with the expression that rebuilds it."""
        self.made_states: list[tuple[State, Source]] = []
        self._slots: list[Source] = []
        self._arrays: list[tuple[TracedArray, Source]] = []
        self._sources = {
            id(made): (made, source)
            for _, made, source in captures.seen.values()
            if type(made) is not TracedArray
        }
        self._positions: list[Source] = []
        self._bases: dict[Storage, Source] = {}

        self.returned = self._source(returned)
        effects = [self._print(*each) for each in captures.printed]
        for state in list(captures.states.values()) if has_stores else ():
            effects += self._stores(state, state.source)
        # The list grows as it is walked. An object is filled before any dict that it is a key of.
        fills = [self._stores(state, source) for state, source in self.made_states]
        self.effects = [
            *(fill for each in reversed(fills) for fill in each),
            *self._positions,
            *effects,
        ]

        self.storages = [(storage, self._base(storage)) for storage in storages]
        self._sharing = Counter(array.storage for array, _ in self._arrays)
        for array, source in self._arrays:
            source.operands = (self._array(array),)
        for size, source in self.trace.late_sizes.items():
            source.operands = (self._array(TracedArray.new(self.trace.builder.fill(size, I64))),)
        if len(self._slots) == 1:
            self._slots[0].template = "{}"

    def _print(self, values: tuple[Any, ...], options: dict[str, Any]) -> Source:
        return expression("print(*{}, **{})", self._source(values), options, late=True)

    def _stores(self, state: State, target: Source) -> list[Source]:
        return [
            call(function, target, *map(self._source, values), late=True)
            for function, values in state.changes()
        ]

    def _source(self, value: Any) -> Source:
        if id(value) not in self._sources:
            self._sources[id(value)] = value, self._build(value)
        return self._sources[id(value)][1]

    def _build(self, value: Any) -> Source:
        kind = type(value)
        if kind is Number:
            return value.source  # type: ignore[no-any-return]
        if kind is TracedArray:
            self._arrays.append((value, source := Source("{}", is_late=True)))
            return self._new(value, source)
        if kind is Converted:
            scalar = self._source(TracedArray.new(value.held))
            on_host = call(self.trace.devices.item, scalar) if self.trace.is_on_device else scalar
            return call(value.kind, on_host, late=True)
        if kind is Choice:
            return self._chosen(value)
        if kind is GrowingList:
            value.require_own_arrays()
            ends = self._source((tuple(value.leading), value.parts["last"]))
            columns = (self._source(TracedArray.new(each)) for each in value.columns())
            return call(listed, value.form, ends, self._source(value.count), *columns, late=True)
        if kind is Deferred:
            return self._source(value.real())
        if kind is Selection:
            raise value.compaction()
        if is_proxy(value):
            return self._object(value)
        if kind is FunctionType and type(value.__globals__) is Globals:
            return self._function(value)
        if is_constant(value):
            return source_of(value)
        return self._compound(value) or self._container(value) or self._other(value)

    def _item(self, value: Tensor) -> Source:
        return self._source(Converted(value, int))

    def _chosen(self, choice: Choice) -> Source:
        if any(option is UNBOUND for option in choice.options):
            choice.refuse()
        return expression("{}[{}]", self._source(tuple(choice.options)), self._item(choice.tag))

    def _new(self, value: Any, source: Source, *states: State) -> Source:
        self.made.append((value, source))
        self.made_states += [(state, source) for state in states]
        return source

    def _compound(self, value: Any) -> Source | None:
        """Returns the expression for an immutable value that may hold tracers, or else None."""
        kind = type(value)
        if kind is tuple:
            return tuple_of([*map(self._source, value)])
        if is_named_tuple(value):
            return call(kind._make, self._source(tuple(value)))
        if kind is frozenset:
            return call(frozenset, self._source(tuple(value)))
        if kind is slice:
            return expression("slice(*{})", self._source((value.start, value.stop, value.step)))
        if kind is MethodType:
            return call(MethodType, self._source(value.__func__), self._source(value.__self__))
        if kind is partial:
            parts = (value.func, *value.args), tuple(value.keywords.items())
            return expression("{}(*{}, **dict({}))", partial, *map(self._source, parts))
        return None

    def _container(self, value: Any) -> Source | None:
        kind, captures = type(value), self.captures
        if kind is CellType:
            return self._new(value, call(kind, late=True), Cell(captures, "a variable", value))
        if kind in _MAPPINGS:
            given = [self._source(value.default_factory)] if kind is defaultdict else []
            source = (
                expression("{{}}", late=True) if kind is dict else call(kind, *given, late=True)
            )
            return self._new(value, source, Entries(captures, "a dict", value, True))
        if kind in (list, set, deque):
            source = call(kind, *([(), value.maxlen] if kind is deque else []), late=True)
            return self._new(value, source, Items(captures, f"a {kind.__name__}", value, True))
        return None

    def _object(self, proxy: Any) -> Source:
        watcher = watcher_of(proxy)
        if watcher.real is not ABSENT:
            return watcher.source
        items = [self._source(watcher.contents.now)] if watcher.container is tuple else []
        source = call(native_base(watcher.kind).__new__, watcher.kind, *items, late=True)
        if own := watcher.attributes:
            source_of_dict = call(object.__getattribute__, source, "__dict__")
            self._sources[id(own.now)] = own.now, self._new(own.now, source_of_dict, own)
        contents = [watcher.contents] if watcher.container else []
        return self._new(proxy, source, watcher.slots, *contents)

    def _function(self, function: Any) -> Source:
        parts = function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
        sources = map(self._source, parts)
        made = call(_closure, _code_only(function), function.__globals__.real, *sources, late=True)
        return self._new(function, made)

    def _iterator(self, value: Any) -> Source:
        make, parts, *position = value.__reduce__()
        source = call(make, *map(self._source, parts), late=True)
        if position and position[0] is not None:
            self._positions.append(call(type(value).__setstate__, source, position[0]))
        return source

    def _other(self, value: Any) -> Source:
        if type(value) in _ITERATORS:
            return self._iterator(value)
        is_array = type(value) is np.ndarray and not value.dtype.hasobject
        if self.trace.is_reusable and is_array:
            return call(copy.copy, copy.copy(value), late=True)
        if type(value) in _VIEWS:
            return call(_VIEWS[type(value)], self._source(gc.get_referents(value)[0]))
        if (breaks := self.trace.breaks) is not None:
            if isinstance(value, Iterator):
                return source_of(breaks.resumable(value))
            if isinstance(value, _PASSED_AS_THEY_ARE) or not holds_tracer(gc.get_referents(value)):
                return source_of(value)
        name = type(value).__name__
        raise self.trace.give_up(f"a {name} that the function made cannot leave its trace")

    def _output(self, value: Tensor) -> Source:
        self._slots.append(self.trace.guards.results.item(len(self.outputs)))
        self.outputs.append(value)
        return self._slots[-1]

    def _base(self, storage: Storage) -> Source:
        if storage.source is not None:
            return storage.source
        if storage not in self._bases:
            base = self._output(storage.value)
            for other, flag in storage.live_aliases().items():
                if other.source is not None or other in self._bases:
                    if flag is None:
                        cause = "a result may or may not be a view of another array"
                        raise self.trace.unstage(cause, storage.site or other.site)
                    base = expression(
                        "({} if {} else {})", self._base(other), self._output(flag), base
                    )
            self._bases[storage] = base
        return self._bases[storage]

    def _view_on_device(self, array: TracedArray) -> Source:
        devices = self.trace.devices
        source = call(devices.placeholder, self._base(array.storage), late=True)
        for step in (view.step for view in array.node.path()):
            if isinstance(step, DynamicSliced):
                source = step.replay_at(source, lambda at: call(devices.item, self._array(at)))
                continue
            if isinstance(step, Component):
                raise FusecError(
                    f"on a GPU, a view of a {step.name} part cannot be returned; copy it"
                )
            whole = call(devices.reshaping, source) if type(step) is Reshaped else source
            source = step.replay(self.trace, whole)
        return call(devices.view, source)

    def _array(self, array: TracedArray) -> Source:
        """Returns the expression for an array.

        NumPy takes any view, so it costs no kernel and shares memory as it would unjitted.
        """
        storage = array.storage
        is_alone = not (storage.source or storage in self._bases or storage.live_aliases())
        if self.trace.is_on_device and not isinstance(storage.example, np.ndarray):
            if not array.node.depth:
                return self._base(storage)
            is_unshared = array.is_scalar or (is_alone and self._sharing[storage] == 1)
            return self._output(array.tensor) if is_unshared else self._view_on_device(array)
        is_part = is_alone and any(
            type(v.step) in (Sliced, DynamicSliced, Component) for v in array.node.path()
        )
        if is_part and self._sharing[storage] == 1 and not array.node.refusal:
            return self._output(array.tensor)
        array.node.replays.clear()  # Two equal views are still two objects.
        source = storage.replay(array.node, self._base(storage), self._array)
        return expression("{}[()]", source) if array.is_scalar else source
