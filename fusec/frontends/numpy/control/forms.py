"""How Python values cross the boundary of a loop or a branch: as the tensors that vary.

A value's *form* has an option for each type that it has on some path. It packs a value into
tensors on one side of the boundary, and makes a tracer of those on the other.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from fusec.dialects.dtypes import C128, F64, I64, DType
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.flow import Joined
from fusec.dialects.tensors import dense_strides
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.trust import is_value
from fusec.frontends.numpy.control.choices import Choice
from fusec.frontends.numpy.conversions import TYPES, UNBOUNDED, Bounds, Converted
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import as_array, as_tensor
from fusec.frontends.numpy.python_arithmetic import bounds_of, tensor_of
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.trace import current_trace, dtype_of

T = TypeVar("T")
DEAD: Any = object()
"""The value of a variable on a path that never reads it."""
_VARIES: Any = object()
_CONSTANTS = (bool, int, float, complex, str, bytes, range)


def _is_same(a: Any, b: Any) -> bool:
    is_constant = type(a) is type(b) and (type(a) in _CONSTANTS or issubclass(type(a), np.generic))
    return a is b or (is_constant and repr(a) == repr(b))


def _widened(bounds: Bounds) -> Bounds:
    return min(bounds[0], UNBOUNDED[0]), max(bounds[1], UNBOUNDED[1])


def _is_made_in(value: Any, outer: Scope) -> bool:
    """Returns whether a tracer belongs to a block within that scope."""
    return type(value) in (TracedArray, Converted, Choice) and not outer.is_within(value.home)


@dataclass(frozen=True, eq=False)
class Option:
    """One type of a value. If every path gives the same value of that type, it is `fixed`."""

    key: Hashable
    fixed: Any = _VARIES
    type: Joined | None = None
    """The type of the tensor, for a number or an array."""
    bounds: Bounds = UNBOUNDED
    order: tuple[int, ...] = ()
    """An array's axes, the slowest first."""
    is_dense: bool = True
    """True if an array has that order, and no gaps, on every path."""
    items: tuple[Form, ...] = ()

    @property
    def family(self) -> str:
        return self.key[0]  # type: ignore[index,no-any-return]

    def join(self, other: Option, widens: bool) -> Option:
        fixed = self.fixed if _is_same(self.fixed, other.fixed) else _VARIES
        pairs = zip(self.items, other.items, strict=True)
        items = tuple(a.join(b, widens) for a, b in pairs)
        joined = self.type
        if self.type and other.type:
            sizes = zip(self.type.shape, other.type.shape, strict=True)
            joined = Joined(tuple(a if a == b else None for a, b in sizes), self.type.dtype)
        bounds = min(self.bounds[0], other.bounds[0]), max(self.bounds[1], other.bounds[1])
        bounds = _widened(bounds) if widens and fixed is _VARIES else bounds
        is_dense = self.is_dense and other.is_dense and self.order == other.order
        return Option(self.key, fixed, joined, bounds, self.order, is_dense, items)

    @property
    def signature(self) -> Hashable:
        items = tuple(form.signature for form in self.items)
        return self.key, self.fixed is _VARIES, self.type, self.bounds, self.is_dense, items

    @property
    def types(self) -> list[Joined]:
        if self.fixed is not _VARIES:
            return []
        return [self.type] if self.type else [each for form in self.items for each in form.types]

    def fits(self, dtype: DType) -> bool:
        """Returns whether this is a Python number that the type holds exactly."""
        kind = self.key[1]  # type: ignore[index]
        if self.family != "python" or dtype.numpy.kind not in "iufc":
            return False
        if kind is complex:
            is_exact = (
                type(self.fixed) is complex and complex(np.complex64(self.fixed)) == self.fixed
            )
            return dtype is C128 or (dtype.is_complex and is_exact)
        dtype = dtype.real
        if kind is float and not dtype.is_float:
            return False
        if kind is float:
            is_exact = type(self.fixed) is float and repr(dtype.round(self.fixed)) == repr(
                self.fixed
            )
            return dtype is F64 or is_exact
        most = 1 << np.finfo(dtype.numpy).nmant if dtype.is_float else 0
        low, high = (-most, most) if dtype.is_float else dtype.limits
        return low <= self.bounds[0] and self.bounds[1] <= high

    def pack(self, value: Any) -> list[Tensor]:
        if self.fixed is not _VARIES:
            return []
        if self.family == "tuple":
            items = [DEAD] * len(self.items) if value is DEAD else value
            return [
                x for form, item in zip(self.items, items, strict=True) for x in form.pack(item)
            ]
        assert self.type is not None
        if value is DEAD:
            shape = tuple(0 if size is None else size for size in self.type.shape)
            return [current_trace().builder.fill(0, self.type.dtype, shape)]
        return [tensor_of(value) if self.family == "python" else as_tensor(value)]

    def unpack(self, tensors: Iterator[Tensor], site: Hashable, possible: Option | None) -> Any:
        if self.fixed is not _VARIES:
            return self.fixed
        if self.family == "tuple":
            pairs = zip(self.items, (possible or self).items, strict=True)
            return tuple(form.unpack(tensors, site, narrow) for form, narrow in pairs)
        if self.family == "python":
            kind, held = self.key[1], next(tensors)  # type: ignore[index]
            return Converted(
                held if kind is complex else held.cast(held.dtype.real), kind, self.bounds
            )
        array = TracedArray.ordered(next(tensors), self.order, self.family == "numpy")
        array.storage.site, array.storage.has_known_layout = site, self.is_dense
        return array


