"""Has numba optimise LLVM IR and emit machine code for the target's processor.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, at its code
library.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fusec.dialects.target import Target
from fusec.targets.cpu import description
from fusec.targets.shield import ShieldedCall, shielded

if TYPE_CHECKING:
    from fusec._private.numba import Compiler


@cache
def _compiler(name: str, features: str) -> "Compiler":
    from fusec._private.numba import Compiler  # Code from the cache does without numba's import.

    return Compiler(name, features)


def start_compiling(
    text: str, keep: Callable[[bytes], None] = lambda code: None, is_kernel: bool = True
) -> ShieldedCall[bytes]:
    """Starts to make the object file for a module of LLVM IR, which `keep` is then given.

    Only a kernel gets a whole pipeline of passes: the runtime's own functions gain nothing by it.

    It returns as LLVM's long work starts, so the caller can write the next module meanwhile. Any
    sooner, and each of numba's many short calls into LLVM would wait 5 ms to get the GIL back.
    """

    def work(let_caller_go: Callable[[], None]) -> bytes:
        compiler = _compiler(*description.processor())
        code: bytes = compiler.object_code(text, is_kernel, let_caller_go)
        keep(code)
        return code

    return ShieldedCall(work)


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
