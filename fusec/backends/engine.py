"""Keeps machine code in memory and on disk, and has what is in neither compiled."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import llvmlite
from llvmlite import binding, ir

from fusec.backends import cache as disk
from fusec.backends.codegen import THREADS, Job

Emit = Callable[[ir.Module, str], None]
P = ParamSpec("P")
T = TypeVar("T")
compile_lock = threading.RLock()
_llvm_lock = binding.ffi.lib._lock._lock

MOST_JOBS = 4 * THREADS
_NUMBA_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")

_addresses: dict[str, int] = {}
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


@cache
@_exclusive
def environment() -> object:
    """Everything but its own text, and fusec's, that a function's machine code depends on."""
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    settings = [os.environ.get(name) for name in _NUMBA_SETTINGS]
    return llvmlite.__version__, binding.get_process_triple(), processor, settings


@cache
def _linker() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _link(symbol: str, code: bytes) -> None:
    _linker().add_object_file(binding.ObjectFileRef.from_data(code))
    _linker().finalize_object()
    _addresses[symbol] = _linker().get_function_address(symbol)


@_exclusive
def _finish(symbol: str) -> None:
    """If it is interrupted, it can be done again."""
    if symbol in _jobs:
        disk.write(symbol, code := _jobs[symbol].code())
        _link(symbol, code)
        _jobs.pop(symbol).close()


@_exclusive
def is_available(symbol: str) -> bool:
    """Whether a cache has the function, or it is being compiled."""
    if symbol not in _addresses and symbol not in _jobs:
        if (code := disk.read(symbol)) is None:
            return False
        _link(symbol, code)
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
        _finish(symbol)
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