def _key_of(value: Any) -> Any:
    kind = value.__class__ if type(value) in (Number, Converted, TracedArray) else type(value)
    if kind in TYPES:
        return "python", kind
    if issubclass(kind, np.number | np.bool_):
        return "numpy", value.dtype if type(value) is not Number else value.example.dtype
    if type(value) is TracedArray:
        return "array", value.dtype, tuple(size == 1 for size in value.tensor.shape)
    if kind is tuple:
        return "tuple", len(value)
    return "object", repr(value) if kind in _CONSTANTS else id(value)


def _option_of(value: Any, outer: Scope) -> Option:
    key = _key_of(value)
    fixed = _VARIES if _is_made_in(value, outer) else value
    if key[0] == "python":
        bounds = UNBOUNDED if key[1] in (float, complex) else bounds_of(value)
        return Option(key, fixed, Joined((), TYPES[key[1]]), bounds)
    if key[0] == "numpy":
        return Option(key, fixed, Joined((), dtype_of(key[1])))
    if key[0] == "tuple":
        items = tuple(Form.of(item, outer) for item in value)
        return Option(key, _VARIES if any(x.types for x in items) else value, items=items)
    if key[0] == "array":
        inner = set(current_trace().premises.bound).difference(outer.premises.bound)
        joined = Joined(value.tensor.shape, value.tensor.dtype).join(value.tensor.spec, inner)
        strides = value.element_strides
        order = tuple(sorted(range(value.ndim), key=lambda axis: -abs(strides[axis])))
        is_dense = value.storage.has_known_layout and (
            value.ndim < 2 or value.symbolic_strides == dense_strides(value.tensor.shape, order)
        )
        return Option(key, fixed, joined, order=order, is_dense=is_dense)
    return Option(key, value)


def _in_order(options: dict[Hashable, Option]) -> dict[Hashable, Option]:
    """Returns the options sorted, so that a choice keeps its tag as it crosses."""
    return dict(sorted(options.items(), key=lambda x: "" if x[1].family == "object" else str(x[0])))


def plain(value: Any) -> Any:
    """Returns the value with real arrays, as it were, in place of any lazy selections."""
    return as_array(value) if type(value) is Selection else value


