"""Keeps Ctrl-C and forks from cutting into numba and llvmlite.

Both take their locks and free their memory in Python, and LLVM calls back into Python, so an
exception from a signal handler could leave a lock held or an object half made. Handlers run only on
the main thread. So each such call is made on another thread, one at a time.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from queue import Empty, SimpleQueue
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_call_lock = threading.RLock()


def _numba_lock() -> Any:
    """Returns numba's compiler lock, or None if nothing has imported numba."""
    if sys.modules.get("numba") is None:
        return None
    from fusec._private.numba import compiler_lock

    return compiler_lock


def _is_inside_numba() -> bool:
    """Returns whether numba is compiling on this thread, so that another would wait for ever."""
    return (lock := _numba_lock()) is not None and bool(lock.is_locked())


class ShieldedCall(Generic[T]):
    """A call that runs on a thread of its own, after any other shielded call has ended.

    `work` is given a function with which it can let its caller go on before it has finished.
    """

    def __init__(self, work: Callable[[Callable[[], None]], T]) -> None:
        self._work = work
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._is_caller_released = False
        self._wakeups = SimpleQueue[None]()
        self._thread = threading.Thread(target=self._run, name="fusec-shield")
        if not _is_inside_numba():
            with suppress(RuntimeError):
                self._thread.start()
        self._wait_until(lambda: self._is_caller_released)

    def _release_caller(self) -> None:
        self._is_caller_released = True
        self._wakeups.put(None)

    def _run(self) -> None:
        with _call_lock:
            try:
                self._outcome = self._work(self._release_caller), None
            except BaseException as error:
                self._outcome = None, error
        self._release_caller()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        # An interrupted `join` would let the interpreter exit under the thread.
        while not is_ready():
            if self._thread.is_alive():
                with suppress(Empty):
                    self._wakeups.get(timeout=1)
            elif self._outcome is None:  # No thread was started, or the process has forked since.
                self._run()
            else:
                break
        if self._outcome is not None and (error := self._outcome[1]) is not None:
            raise error

    def result(self) -> T:
        """Waits for the call to end, and returns its result or raises its error."""
        self._wait_until(lambda: self._outcome is not None)
        assert self._outcome is not None
        return self._outcome[0]  # type: ignore[no-any-return]


def shielded(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run to its end even if its caller is interrupted."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is threading.main_thread():
            return ShieldedCall(lambda _: function(*args, **kwargs)).result()
        with _call_lock:
            return function(*args, **kwargs)

    return call


def hold_compilers(held: ExitStack) -> None:
    """Waits for shielded calls and numba's compiles to end, and has `held` keep new ones out."""
    held.enter_context(_call_lock)
    if (lock := _numba_lock()) is not None:
        held.enter_context(lock)
