"""Keeps machine code in memory and on disk, and has what is in neither compiled."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from functools import wraps
from typing import ParamSpec, TypeVar

import llvmlite
from llvmlite import binding, ir

from fusec.targets import cache as disk
from fusec.targets.cpu import description
from fusec.targets.cpu.codegen import THREADS, Job
from fusec.targets.cpu.linker import link

Emit = Callable[[ir.Module, str], None]
P = ParamSpec("P")
T = TypeVar("T")
compile_lock = threading.RLock()
_llvm_lock = binding.ffi.lib._lock._lock

MOST_JOBS = 4 * THREADS

_addresses: dict[str, int] = {}
_unlinked: dict[str, bytes] = {}
_jobs: dict[str, Job] = {}
compiled_count = 0
"""How many functions this process has compiled, rather than found in a cache."""


def _before_fork() -> None:
    """No other thread may be inside LLVM."""
    compile_lock.acquire()
    wait([job.buffer for job in _jobs.values()])
    _llvm_lock.acquire()


def _after_fork() -> None:
    _llvm_lock.release()
    compile_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """Ctrl-C can leave llvmlite's lock held, since that is taken and released in Python."""

    @wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with compile_lock:
            try:
                return function(*args, **kwargs)
            finally:
                while _llvm_lock._is_owned():
                    _llvm_lock.release()

    return locked


@_exclusive
def environment() -> object:
    """Everything but its own text, and fusec's, that a function's machine code depends on."""
    return llvmlite.__version__, description.description(), os.environ.get("NUMBA_OPT")


@_exclusive
def _finish(symbol: str) -> None:
    """If it is interrupted, it can be done again."""
    if symbol in _jobs:
        _unlinked[symbol] = _jobs[symbol].code()
        disk.write(symbol, _unlinked[symbol])
        _jobs.pop(symbol).close()


@_exclusive
def _link(symbol: str) -> None:
    """Only a caller that needs the function links it, so no other hears of its refusal."""
    _finish(symbol)
    if symbol not in _addresses:
        _addresses[symbol] = link(symbol, _unlinked[symbol])
        del _unlinked[symbol]


@_exclusive
def is_available(symbol: str) -> bool:
    """Whether a cache has the function, or it is being compiled."""
    if not any(symbol in each for each in (_addresses, _unlinked, _jobs)):
        if (code := disk.read(symbol)) is None:
            return False
        _unlinked[symbol] = code
    return True


@_exclusive
def request(identity: str, source: Callable[[str], str]) -> str:
    """The symbol of a function, which may still be compiling when this returns.

    `source` gives the LLVM IR that defines a symbol. It is called only if no cache has the code.
    """
    global compiled_count
    symbol = disk.key_of(environment(), identity)
    if not is_available(symbol):
        text = source(symbol)
        for each, job in list(_jobs.items()):
            if job.buffer.done() or len(_jobs) >= MOST_JOBS:
                _finish(each)
        _jobs[symbol] = Job(text)
        compiled_count += 1
    return symbol


def address_of(symbol: str) -> int:
    if symbol not in _addresses:
        _link(symbol)
    return _addresses[symbol]


@_exclusive
def function_address(identity: str, emit: Emit) -> int:
    """The address of the function that `emit` defines. It is called only if no cache has one."""

    def source(symbol: str) -> str:
        module = ir.Module(symbol)
        module.triple = binding.get_process_triple()
        emit(module, symbol)
        return "\n".join(map(str, module.global_values))

    return address_of(request(identity, source))