@dataclass(frozen=True, eq=False)
class Form:
    options: dict[Hashable, Option] = field(default_factory=dict)
    whole: Any = _VARIES
    """The value, if it is one `Choice` on every path."""

    @classmethod
    def of(cls, value: Any, outer: Scope) -> Form:
        """Returns the form for a value that is to be used in the scope `outer`."""
        if value is DEAD:
            return cls()
        values = value.options if type(value) is Choice else [value]
        options = (_option_of(each, outer) for each in values)
        is_whole = type(value) is Choice and not _is_made_in(value, outer)
        return cls(
            _in_order({option.key: option for option in options}), value if is_whole else _VARIES
        )

    def join(self, other: Form, widens: bool = False) -> Form:
        """Returns the form for either value. If it `widens`, integers lose their bounds."""
        if not (self.options and other.options):
            return self if self.options else other
        options = self.options | other.options
        for key in self.options.keys() & other.options.keys():
            options[key] = self.options[key].join(other.options[key], widens)
        return Form(_in_order(options), self.whole if self.whole is other.whole else _VARIES)

    def varying(self) -> Form:
        """Returns the form with no tracer fixed, as is likely to suit a loop that assigns it."""
        return Form(
            {
                key: replace(x, fixed=_VARIES, bounds=_widened(x.bounds))
                if x.type and type(x.fixed) in (TracedArray, Converted, Number)
                else x
                for key, x in self.options.items()
            }
        )

    def for_any_value(self) -> Form | None:
        """Returns the form without values or sizes, or None if it holds a mutable object."""
        options = {}
        for key, x in self.options.items():
            if None in (items := [form.for_any_value() for form in x.items]):
                return None
            if x.family == "object" and not is_value(x.fixed):
                return None
            blank = x.type and Joined((None,) * len(x.type.shape), x.type.dtype)
            fixed = x.fixed if x.family == "object" else _VARIES
            options[key] = replace(
                x, fixed=fixed, type=blank, is_dense=False, items=tuple(filter(None, items))
            )
        return Form(options)

    @property
    def signature(self) -> Hashable:
        return self.whole is _VARIES, tuple(x.signature for x in self.options.values())

    @property
    def mixes_arrays(self) -> bool:
        """True if the value is an array on one path, and a number or another kind on another."""
        families = [x.family for x in self.options.values() if x.family != "object"]
        within = (form for x in self.options.values() for form in x.items)
        return ("array" in families and len(families) > 1) or any(x.mixes_arrays for x in within)

    @property
    def _stand_in(self) -> Option | None:
        """The one option of a NumPy type, if its tensor can hold each of the others too."""
        typed = [x for x in self.options.values() if x.family != "python"]
        if len(self.options) < 2 or len(typed) != 1 or typed[0].family != "numpy":
            return None
        (option,) = typed
        assert option.type is not None
        fits = all(x is option or x.fits(option.type.dtype) for x in self.options.values())
        return replace(option, fixed=_VARIES) if fits else None

    @property
    def types(self) -> list[Joined]:
        if self.whole is not _VARIES:
            return []
        options = [x] if (x := self._stand_in) else self.options.values()
        tag = [Joined((), I64)] * (len(self.options) > 1)
        return [*tag, *(each for option in options for each in option.types)]

    def pack(self, value: Any) -> list[Tensor]:
        if self.whole is not _VARIES:
            return []
        is_choice, fill = type(value) is Choice, current_trace().builder.fill
        listed = [] if value is DEAD else value.options if is_choice else [value]
        given = {_key_of(each): each for each in listed}
        numbers = [[*self.options].index(key) for key in given] or [0]
        if is_choice and numbers == [*range(len(numbers))]:
            tag = [value.tag]
        elif len(self.options) > 1:
            tag = [_picked(value, [fill(number, I64) for number in numbers])]
        else:
            tag = []
        if (option := self._stand_in) is None:
            packed = (x.pack(given.get(key, DEAD)) for key, x in self.options.items())
            return [*tag, *(tensor for each in packed for tensor in each)]
        if is_choice and value.stand_in is not None:
            return [*tag, value.stand_in.tensor]
        assert option.type is not None
        dtype = option.type.dtype
        tensors = [
            (tensor_of(x) if x.__class__ in TYPES else as_tensor(x)).cast(dtype) for x in listed
        ]
        return [*tag, _picked(value, tensors or option.pack(DEAD))]

    def split(self, tensors: Iterator[T]) -> tuple[T | None, list[list[T]]]:
        """Takes the form's tensors, and returns any tag and the tensors of each option."""
        tag = next(tensors) if len(self.options) > 1 else None
        if self._stand_in is not None:
            return tag, [[next(tensors)]] * len(self.options)
        return tag, [[next(tensors) for _ in x.types] for x in self.options.values()]

    def unpack(
        self, tensors: Iterator[Tensor], site: Hashable, possible: Form | None = None
    ) -> Any:
        """Returns the tracer. It leaves out the options that `possible` lacks."""
        if self.whole is not _VARIES or not self.options:
            return self.whole if self.options else DEAD
        tag, parts = self.split(tensors)
        narrow = possible.options if possible and possible.options else self.options
        stand_in = self._stand_in
        options = self.options | ({stand_in.key: stand_in} if stand_in else {})
        pairs = zip(options.items(), parts, strict=True)
        values = {key: x.unpack(iter(own), site, narrow.get(key)) for (key, x), own in pairs}
        if tag is None or len(narrow) == 1:
            return values[next(iter(narrow))]
        return Choice(tag, [*values.values()], stand_in and values[stand_in.key], site)

    def arrays(self, value: Any) -> Iterator[TracedArray | None]:
        """Yields the value's array for each one that the form passes, or None where it has none."""
        listed = [] if value is DEAD else value.options if type(value) is Choice else [value]
        given = {_key_of(each): each for each in listed} if self.types else {}
        for key, option in self.options.items() if self.types else ():
            if option.family == "array" and option.types:
                yield given.get(key)
            items: Iterable[Any] = (
                given.get(key, [DEAD] * len(option.items)) if option.items else ()
            )
            for form, item in zip(option.items, items, strict=True):
                yield from form.arrays(item) if option.types else ()


def _picked(choice: Any, tensors: Sequence[Tensor]) -> Tensor:
    """Returns the tensor for the option that the choice has."""
    picked = tensors[0]
    for number, tensor in enumerate(tensors[1:], 1):
        picked = select(choice.tag.equals(number), tensor, picked)
    return picked
