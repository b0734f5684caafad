"""Conversions to and from bfloat16, in integer arithmetic."""

from fusec.dialects.dtypes import BF16, F32, U16, U32
from fusec.dialects.scalar import Scalar, where


def from_bfloat16(x: Scalar) -> Scalar:
    return (x.bitcast(U16).cast(U32) << 16).bitcast(F32)


def to_bfloat16(x: Scalar) -> Scalar:
    """Rounds to nearest, ties to even. NaN gets its quiet bit, or it could become infinite."""
    bits = x.bitcast(U32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (where(x.is_nan(), bits | 0x400000, rounded) >> 16).cast(U16).bitcast(BF16)
