"""The functions of scalars that a user has had numba compile, and that kernels call by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError

FAILED = 0xFFF4_F05E_C0DE_FA11
"""The bits that stand for an exception. As an f64 they are a NaN that no arithmetic gives."""


@dataclass(frozen=True)
class ScalarFunction:
    """A function that gives the bits of its result, or `FAILED`, and has no effects."""

    parameters: tuple[DType, ...]
    jitted: Callable[..., Any]
    llvm_ir: str
    """A module that defines `i64 name(i32 *unused, parameters...)`, where a bool is a byte."""


SCALAR_FUNCTIONS: dict[str, ScalarFunction] = {}
"""The functions by name. A name ends with a hash of the code, and so keys the kernel cache."""


def scalar_function(name: str) -> ScalarFunction:
    if name not in SCALAR_FUNCTIONS:
        raise FusecError(f"no function of numba's has been traced as {name!r} in this process")
    return SCALAR_FUNCTIONS[name]
