"""Proxies for objects, classes, functions and modules, with Python's own rules for attributes.

The type of an object's proxy is the proxy of its class, so `type(self).K` is watched like any
other read. It has the special methods that the real class has, and looks each up when it is used.
"""

from __future__ import annotations

from abc import ABCMeta
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import date, datetime, time
from functools import lru_cache, partial
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any, Protocol, TypeVar

from fusec._private.cpython import Facts, get_frame, is_loading_attribute, is_updating_in_place
from fusec.dialects.lazy import cached_property
from fusec.frontends.numpy.capture.state import (
    ABSENT,
    Entries,
    Items,
    Members,
    Reader,
    Slots,
    State,
    specialise,
)
from fusec.frontends.numpy.capture.trust import (
    ProxyType,
    TupleField,
    is_native,
    is_proxy,
    is_trusted,
)
from fusec.frontends.numpy.frames import Globals, is_fusec_file
from fusec.frontends.numpy.guards import Source, call, expression, source_of
from fusec.frontends.numpy.trace import active_trace, current_trace

StateT = TypeVar("StateT", bound=State)

CONTAINERS = (OrderedDict, dict, list, tuple, set, deque)
OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONVERSIONS = ("len", "hash", "index", "int", "float", "complex", "length_hint")
"""The special methods whose result Python requires to be a real number."""
_SPECIAL_METHODS = {
    f"__{name}__"
    for name in (
        *(f"{prefix}{name}" for name in OPERATORS for prefix in ("", "r", "i")),
        *COMPARISONS,
        *_CONVERSIONS,
        *("neg", "pos", "abs", "invert", "round", "trunc", "floor", "ceil"),
        *("getitem", "setitem", "delitem", "contains", "iter", "next", "reversed"),
        *("call", "enter", "exit", "repr", "str", "format", "bytes", "dir", "fspath"),
    )
}
_READABLE = (
    date,
    datetime,
    time,
    type,
    FunctionType,
    MethodType,
    deque,
    property,
    type(len),
    type(object().__str__),
)
"""Native classes whose computed attributes only report a field."""


class CaptureTable(Reader, Protocol):
    """The part of `Captures` that proxies use."""

    kept: list[State]
    compares_identities: bool
    cached_calls: Counter[int]

    def state(self, key: Hashable, real: Any, source: Source, make: Callable[[], StateT]) -> StateT:
        """Returns the state with this key, which `make` creates on first use."""

    def entries(self, real: dict[Any, Any], source: Source, name: str) -> Entries: ...
    def namespace(self, kind: type) -> Entries: ...
    def class_watcher(self, kind: type) -> Watcher: ...
    def guard(self, source: Source, template: str, *operands: object) -> None: ...
    def watch_cell(self, cell: CellType, source: Source, name: str) -> CellType: ...
    def is_users(self, thing: Any) -> bool: ...
    def note_calling(self, facts: Facts) -> None: ...
    def has_written(self) -> bool: ...


class Watcher:
    """The bookkeeping behind a proxy: its real object, its source and its pending writes.

    `real` is ABSENT for an object that the function has made.
    """

    def __init__(
        self, captures: CaptureTable, kind: type, real: Any, source: Source, name: str
    ) -> None:
        self.captures = captures
        self.kind = kind
        self.real = real
        self.source = source
        self.name = name
        self.closure: tuple[CellType, ...] | None = None
        """The closure cells of a function's traced copies, or None until it is called."""
        self.container: Any = next((base for base in CONTAINERS if issubclass(kind, base)), None)

    def attribute_source(self, name: str) -> Source:
        """Returns a way to read an attribute that runs none of the user's methods."""
        hooks = peek(self.kind, "__getattribute__"), peek(self.kind, "__getattr__")
        if type(hooks[0]) is WrapperDescriptorType and hooks[1] is ABSENT:
            return self.source.attribute(name)
        return call(native_getter(self.kind), self.source, name)

    @cached_property
    def attributes(self) -> Entries | None:
        if issubclass(self.kind, type):
            return self.captures.namespace(self.real)
        if self.real is ABSENT:
            return Entries(self.captures, self.name, {}, True) if self.kind.__dictoffset__ else None
        try:
            real = native_getter(self.kind)(self.real, "__dict__")
        except AttributeError:
            return None
        return self.captures.entries(real, self.attribute_source("__dict__"), self.name)

    @cached_property
    def slots(self) -> Slots:
        make = partial(Slots, self.captures, self.name, {}, True)
        if self.real is ABSENT:
            return make()
        return self.captures.state(("slots", id(self.real)), self.real, self.source, make)

    @cached_property
    def contents(self) -> Any:
        """Returns the entries or items of a container."""
        is_made = self.real is ABSENT
        kind = {dict: Entries, OrderedDict: Entries, set: Members}.get(self.container, Items)
        make = partial(kind, self.captures, self.name, self.container(), is_made)
        return (
            make() if is_made else self.captures.state(id(self.real), self.real, self.source, make)
        )


