"""Conversions to and from 16-bit floats, for processors that lack them."""

import math
from collections.abc import Callable

from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import BF16, F16, F32, U16, U32
from fusec.dialects.scalar import Scalar, describe, where

_CHOOSING = {"arith.negf": 0, "math.absf": 0, "vector.broadcast": 0, "loop.select": 1}
"""The ops that give one of their operands, less its sign, with the position of the first such."""
_ARITHMETIC = {"arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.sqrt"}


def from_bfloat16(x: Scalar) -> Scalar:
    return (x.bitcast(U16).cast(U32) << 16).bitcast(F32)


def _high_half(bits: Scalar) -> Scalar:
    return (bits >> 16).cast(U16).bitcast(BF16)


def _rounded(bits: Scalar) -> Scalar:
    return bits + 0x7FFF + ((bits >> 16) & 1)


def to_bfloat16(x: Scalar) -> Scalar:
    """Rounds to nearest, ties to even. NaN gets its quiet bit, or it could become infinite."""
    bits = x.bitcast(U32)
    return _high_half(where(x.is_nan(), bits | 0x400000, _rounded(bits)))


def _is_whole_power_of_two(value: SSAValue) -> bool:
    while isinstance(op := value.owner, Operation) and op.name in (
        "vector.broadcast",
        "arith.extf",
    ):
        value = op.operands[0]
    if not isinstance(op, ConstantOp) or not isinstance(op.value, FloatAttr):
        return False
    fraction, exponent = math.frexp(op.value.value.data)
    return fraction == 0.5 and exponent > 0


def _rounds_to_bfloat16(op: Operation) -> bool:
    return op.name == "arith.truncf" and describe(op.results[0].type)[0] is BF16


def shorter_roundings(root: Operation) -> dict[Operation, Callable[[Scalar], Scalar]]:
    """Returns an expansion for each conversion to bf16 that needs less than `to_bfloat16`.

    A choice among bf16 values needs no rounding, nor does doubling one any number of times.
    Arithmetic on them needs no test for NaN: a CPU gives an operand's NaN or its default one, and
    neither has a bit in the low half.
    """
    exact: set[SSAValue] = set()
    has_short_nans: set[SSAValue] = set()
    found: dict[Operation, Callable[[Scalar], Scalar]] = {}
    ops = list(root.walk())
    # Testing a constant loads NumPy's bfloat16, which would double a small function's compile.
    for op in ops if any(map(_rounds_to_bfloat16, ops)) else ():
        if _rounds_to_bfloat16(op):
            if op.operands[0] in exact:
                found[op] = lambda x: _high_half(x.bitcast(U32))
            elif op.operands[0] in has_short_nans:
                found[op] = lambda x: _high_half(_rounded(x.bitcast(U32)))
        elif op.name == "arith.extf" and describe(op.operands[0].type)[0] is BF16:
            exact.update(op.results)
            has_short_nans.update(op.results)
        elif isinstance(op, ConstantOp) and isinstance(op.value, FloatAttr):
            if BF16.round(number := op.value.value.data) == number:
                exact.update(op.results)
            if not math.isnan(number):
                has_short_nans.update(op.results)
        elif op.name in _CHOOSING or op.name in _ARITHMETIC:
            operands = op.operands[_CHOOSING.get(op.name, 0) :]
            is_doubling = op.name == "arith.mulf" and any(map(_is_whole_power_of_two, operands))
            if (op.name in _CHOOSING or is_doubling) and exact.issuperset(operands):
                exact.update(op.results)
            if has_short_nans.issuperset(operands):
                has_short_nans.update(op.results)
    return found


def from_float16(x: Scalar) -> Scalar:
    """Moves the bits into place, then multiplies to correct the exponent, of subnormals too."""
    bits = x.bitcast(U16).cast(U32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bitcast(F32) * 2.0**112).bitcast(U32)
    unsigned = where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return (unsigned | ((bits & 0x8000) << 16)).bitcast(F32)


def to_float16(x: Scalar) -> Scalar:
    size = abs(x)
    bits = size.bitcast(U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, an f32 has a last place of 2^-24, so the addition rounds as a subnormal must.
    subnormal = (size + 0.5).bitcast(U32) & 0xFFFF
    finite = where(size < 2.0**-14, subnormal, normal.minimum(0x7C00))
    unsigned = where(x.is_nan(), 0x7E00, finite)
    return (unsigned | ((x.bitcast(U32) >> 16) & 0x8000)).cast(U16).bitcast(F16)
