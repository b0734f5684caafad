"""Guards for what the function read without a stand-in: it is compared with how it was."""

import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from enum import Enum
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.frontends.tracing.frames import is_library_file, is_own_file, is_package_file
from fusec.frontends.tracing.script import Script, Source, source_of
from fusec.frontends.tracing.substitution import RANDOMNESS, Globals

_HEAP_TYPE = 1 << 9
_VALUES = (str, bytes, bool, complex, range, slice, frozenset, np.generic, np.dtype)


def _contents(owner: Any, within: tuple[Any, ...] = ()) -> Any:
    """The data in a module, or in a class with its bases and the classes nested in it."""
    members = [
        (name, member)
        for scope in getattr(owner, "__mro__", [owner])
        if scope.__class__ is ModuleType or scope.__flags__ & _HEAP_TYPE
        for name, member in vars(scope).items()
        if not name.startswith(("__", "_abc"))
    ]
    within += (owner,)
    return [
        (
            name,
            _contents(x, within) if _is_nested_class(x, owner) and x not in within else _data_in(x),
        )
        for name, x in members
    ]


def _is_nested_class(member: Any, owner: Any) -> bool:
    return isinstance(member, type) and member.__module__ == getattr(
        owner, "__module__", owner.__name__
    )


def _data_in(value: Any) -> Any:
    """Something that compares equal later just if the value has not changed, at any depth."""
    if isinstance(value, ModuleType | FunctionType | type):
        return value
    stream = io.BytesIO()
    pickler = _Snapshot(stream)
    try:
        pickler.dump(value)
    except Exception:
        if isinstance(value, Sized) or hasattr(value, "__array__"):
            raise FusecError(f"changes to a {type(value).__name__} cannot be noticed") from None
        return value
    return stream.getvalue(), pickler.code


class _Snapshot(pickle.Pickler):
    """Takes functions and classes by identity, as pickle cannot name local ones."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.code: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, ModuleType | FunctionType | type):
            return None
        self.code.append(value)
        return len(self.code)


def check_unchanged(source: Source, value: Any, name: str, is_users: Callable[[Any], bool]) -> None:
    if isinstance(value, np.ndarray):
        raise FusecError(
            f"{name} is a {type(value).__name__}; only plain NumPy arrays are supported"
        )
    if isinstance(value, _VALUES):
        source.check("type({0}) is {1} and {0} == {2}", type(value), value)
    elif (
        isinstance(value, type | ModuleType)
        and is_users(value)
        and not issubclass(type(value), type(Enum))
    ):
        source.check("{0} is {1} and {2}({0}) == {3}", value, _contents, _contents(value))
    elif not isinstance(value, type) and (
        isinstance(value, Sized) or hasattr(value, "__array__") or is_users(type(value))
    ):
        source.check("{1}({0}) == {2}", _data_in, _data_in(value))
    else:
        source.check("{} == {}" if hasattr(value, "__self__") else "{} is {}", value)


def _is_unseen(frame: FrameType) -> bool:
    """Not code with stand-ins, nor a method that dataclasses or namedtuple wrote."""
    if isinstance(frame.f_globals, Globals):
        return False
    is_generated = "__create_fn__" in frame.f_code.co_qualname or "_tuple_new" in frame.f_globals
    return not is_generated


@contextmanager
def guarding_unseen_code(
    script: Script, is_users: Callable[[Any], bool]
) -> Iterator[set[CodeType]]:
    """Guards the globals and closures of any user code that runs without stand-ins.

    That is code of an object that the function makes, or behind a library's wrapper.
    Gives the set of such code, and of other packages' code, that has run.
    """
    seen: set[CodeType] = set()
    previous = sys.gettrace()

    def guard(source: Source, value: Any, name: str) -> None:
        if type(value).__module__.startswith("numpy.random"):
            raise FusecError(RANDOMNESS)
        if isinstance(value, type | ModuleType):
            check_unchanged(source, value, name, is_users)
        else:
            source.check("{1}({0}) == {2}", _data_in, _data_in(value))
        script.needed.append(source)

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        code, globals_ = frame.f_code, frame.f_globals
        if not is_library_file(code.co_filename) and _is_unseen(frame) and code not in seen:
            seen.add(code)
            for name in globals_.keys() & set(code.co_names):
                guard(source_of(globals_).item(name), globals_[name], name)
            owners = gc.get_referrers(code) if set(code.co_freevars) - {"__class__"} else []
            for function in (owner for owner in owners if type(owner) is FunctionType):
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    guard(source_of(cell).attribute("cell_contents"), cell.cell_contents, name)
        elif is_package_file(code.co_filename) and not is_own_file(code.co_filename):
            seen.add(code)
        return previous and previous(frame, event, argument)

    sys.settrace(on_call)
    try:
        yield seen
    finally:
        sys.settrace(previous)


def random_state() -> object:
    """That of NumPy's shared generator, which libraries such as SciPy draw from."""
    return pickle.dumps(np.random.get_state())
