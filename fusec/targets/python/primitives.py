"""Primitives: the few operations that a kernel needs and numba's Python cannot express."""

from dataclasses import dataclass
from typing import Literal

from fusec.dialects.dtypes import BF16, F16, U16, DType

Kind = Literal[
    "pointer",
    "load",
    "read",
    "store",
    "atomic_add",
    "load_shared",
    "in_block",
    "meet",
    "meet_locals",
    "meet_all",
    "ballot",
    "first_set",
    "quotient",
    "remainder",
    "select",
    "opaque_select",
    "truncate",
    "bitcast",
    "widen",
    "narrow",
    "sqrt",
    "fma",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "copysign",
    "fabs",
    "fmod",
]


def held_as(dtype: DType) -> DType:
    """Returns the type that a kernel holds a value in. A 16-bit float is held as its bits."""
    return U16 if dtype in (F16, BF16) else dtype


@dataclass(frozen=True)
class Primitive:
    """An operation that each target implements. `dtype` is that of the result or the stored value.

    - `pointer(address)` gives a pointer that Python can subscript.
    - `load(address, index[, condition])` gives an element or a tuple of `lanes`, in one aligned
      access, and zeros where the condition is false. `read` is for memory that does not change.
    - `store(address, index, *lanes[, condition])`. `atomic_add` takes the same, with one lane.
    - `load_shared(array, index)` gives a tuple of `lanes` from a shared array.
    - `in_block(array, rank)` points to a shared array as that block of the cluster has it.
    - `meet()` is a cluster's barrier. `meet_locals()` and `meet_all()` also order those stores.
    - `ballot(condition)` has a bit for each thread of the warp. `first_set(bits)` finds the lowest.
    - `select(condition, if_true, if_false)`. NVVM turns one beside a zero into a minimum, which
      has the other zero's sign, so there it is an `opaque_select`.
    - `quotient` and `remainder` round towards zero. `truncate` saturates a float to an integer.
    - `widen` and `narrow` convert from and to the bits of a float16. `bitcast` changes no bit.
    - The others are C's functions of those names.
    """

    kind: Kind
    dtype: DType
    lanes: int = 1

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.dtype}" + (f"x{self.lanes}" if self.lanes > 1 else "")
