"""Lists that a loop appends to, such as a history of errors.

Once an attempt has seen a list grow in a loop or a branch, the next makes it a `GrowingList`. That
has a *column* for each tensor of its items' form: a vector with room to spare, which loops carry.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fusec.dialects.dtypes import F64, I64, Array, DType
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.loops import with_room
from fusec.dialects.graph.moves import narrowed, stacked, updated
from fusec.dialects.index import Index, Indices, names, product
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.control.forms import Form, plain
from fusec.frontends.numpy.numbers import from_size
from fusec.frontends.numpy.positions import dynamic_size, length_between
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.storage import Storage
from fusec.frontends.numpy.trace import Strategy, current_trace, dtype_of

_JOINS = (np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.concatenate, np.block)


MOST_SPARE = 16
"""The most elements of an item for which each step gets room, though it may not append one."""


class Room(NamedTuple):
    """What a step of a counted loop appends to one list, at most."""

    items: int = 0
    sizes: Indices = ()
    is_exact: bool = True
    """True if every step adds just so many items, so that the counter gives the list's length."""


class GrowingList:
    """The tracer for such a list. `site` is where it is made, or the name of one from outside."""

    def __init__(self, site: Hashable, form: Form) -> None:
        self.trace = trace = current_trace()
        self.site, self.form, self.home = site, form, trace.scope
        self.parts: dict[Hashable, Any] = {"count": 0, "last": None}
        for number, type_ in enumerate(form.types):
            self.parts[number] = TracedArray.new(trace.builder.fill(0, type_.dtype, (0,)))
        self.shapes: list[Indices] | None = None
        self.leading: list[Any] = []
        """The items from before any loop or branch added one, which a result holds as they are."""
        self._shared_in: list[Scope | None] = []
        """The loop, if any, around each later append of an array that others may hold."""
        self._readers: set[Scope] = set()
        """The bodies of the loops that go over the list."""
        self._owner: object = None
        self._memory = Storage(trace)
        """Stands for the arrays in the list, which must not be written to."""
        self._items = Storage(trace)
        """Stands for the same arrays, but not for those that they only may be."""
        self._memory.site = self._items.site = site
        self._items.is_immutable = True
        trace.lists[site], trace.has_choices = self, True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self.trace.unstage("a list that it appends to has other uses", self.site)

    def __getattr__(self, name: str) -> Any:
        return self.refuse()

    __radd__ = __mul__ = __eq__ = __ne__ = __iter__ = __contains__ = refuse
    __len__ = __setitem__ = __delitem__ = __repr__ = __hash__ = refuse

    def is_for(self, state: object) -> bool:
        """Returns whether this is the one list from outside that has the site's name."""
        self._owner = self._owner or state
        return self._owner is state

    @property
    def count(self) -> Any:
        return self.parts["count"]

    def _size(self, count: Any) -> Index:
        return dynamic_size(count, 0, 1)

    def reserve(self, count: Index, sizes: Sequence[Index]) -> None:
        """Makes room for so many more items, whose tensors have these sizes."""
        filled, shapes = self._size(self.count), self.trace.shapes
        for scope in self.trace.scope.outwards():
            # These items would use up the room that a loop around them has made.
            if (
                scope.is_counted
                and not self.home.is_within(scope)
                and shapes.strategies.get((scope.site, self.site))
            ):
                raise shapes.revise((scope.site, self.site), None)
        for number, size in enumerate(sizes):
            column, wanted = self.parts[number].tensor, count * size
            if column.shape == (0,):  # A length of 1 would make it another type, which broadcasts.
                column = column.builder.fill(0, column.dtype, (wanted + (wanted == 1),))
            else:
                column = with_room(column, filled * size, wanted)
            self.parts[number] = TracedArray.new(column)

    def _has_room(self, sizes: list[Index]) -> bool:
        """Returns whether the loop has made room for this item. It learns to, if that is cheap."""
        scope, learnt = self.trace.scope, self.trace.shapes.strategies
        loop = next((x for x in scope.outwards() if x.is_loop and not self.home.is_within(x)), None)
        is_small = all(isinstance(size, int) and size <= MOST_SPARE for size in sizes)
        if loop is None:
            return False
        if loop is not scope and not is_small:
            self.vary_in_length()
            return False
        if (room := cast(Any, learnt.get((loop.site, self.site), Room()))) is None:
            return False
        loop.appends[self.site] = count = loop.appends.get(self.site, 0) + 1
        if not loop.is_counted:
            return False
        is_exact = room.is_exact and loop is scope and not loop.can_leave
        if (wanted := Room(max(count, room.items), tuple(sizes), is_exact)) != room:
            raise self.trace.shapes.revise((loop.site, self.site), wanted)
        return True

    def vary_in_length(self) -> None:
        """Takes note that the steps of the loops around do not all add as many items."""
        for scope in self.trace.scope.outwards():
            room: Any = self.trace.shapes.strategies.get((scope.site, self.site), Room())
            if scope.is_counted and not self.home.is_within(scope) and room and room.is_exact:
                inexact = room._replace(is_exact=False)
                raise self.trace.shapes.revise((scope.site, self.site), inexact)

    def _learn(self, item: Any) -> None:
        own = Form.of(item, self.home).for_any_value()
        if own is None:
            self.refuse()
        elif self.form.join(own).signature != self.form.signature:
            is_known = own.options.keys() <= self.form.options.keys()
            raise self.trace.shapes.revise(self.site, self.form.join(own, widens=is_known))

    def append(self, item: Any, /) -> None:
        trace, item = self.trace, plain(item)
        if trace.lists[self.site] is not self:  # Loops make no room in a slice of a list.
            self.refuse()
        if not self._readers.isdisjoint(trace.scope.outwards()):
            self.refuse()
        self._learn(item)
        tensors, known = self.form.pack(item), {*self.home.premises.bound}
        self.shapes = self.shapes or [x.shape for x in tensors]
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            if any(name[0] == "_" and name not in known for size in shape for name in names(size)):
                self.refuse()
            trace.shapes.match(tensor.shape, shape)
            if tensor.shape != shape:
                self.refuse()
        loop = next((x for x in trace.scope.outwards() if x.is_loop), None)
        own = self._storages(item)
        is_listed = any(other.is_immutable for x in own for other in x.live_aliases())
        storages = self._protect(item, loop)
        for storage in own:
            storage.relate(self._items, None)
        if trace.scope is self.home and type(self.count) is int:
            self.leading.append(item)
        elif is_listed or any(
            x.source or (loop and x in loop.outside and x in own) for x in storages
        ):
            self._shared_in.append(loop)
        sizes = [*map(product, self.shapes)]
        if not self._has_room(sizes):
            self.reserve(1, sizes)
        for number, (tensor, size) in enumerate(zip(tensors, sizes, strict=True)):
            at, column = self._size(self.count) * size, self.parts[number].tensor
            self.parts[number] = TracedArray.new(updated(column, 0, at, tensor.reshape([size])))
        self.parts["count"] += 1
        if any(self.shapes):  # The last array is often a result too, and must be the same one.
            self.parts["last"] = item

    def _storages(self, item: Any) -> list[Storage]:
        return [array.storage for array in self.form.arrays(item) if array is not None]

    def _protect(self, item: Any, loop: Scope | None) -> list[Storage]:
        """Returns the item's storages. A write to one is refused, as the list would miss it."""
        storages = [x for each in self._storages(item) for x in (each, *each.live_aliases())]
        for storage in storages:
            if loop is not None and storage in loop.outside and storage.is_written_in(loop):
                self.refuse()
            storage.relate(self._memory, None)
        return storages

    def require_own_arrays(self) -> None:
        """Checks that the real list may hold copies. Peeling a loop's first step may allow it."""
        for loop in self._shared_in:
            if loop is None or self.trace.shapes.strategies.get(loop.site) is Strategy.PEELED:
                self.refuse()
            else:
                raise self.trace.shapes.revise(loop.site, Strategy.PEELED)

    def step(self, number: Any) -> Any:
        """Returns an item for a loop over the list, which must not append to it."""
        self._readers.add(self.trace.scope)
        return self[number]

    def extend(self, items: Any, /) -> None:
        for item in items:
            self.append(item)

    def __add__(self, items: Any) -> Any:
        return self.refuse()

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def columns(self) -> list[Tensor]:
        """Returns each column with an axis for the items, and no spare room."""
        count = self._size(self.count)
        shapes = self.shapes or [()] * len(self.form.types)
        return [
            narrowed(self.parts[number].tensor, 0, 0, count * product(shape)).reshape(
                (count, *shape)
            )
            for number, shape in enumerate(shapes)
        ]

    def _parts_within(self, key: slice) -> dict[Hashable, Any]:
        numbers = TracedArray.new(self.trace.builder.iota(self._size(self.count)))
        parts: dict[Hashable, Any] = {"count": numbers[key].shape[0], "last": None}
        for number, column in enumerate(self.columns()):
            part = TracedArray.new(column)[key].tensor
            parts[number] = TracedArray.new(part.reshape([part.spec.size]))
        return parts

    def pop(self, position: Any = -1, /) -> Any:
        is_read = not self._readers.isdisjoint(self.trace.scope.outwards())
        if type(position) is not int or position != -1 or is_read or any(self.shapes or ()):
            self.refuse()
        self.vary_in_length()
        item, self.leading = self[-1], []
        self.parts["count"] -= 1
        return item

    def reverse(self) -> None:
        if self.trace.scope is not self.home:  # A loop may have made room, which this would drop.
            self.refuse()
        self.parts |= self[::-1].parts
        self.leading = []

    def __getitem__(self, key: Any) -> Any:
        if self.shapes is None:
            self.refuse()
        if type(key) is slice:
            if any(x.source for item in self.leading for x in self._storages(item)):
                self._shared_in.append(None)
            part = object.__new__(GrowingList)
            vars(part).update(vars(self), leading=[], parts=self._parts_within(key))
            return part
        if not issubclass(key.__class__, int | np.integer):
            self.refuse()
        item = self.form.unpack((TracedArray.new(x)[key].tensor for x in self.columns()), self.site)
        self._protect(item, None)
        return item

    def as_array(self) -> TracedArray:
        """Returns `np.array(self)`."""
        if self.shapes is None:
            self.refuse()
        columns = self.columns()
        if any(self.shapes or ()) or any(x.dtype is not F64 for x in columns):
            self.trace.require(self._size(self.count) - 1, "a list is empty")
        return TracedArray.new(self._stacked(self.form, iter(columns)))

    def given_to(self, function: partial[Any], *args: Any, **kwargs: Any) -> Any:
        """Calls one of NumPy's functions, with this list as its first argument."""
        real = function.args[0] if function.func.__name__ == "call_numpy" else self.refuse()
        array: Any = self.as_array()
        if real not in _JOINS:
            return function(array, *args, **kwargs)
        self.trace.require(self._size(self.count) - 1, "a list is empty")
        axis = args[0] if args else kwargs.get("axis", 0)
        if len(args) > 1 or kwargs.keys() - {"axis"} or (real is not np.stack and axis != 0):
            self.refuse()
        if real is np.stack:
            return np.moveaxis(array, 0, axis)
        if real is np.vstack and array.ndim < 3:
            return array if array.ndim == 2 else array[:, None]
        is_along_rows = real in (np.vstack, np.concatenate) and array.ndim > 1
        if not is_along_rows and (real is not np.hstack or array.ndim > 2):
            self.refuse()
        return array.reshape(array.shape[0] * math.prod(array.shape[1:2]), *array.shape[2:])

    def _stacked(self, form: Form, columns: Iterator[Tensor]) -> Tensor:
        tags, parts = form.split(columns)
        stacks = []
        for option, own in zip(form.options.values(), parts, strict=True):
            if option.family == "tuple":
                pending = iter(own)
                items = [self._stacked(each, pending) for each in option.items]
                if len({x.shape for x in items}) != 1:
                    self.refuse()
                stacks.append(stacked([x.cast(_common_type(items)) for x in items], 1))
            else:
                stacks.append(own[0].cast(option.type.dtype) if option.type else self.refuse())
        if tags is None:
            return stacks[0]
        dtype = _common_type(stacks)
        is_widest = [tags.equals(n).cast(I64) for n, x in enumerate(stacks) if x.dtype is dtype]
        if not is_widest or any(x.rank > 1 for x in stacks):
            self.refuse()
        forbid(sum(is_widest[1:], is_widest[0]).sum([0]) < 1, ValueError, "a list has another type")
        array = stacks[0].cast(dtype)
        for number, stack in enumerate(stacks[1:], 1):
            array = select(tags.equals(number), stack.cast(dtype), array)
        return array


