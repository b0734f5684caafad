"""Has numba optimise LLVM IR and emit machine code for the target's processor.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, at its code
library.
"""

import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fusec.dialects.target import Target
from fusec.targets.cpu import description
from fusec.targets.cpu.workers import WORKERS
from fusec.targets.shield import ShieldedCall, shielded

if TYPE_CHECKING:
    from fusec._private.numba import Compiler


@cache
def _compiler(name: str, features: str) -> "Compiler":
    from fusec._private.numba import Compiler  # Code from the cache does without numba's import.

    return Compiler(name, features)


def _object_code(
    text: str,
    keep: Callable[[bytes], None],
    is_kernel: bool,
    on_long_call: Callable[[], None] = lambda: None,
) -> bytes:
    code: bytes = _compiler(*description.processor()).object_code(text, is_kernel, on_long_call)
    keep(code)
    return code


def start_compiling(
    text: str, keep: Callable[[bytes], None] = lambda code: None, is_kernel: bool = True
) -> ShieldedCall[bytes]:
    """Starts to make the object file for a module of LLVM IR, which `keep` is then given.

    Only a kernel gets a whole pipeline of passes: the runtime's own functions gain nothing by it.

    It returns as LLVM's long work starts, so the caller can write the next module meanwhile. Any
    sooner, and each of numba's many short calls into LLVM would wait 5 ms to get the GIL back.
    """

    asked = time.monotonic()

    def work(let_caller_go: Callable[[], None]) -> bytes:
        WORKERS.count_wait(time.monotonic() - asked)
        return _object_code(text, keep, is_kernel, let_caller_go)

    return ShieldedCall(work)


def start_compiling_anywhere(
    text: str, keep: Callable[[bytes], None], is_kernel: bool
) -> Callable[[], bytes]:
    """Starts to compile in a free worker, or else here. Returns a call that waits for the code."""
    if not is_kernel or (job := WORKERS.offer(description.processor(), text, keep)) is None:
        return start_compiling(text, keep, is_kernel).result
    return lambda: WORKERS.result(job) or shielded(_object_code)(text, keep, is_kernel)


@cache
def _cross_compiler(architecture: str, name: str) -> "Compiler":
    from fusec._private.numba import Compiler

    return Compiler.cross(f"{architecture}-unknown-linux-gnu", name)


@shielded
def assembly(text: str, target: Target | None = None) -> str:
    """Returns the assembly listing for a module of LLVM IR, for the processor that a target names.

    If it names none, the listing is that of the code that would run in this process.
    """
    if target is None or not target.llvm_name:
        return str(_compiler(*description.processor()).assembly(text))
    return str(_cross_compiler(target.architecture, target.llvm_name).assembly(text))
