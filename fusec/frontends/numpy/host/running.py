"""What host calls need as the program runs, and what undoes them if the call has to be rerun."""

import builtins
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_tb
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.capture.trust import is_within
from fusec.frontends.numpy.frames import is_library_file

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBAL_GENERATOR: Any = np.random.rand.__self__  # type: ignore[attr-defined]
"""The generator behind `np.random`'s own functions."""


class HostError(FusecError):
    """A host call has failed, so the plain function has to make the whole call.

    With `is_lasting`, the callee does something that a host call cannot, and would again.
    """

    def __init__(self, cause: str, callee: str = "", is_lasting: bool = False) -> None:
        super().__init__(cause)
        self.callee, self.is_lasting = callee, is_lasting


class Unforeseen(Exception):
    """A callee has given a result of another kind than it gave for the stand-ins."""


def state_of(generator: Any) -> Any:
    if type(generator) is np.random.Generator:
        return generator.bit_generator.state
    return generator.getstate() if type(generator) is random.Random else generator.get_state(False)


def restore(generator: Any, state: Any) -> None:
    if type(generator) is np.random.Generator:
        generator.bit_generator.state = state
    else:
        (generator.setstate if type(generator) is random.Random else generator.set_state)(state)


class Run:
    """One run of a program: the objects that its host calls take, and their effects so far."""

    __slots__ = ("objects", "prints", "states")

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = objects
        self.states = [(x, state_of(x)) for x in objects if type(x) in GENERATORS]
        self.prints = 0

    def undo_draws(self) -> None:
        for generator, state in self.states:
            restore(generator, state)


current_run: ContextVar[Run] = ContextVar("run")


def owned(result: Any) -> Array:
    """Returns a callee's array as one that the program may take over.

    Operands are read-only, so a result that is too may be a view of one.
    """
    if type(result) is not np.ndarray or not (flags := result.flags).writeable:
        raise Unforeseen
    return result if flags.carray else np.array(result, order="C")


def boxed(result: Any, kind: type) -> Array:
    """Returns a callee's number as an array."""
    if type(result) is not kind:
        raise Unforeseen
    return np.array(result)


def is_from_users_code(traceback: TracebackType | None) -> bool:
    """Returns whether the user's code raised an error in a library's, as a signal handler may."""
    # Cython's frames and generated ones have no real file.
    return any(
        not is_library_file(frame.f_code.co_filename)
        and not is_within(frame.f_globals.get("__name__", "numpy"), ("numpy", "scipy"))
        for frame, _ in walk_tb(traceback)
    )


def fail(error: Exception, callee: str) -> NoReturn:
    """Raises the HostError for a callee's error. One from a signal handler has to get out."""
    if is_from_users_code(error.__traceback__):
        raise error
    is_lasting = isinstance(error, Unforeseen) or "read-only" in str(error)
    raise HostError(f"{callee} raised {error!r}", callee, is_lasting) from error


def counted_print(*values: Any, **options: Any) -> None:
    print(*values, **options)
    if (run := current_run.get(None)) is not None:
        run.prints += 1


class _Muting:
    """Stands in for `print` while any thread reruns a call that has printed."""

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.real: Any = print
        self.skipped: ContextVar[int] = ContextVar("skipped", default=0)

    def __call__(self, *values: Any, **options: Any) -> None:
        if count := self.skipped.get():
            self.skipped.set(count - 1)
        else:
            self.real(*values, **options)

    def add_users(self, count: int) -> None:
        with self.lock:
            self.real = self.real if self.users else builtins.print
            self.users += count
            builtins.print = self if self.users else self.real


_muting = _Muting()


@contextmanager
def skipping_prints(count: int) -> Iterator[None]:
    """Makes this thread's next calls of `print` do nothing, as they have been made already."""
    token = _muting.skipped.set(count)
    _muting.add_users(1)
    try:
        yield
    finally:
        _muting.add_users(-1)
        _muting.skipped.reset(token)