def graph_break(action: str, function: Any, proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function on a proxy's real object, as a graph break.

    `action` is the verb for the report.
    """
    cause = f"{action} {watcher_of(proxy).name}"
    return current_trace().graph_break(cause, function, proxy, *args, **kwargs)


def native_getter(kind: type) -> Any:
    members = (vars(base).get("__getattribute__") for base in kind.__mro__)
    return next(member for member in members if type(member) is WrapperDescriptorType)


def peek(kind: type, name: str) -> Any:
    """Returns a class's real attribute, with no guard."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def lookup(captures: CaptureTable, kind: type, name: str, after: type | None = None) -> Any:
    """Returns the tracer for a class's attribute, before any descriptor is applied."""
    bases = kind.__mro__
    for base in bases[0 if after is None else bases.index(after) + 1 :]:
        label = f"{base.__name__}.{name}"
        if not is_native(base) and not is_trusted(base):
            if (member := captures.namespace(base).get(name, None, label)) is not ABSENT:
                return member
        elif name in vars(base):
            return captures.tracer_for(vars(base)[name], source_of(vars(base)[name]), label)
    return ABSENT


def watcher_of(proxy: Any) -> Watcher:
    if issubclass(type(proxy), ClassProxy):
        captures: CaptureTable = current_trace().captures
        return captures.class_watcher(real_class(proxy))
    return object.__getattribute__(proxy, "watcher")  # type: ignore[no-any-return]


def real_class(value: Any) -> Any:
    """Returns the class that a class's proxy stands for, and any other value unchanged."""
    return type.__getattribute__(value, "real") if issubclass(type(value), ClassProxy) else value


def class_of(value: Any) -> Any:
    """Returns `type(value)` as traced code must see it."""
    kind = watcher_of(value).kind if is_proxy(value) else value.__class__
    return current_trace().captures.tracer_for(kind, source_of(kind), kind.__name__)


def _has(member: Any, method: str) -> bool:
    return peek(watcher_of(member).kind if is_proxy(member) else type(member), method) is not ABSENT


def is_data_descriptor(member: Any) -> bool:
    return _has(member, "__set__") or _has(member, "__delete__")


def bind(member: Any, instance: Any, owner: Any, source: Source | None = None) -> Any:
    """Applies a class's attribute to an instance, or with None, to the class `owner`."""
    if not _has(member, "__get__"):
        return member
    if is_proxy(member):
        return call_method(member, "__get__", instance, owner)
    kind = type(member)
    if instance is None or kind not in (TupleField, MemberDescriptorType, GetSetDescriptorType):
        return member.__get__(instance, real_class(owner))
    watcher = watcher_of(instance)
    if kind is TupleField:
        return member.__get__(watcher.contents.whole())
    label = f"{watcher.name}.{member.__name__}"
    if kind is GetSetDescriptorType and member.__objclass__ not in _READABLE:
        return watcher.captures.trace.graph_break(
            f"reading {label}", kind.__get__, member, instance
        )
    if member.__objclass__ is MethodType and watcher.source.is_constant:
        source = source_of(member.__get__(watcher.real))  # A method is immutable.
    if (value := watcher.slots.get(member, source, label)) is ABSENT:
        raise AttributeError(f"'{watcher.kind.__name__}' has no attribute '{member.__name__}'")
    return value


def method_of(proxy: Any, name: str) -> Any:
    """Returns a bound special method, which Python looks for in the class alone."""
    watcher = watcher_of(proxy)
    member = lookup(watcher.captures, watcher.kind, name)
    if is_proxy(member) and watcher_of(member).kind is FunctionType:
        return MethodType(member, proxy)
    return member if member is ABSENT else bind(member, proxy, class_of(proxy))


def call_method(proxy: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if (method := method_of(proxy, name)) is ABSENT:
        raise TypeError(f"'{watcher_of(proxy).kind.__name__}' object has no {name}")
    return method(*args, **kwargs)


def _get_attribute(proxy: Any, name: str) -> Any:
    watcher = watcher_of(proxy)
    if name == "__class__":
        # `isinstance` asks too, and needs the real class.
        asker = get_frame(2)
        is_spelt = is_loading_attribute(asker) and not is_fusec_file(asker.f_code.co_filename)
        return class_of(proxy) if is_spelt else watcher.kind
    if name == "__array_struct__" and watcher.container is None:
        cause = f"NumPy makes an array of {watcher.name}, which is a {watcher.kind.__name__}"
        raise watcher.captures.trace.give_up(cause)
    if name == "__array_ufunc__" and peek(watcher.kind, name) is ABSENT:
        # NumPy's operators defer to an object with a priority, but a tracer's only to this.
        if peek(watcher.kind, "__array_priority__") is not ABSENT:
            return None
        raise AttributeError(name)
    try:
        return call_method(proxy, "__getattribute__", name)
    except AttributeError:
        if (fallback := method_of(proxy, "__getattr__")) is ABSENT:
            raise
    return fallback(name)


def _is_true(proxy: Any) -> bool:
    if (method := method_of(proxy, "__bool__")) is ABSENT:
        method = method_of(proxy, "__len__")
    return method is ABSENT or bool(method())


def _forwarder(name: str) -> Callable[..., Any]:
    def forward(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_method(proxy, name, *args, **kwargs)

    def convert(proxy: Any) -> Any:
        return specialise(call_method(proxy, name))

    return convert if name.strip("_") in _CONVERSIONS else forward


class Proxy:
    __slots__ = ("__weakref__", "watcher")
    __bool__ = _is_true
    __setattr__ = _forwarder("__setattr__")
    __delattr__ = _forwarder("__delattr__")

    def __getattribute__(self, name: str) -> Any:
        if active_trace() is None:
            return object.__getattribute__(self, name)
        return _get_attribute(self, name)


@Sequence.register
class _SequenceProxy(Proxy):
    """The proxy for a sequence. A `match` statement goes by the flag that registering sets."""

    __slots__ = ()


@Mapping.register
class _MappingProxy(Proxy):
    __slots__ = ()


class ClassProxy(ProxyType):
    __bool__ = _is_true
    __call__ = _forwarder("__call__")
    __setattr__ = _forwarder("__setattr__")
    __delattr__ = _forwarder("__delattr__")

    def __getattribute__(cls, name: str) -> Any:
        # An abstract class looks into these two for the special methods, which the proxy has.
        is_structural = name in ("__mro__", "__dict__")
        if active_trace() is None or (
            is_structural and type(get_frame(1).f_globals) is not Globals
        ):
            return type.__getattribute__(cls, name)
        return _get_attribute(cls, name)

    def __repr__(cls) -> str:
        return repr(real_class(cls))

    def __instancecheck__(cls, value: Any) -> bool:
        if not _is_check_pure(cls, "__instancecheck__"):
            return current_trace().graph_break(f"testing for {cls}", isinstance, value, cls)  # type: ignore[no-any-return]
        return issubclass(watcher_of(value).kind if is_proxy(value) else value.__class__, cls)

    def __subclasscheck__(cls, other: Any) -> bool:
        if not _is_check_pure(cls, "__subclasscheck__"):
            return current_trace().graph_break(f"testing for {cls}", issubclass, other, cls)  # type: ignore[no-any-return]
        kind, base = real_class(other), real_class(cls)
        outcome = issubclass(kind, base)
        if isinstance(base, ABCMeta) and not outcome and watcher_of(cls).captures.is_users(base):
            unregistered = expression("not issubclass({}, {})", kind, base)
            current_trace().guards.require(unregistered)
        return outcome


def _is_check_pure(cls: ClassProxy, name: str) -> bool:
    check = peek(type(real_class(cls)), name)
    return type(check) is not FunctionType or is_trusted(check)


def _special_methods(bases: Sequence[type]) -> frozenset[tuple[str, bool]]:
    """Returns the name of each special method of the classes, and whether it is set to None."""
    found = {
        name: vars(base)[name] is None
        for base in reversed(bases)
        for name in _SPECIAL_METHODS.intersection(vars(base))
    }
    return frozenset(found.items())


@lru_cache(maxsize=512)
def _build_class_proxy(
    kind: type, methods: frozenset[tuple[str, bool]], class_methods: frozenset[tuple[str, bool]]
) -> Any:
    def members(names: frozenset[tuple[str, bool]]) -> dict[str, Any]:
        return {name: None if is_off else _forwarder(name) for name, is_off in names}

    meta = type("type", (ClassProxy,), members(class_methods)) if class_methods else ClassProxy
    base = _MappingProxy if issubclass(kind, Mapping) else Proxy
    base = _SequenceProxy if issubclass(kind, Sequence) else base
    namespace = members(methods) | {"real": kind, "__slots__": ()}
    if issubclass(kind, list | tuple | deque):
        namespace.setdefault("__radd__", _add_to_sequence)
    return meta(kind.__name__, (base,), namespace)


def _add_to_sequence(proxy: Any, left: Any) -> Any:
    """Returns `left + proxy`, which a real list would refuse.

    `+=` takes any iterable, so it is left to the list.
    """
    if type(left) is list and is_updating_in_place(get_frame(1)):
        return NotImplemented
    if is_proxy(left):
        left = watcher_of(left).contents.whole() if watcher_of(left).container else None
    is_alike = type(left) is watcher_of(proxy).container
    return left + watcher_of(proxy).contents.whole() if is_alike else NotImplemented


def class_proxy(kind: type) -> Any:
    """Returns the proxy for a class. It holds no state, so traces share it."""
    metaclasses = type(kind).__mro__
    return _build_class_proxy(
        kind,
        _special_methods(kind.__mro__),
        _special_methods(metaclasses[: metaclasses.index(type)]),
    )


def new_proxy(watcher: Watcher) -> Any:
    proxy = object.__new__(class_proxy(watcher.kind))
    object.__setattr__(proxy, "watcher", watcher)
    return proxy