def _common_type(tensors: Sequence[Tensor]) -> DType:
    return dtype_of(np.result_type(*(x.dtype.numpy for x in tensors)))


def listed(form: Form, ends: tuple[Any, Any], count: int, *columns: Array) -> list[Any]:
    """Returns the real list, from the columns that a call has given."""
    tags, parts = form.split(iter(columns))
    lists: list[list[Any]] = []
    for option, own in zip(form.options.values(), parts, strict=True):
        if option.family == "tuple":
            pending = iter(own)
            items = (
                listed(x, ((), None), count, *itertools.islice(pending, len(x.types)))
                for x in option.items
            )
            lists.append([*zip(*items, strict=True)] or [()] * count)
        elif option.type is None:
            lists.append([option.fixed] * count)
        else:
            with np.errstate(invalid="ignore"):
                column = own[0].astype(option.type.dtype.numpy, copy=False)
            lists.append(column.tolist() if option.family == "python" else [*column])
    if tags is None:
        made = lists[0] if lists else []
    else:
        made = [lists[tag][number] for number, tag in enumerate(tags.tolist())]
    leading, last = ends
    made[: len(leading)] = leading
    if last is not None:
        made[-1] = last
    return made


def new_list(site: Hashable, items: list[Any]) -> Any:
    """Returns the tracer for a list that the function makes."""
    trace = current_trace()
    if type(form := trace.shapes.strategies.get(site)) is not Form:
        trace.list_sites[id(items)] = items, site
        return items
    (growing := GrowingList(site, form)).extend(items)
    return growing


