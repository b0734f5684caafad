"""Element types, with their spelling in the IR and in NumPy."""

import math
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from fusec.dialects.lazy import cached_property

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
Number = bool | int | float
Kind = Literal["b", "i", "u", "f", "c"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Kind
    bits: int
    numpy_name: str
    element_type: Attribute
    """The xDSL type of an element in a tensor."""
    scalar_type: Attribute
    """The xDSL type of an element in a kernel, where integers are signless as `arith` demands."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import_module("ml_dtypes")  # It takes half a second, so only bfloat16's users wait.
        return np.dtype(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def is_inexact(self) -> bool:
        return self.kind in "fc"

    @property
    def real(self) -> "DType":
        """The type of a complex number's parts. Any other type is its own."""
        return BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self

    @property
    def precision(self) -> int:
        """The number of significant bits of a float type."""
        return {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}[self.name]

    @property
    def working(self) -> "DType":
        """The type that arithmetic happens in before rounding back to this one."""
        return F32 if self.is_float and self.bits < 32 else self

    @property
    def limits(self) -> tuple[Number, Number]:
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def round(self, value: Number) -> Number:
        """Returns the value as this type holds it: floats round and integers wrap."""
        if self.is_float:
            if abs(value) > sys.float_info.max:
                return math.inf if value > 0 else -math.inf
            with np.errstate(over="ignore"):
                return float(self.numpy.type(float(value)))
        if self.kind == "b":
            return bool(value)
        low = int(self.limits[0])
        return (int(value) - low) % (1 << self.bits) + low


def _named(name: str) -> DType:
    return BY_NAME[name]


def _float(name: str, bits: int, numpy_name: str, element_type: Attribute) -> DType:
    return DType(name, "f", bits, numpy_name, element_type, element_type)


def _integer(kind: Kind, bits: int) -> DType:
    signless = builtin.IntegerType(bits)
    numpy = np.dtype(f"{kind}{bits // 8}").name
    if kind == "i":
        return DType(f"i{bits}", kind, bits, numpy, signless, signless)
    unsigned = builtin.IntegerType(bits, builtin.Signedness.UNSIGNED)
    return DType(f"ui{bits}", kind, bits, numpy, unsigned, signless)


def _complex(part: DType) -> DType:
    type_, bits = builtin.ComplexType(part.element_type), 2 * part.bits  # type: ignore[type-var]
    return DType(f"complex<{part}>", "c", bits, f"complex{bits}", type_, type_)


BOOL = DType("i1", "b", 1, "bool", builtin.i1, builtin.i1)
I8, I16, I32, I64 = (_integer("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (_integer("u", bits) for bits in (8, 16, 32, 64))
F16 = _float("f16", 16, "float16", builtin.f16)
BF16 = _float("bf16", 16, "bfloat16", builtin.bf16)
F32 = _float("f32", 32, "float32", builtin.f32)
F64 = _float("f64", 64, "float64", builtin.f64)
C64, C128 = _complex(F32), _complex(F64)

ALL = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)
"""The types that kernels compute in. Only graph ops take complex ones."""
COMPLEX_OF = {F32: C64, F64: C128}
BY_NAME = {dtype.name: dtype for dtype in (*ALL, C64, C128)}
BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in BY_NAME.values()}
BY_TYPE = {dtype.element_type: dtype for dtype in BY_NAME.values()}


def as_pairs(array: Array) -> Array:
    """Returns a view of complex numbers as floats, with their parts along a new last axis."""
    return array[..., None].view(array.real.dtype)


def as_complex(pairs: Array) -> Array:
    """Returns the inverse of `as_pairs`, which is a view if the parts are interleaved."""
    pairs = pairs if pairs.strides[-1] == pairs.itemsize else pairs.copy()
    return pairs.view(np.result_type(pairs, np.complex64))[..., 0]
