"""Has numba optimise LLVM IR and emit machine code for the target's processor.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, at its code
library.
"""

from functools import cache
from typing import TYPE_CHECKING

from fusec.targets.cpu import description
from fusec.targets.shield import shielded

if TYPE_CHECKING:
    from fusec._private.numba import Compiler


@cache
def _compiler(name: str, features: str) -> "Compiler":
    from fusec._private.numba import Compiler  # Code from the cache does without numba's import.

    return Compiler(name, features)


@shielded
def object_code(text: str) -> bytes:
    """Returns the object file for a module of LLVM IR."""
    return bytes(_compiler(*description.processor()).object_code(text))


@shielded
def assembly(text: str) -> str:
    """Returns the assembly listing for a module of LLVM IR."""
    return str(_compiler(*description.processor()).assembly(text))