def watch_outside_lists() -> None:
    """Makes a tracer for what is appended to each list from outside that a loop appends to."""
    for site, form in current_trace().shapes.strategies.items():
        if type(form) is Form and type(site) is tuple and site[0] == "list":
            GrowingList(site, form)


class Lengths:
    """Makes room in each list for all that a counted loop will append to it.

    Where each step adds as many items, the length is a formula, which the loop need not carry. Its
    steps may then be independent.
    """

    def __init__(self, loop: Hashable, count: Index | None) -> None:
        trace, self._exact = current_trace(), list[tuple[GrowingList, Index, int]]()
        self._steps: Index = 0
        self.changing: list[tuple[dict[Hashable, Any], Hashable]] = []
        """The parts of the lists that the loop is sure to carry."""
        if count is None:
            return
        for site, growing in trace.lists.items():
            room: Any = trace.shapes.strategies.get((loop, site))
            if room is not None and room.items and trace.scope.is_within(growing.home):
                self._steps = length_between(0, count)
                growing.reserve(self._steps * room.items, room.sizes)
                keys = [*range(len(room.sizes)), *([] if room.is_exact else ["count"])]
                self.changing += ((growing.parts, key) for key in keys)
                if room.is_exact:
                    self._exact.append((growing, dynamic_size(growing.count, 0, 1), room.items))

    def set_after(self, steps: Index | None = None) -> None:
        """Gives the lists their lengths after so many steps, or else after all."""
        for growing, first, items in self._exact:
            length = first + items * (self._steps if steps is None else steps)
            growing.parts["count"] = from_size(length)

    @contextmanager
    def in_step(self, counter: Index | None) -> Iterator[None]:
        """Goes around a step, and hides from the loop that those lengths have changed."""
        before = [growing.count for growing, _, _ in self._exact]
        self.set_after(counter)
        yield
        for (growing, _, items), count in zip(self._exact, before, strict=True):
            if growing.trace.scope.appends.get(growing.site) != items:  # It is called differently.
                growing.vary_in_length()
            growing.parts["count"] = count
