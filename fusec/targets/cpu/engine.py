"""Keeps machine code in memory and on disk, and has numba compile what is in neither."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import llvmlite
from llvmlite import binding, ir

from fusec.collector import paused_collector
from fusec.targets import cache as disk
from fusec.targets.cpu import codegen, description, linker
from fusec.targets.shield import hold_compilers, shielded

Emit = Callable[[ir.Module, str], None]
compile_lock = threading.RLock()

_addresses: dict[str, int] = {}
_unlinked: dict[str, Callable[[], int]] = {}
"""For each function that has code but no address yet, the call that gives it one."""
_held_for_forks: list[ExitStack] = []
compiled_count = 0
"""How many functions this process has compiled, rather than found in a cache."""


def _before_fork() -> None:
    """Waits until no other thread is compiling, since the child would inherit its locks."""
    held = ExitStack()
    held.enter_context(compile_lock)
    _held_for_forks.append(held)
    hold_compilers(held)


def _after_fork() -> None:
    _held_for_forks.pop().close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
@shielded
def _probe_host() -> str:
    """Returns the host's triple, and detects its description while LLVM is shielded from Ctrl-C."""
    description.host()
    return str(binding.get_process_triple())


def environment() -> object:
    """Returns all that a function's machine code depends on, but its own text and fusec's."""
    target = _probe_host(), description.processor(), description.default_cpu()
    return llvmlite.__version__, target, os.environ.get("NUMBA_OPT")


@shielded
def _link(symbol: str) -> None:
    if symbol not in _addresses:
        _addresses[symbol] = _unlinked[symbol]()
        del _unlinked[symbol]


def is_available(symbol: str) -> bool:
    """Returns whether the function's machine code is in memory or on disk."""
    with compile_lock:
        if symbol not in _unlinked and symbol not in _addresses:
            if (code := disk.read(symbol)) is None:
                return False
            _unlinked[symbol] = partial(linker.load, symbol, code)
        return True


def symbol_of(identity: str) -> str:
    return disk.key_of(environment(), identity)


def request(identity: str, source: Callable[[str], str], is_kernel: bool = True) -> str:
    """Returns the symbol of a function, which may still be compiling when this returns.

    `source` gives the LLVM IR that defines a symbol. It is called only if no cache has the code.
    """
    global compiled_count
    with compile_lock:
        symbol = symbol_of(identity)
        if not is_available(symbol):
            keep = partial(disk.write, symbol)
            code = codegen.start_compiling_anywhere(source(symbol), keep, is_kernel)
            _unlinked[symbol] = lambda: linker.link(symbol, code())
            compiled_count += 1
        return symbol


def address_of(symbol: str) -> int:
    """Returns a function's address. It is linked on first use, so only its users see a refusal."""
    if symbol not in _addresses:
        _link(symbol)
    return _addresses[symbol]


def request_function(identity: str, emit: Emit) -> str:
    """Returns the symbol of the function that `emit` defines, which is called if it is new."""

    def source(symbol: str) -> str:
        module = ir.Module(symbol)
        module.triple = _probe_host()
        emit(module, symbol)
        return "\n".join(map(str, module.global_values))

    with paused_collector():
        return request(identity, source, is_kernel=False)


def function_address(identity: str, emit: Emit) -> int:
    return address_of(request_function(identity, emit))
