"""Keeps Ctrl-C and forks from cutting into numba and llvmlite.

Both take their locks and free their memory in Python, and LLVM calls back into Python, so an
exception from a signal handler could leave a lock held or an object half made. Handlers run only on
the main thread. So each such call is made on another thread, one at a time, while its caller waits.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_turn = threading.RLock()


def _numba_lock() -> Any:
    """Returns numba's compiler lock, or None if nothing has imported numba."""
    if sys.modules.get("numba") is None:
        return None
    from fusec._private.numba import compiler_lock

    return compiler_lock


def _is_inside_numba() -> bool:
    """Returns whether numba is compiling on this thread, so that another would wait for ever."""
    return (lock := _numba_lock()) is not None and bool(lock.is_locked())


def _call_aside(work: Callable[[], T]) -> T:
    outcome: list[tuple[Any, BaseException | None]] = []
    (finished := threading.Lock()).acquire()

    def run() -> None:
        with _turn:
            try:
                outcome.append((work(), None))
            except BaseException as error:
                outcome.append((None, error))
        finished.release()

    thread = threading.Thread(target=run, name="fusec-shield")
    with suppress(RuntimeError):
        thread.start()
    # An interrupted `join` would let the interpreter exit under the thread.
    while thread.is_alive() and not finished.acquire(timeout=1):
        pass
    if not outcome:  # The process may start no more threads, or a signal handler has forked it.
        run()
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def shielded(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run to its end even if its caller is interrupted."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is threading.main_thread() and not _is_inside_numba():
            return _call_aside(lambda: function(*args, **kwargs))
        with _turn:
            return function(*args, **kwargs)

    return call


def hold_compilers(held: ExitStack) -> None:
    """Waits for shielded calls and numba's compiles to end, and has `held` keep new ones out."""
    held.enter_context(_turn)
    if (lock := _numba_lock()) is not None:
        held.enter_context(lock)
