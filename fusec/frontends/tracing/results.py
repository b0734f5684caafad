"""Works out how the script rebuilds what the function returned, and repeats what it stored."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.captures import Captures
from fusec.frontends.tracing.containers import Store, append_to, refilled
from fusec.frontends.tracing.conversions import Converted
from fusec.frontends.tracing.numbers import Number
from fusec.frontends.tracing.objects import attribute_names
from fusec.frontends.tracing.script import Source, ancestors, call, expression, source_of, tuple_of
from fusec.frontends.tracing.selections import UNKNOWN_LENGTH, Selection
from fusec.frontends.tracing.storage import InputStorage, Storage
from fusec.frontends.tracing.substitution import Globals
from fusec.frontends.tracing.view_steps import Sliced
from fusec.runtime.cuda.arrays import Layout

_SELF_CONTAINED = (str, bytes, range, set, frozenset, np.ndarray, Enum)


def _rebuilt(model: Any, *values: Any) -> Any:
    made = copy.copy(model)
    for name, value in zip(attribute_names(model), values, strict=True):
        object.__setattr__(made, name, value)
    return made


class Results:
    def __init__(self, captures: Captures, returned: Any) -> None:
        self.captures = captures
        self.trace = captures.trace
        self.outputs: list[Tensor] = []
        self.slots: list[Source] = []
        self.sources: dict[int, Source] = {}
        self.bases: dict[Storage, Source] = {}

        stores = [store for collect in captures.collectors for store in collect()]
        arrays = {id(x): x for x in self._arrays([returned, *(store.value for store in stores)])}
        self.sharing = Counter(array.storage for array in arrays.values())
        self.returned = self._source(returned)
        self.effects = [
            call(
                store.setter,
                store.source,
                self._source(store.key),
                self._source(store.value),
                late=True,
            )
            for store in stores
        ]
        captures.require_distinct(any(store.setter is not append_to for store in stores))
        self.repeated_effects = self._repeated(stores)
        if len(self.slots) == 1:
            self.slots[0].template = "{}"

    def _parts(self, value: Any) -> Sequence[Any] | None:
        """What a container or object that the function made holds."""
        if id(value) in self.captures.origins or type(value) in (TracedArray, Number, Converted):
            return None
        if isinstance(value, tuple | list):
            return value
        if isinstance(value, dict):
            return list(value.values())
        if self.captures.has_proxy(value) and not isinstance(value, ModuleType):
            return [getattr(value, name) for name in attribute_names(value)]
        return None

    def _arrays(self, value: Any) -> Iterator[TracedArray]:
        if type(value) is TracedArray:
            yield value
        for part in self._parts(value) or ():
            yield from self._arrays(part)

    def _source(self, value: Any) -> Source:
        if id(value) not in self.sources:
            self.captures.kept.append(value)
            self.sources[id(value)] = self.captures.origins.get(id(value)) or self._build(value)
        return self.sources[id(value)]

    def _build(self, value: Any) -> Source:
        if type(value) is TracedArray:
            return self._array(value)
        if type(value) is Number:
            return value.source
        if type(value) is Converted:
            return call(value.kind, self._array(value.array), late=True)
        if type(value) is Selection:
            raise FusecError(UNKNOWN_LENGTH, value.location)
        if (parts := self._parts(value)) is None:
            is_opaque = isinstance(value, Iterable | slice) and not isinstance(
                value, _SELF_CONTAINED
            )
            if is_opaque or isinstance(getattr(value, "__globals__", None), Globals):
                raise FusecError(
                    f"a jitted function cannot return or store a {type(value).__name__}"
                )
            is_mutable = isinstance(value, np.ndarray | set)
            return call(copy.copy, copy.copy(value), late=True) if is_mutable else source_of(value)
        items = tuple_of([self._source(part) for part in parts])
        if isinstance(value, dict):
            keys = tuple_of([self._source(key) for key in value])
            if type(value) is dict:
                return expression("dict(zip({}, {}))", keys, items)
            return call(refilled, refilled(value), keys, items, late=True)
        if isinstance(value, tuple | list):
            return (
                items if type(value) is tuple else call(getattr(value, "_make", type(value)), items)
            )
        return call(_rebuilt, value, *items.operands, late=True)

    def _output(self, value: Tensor) -> Source:
        self.slots.append(self.trace.script.results.item(len(self.outputs)))
        self.outputs.append(value)
        return self.slots[-1]

    def _array(self, array: TracedArray) -> Source:
        """NumPy takes a view, so it costs no kernel and shares memory as it would unjitted.

        The libraries of arrays on a GPU have no common way to do that, so there it is a copy.
        """
        storage = array.storage
        if self.trace.is_on_device:
            if not isinstance(storage, InputStorage) or array.node.depth:
                return self._output(array.tensor)
            is_described = isinstance(storage.example, Layout)
            return storage.source.attribute("owner") if is_described else storage.source
        if isinstance(storage, InputStorage):
            source = storage.source
        elif self.sharing[storage] == 1 and any(type(v.step) is Sliced for v in array.node.path()):
            return self._output(array.tensor)
        else:
            if storage not in self.bases:
                self.bases[storage] = self._output(storage.value)
            source = self.bases[storage]
        source = storage.replay(array.node, source)
        return expression("{}[()]", source) if array.is_scalar else source

    def _repeated(self, stores: Sequence[Store]) -> list[Source]:
        """The effects, less the counting of calls, which like a `print` happens only in tracing.

        That is a global or closed-over counter or list that only constants are added to, and that
        nothing else in the function depends on.
        """
        script = self.trace.script
        used = ancestors([*script.needed, *self.trace.inputs, self.returned])
        stored = Counter(s for store in stores for s in ancestors([self._source(store.value)]))

        def is_bookkeeping(store: Store) -> bool:
            if not {script.args, script.kwargs}.isdisjoint(ancestors([store.source])):
                return False
            value = self._source(store.value)
            if store.setter is append_to:
                return value.template is None
            former = store.former.source if type(store.former) is Number else None
            steps = [operand for operand in value.operands if operand is not former]
            counts = value.template == "{} + {}" and [step.template for step in steps] == [None]
            return counts and former is not None and former not in used and stored[former] == 1

        pairs = zip(stores, self.effects, strict=True)
        return [effect for store, effect in pairs if not is_bookkeeping(store)]
