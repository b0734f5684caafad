"""Conversions to and from 16-bit floats, for processors that lack them."""

from fusec.dialects.dtypes import BF16, F16, F32, U16, U32
from fusec.dialects.scalar import Scalar, where


def from_bfloat16(x: Scalar) -> Scalar:
    return (x.bitcast(U16).cast(U32) << 16).bitcast(F32)


def to_bfloat16(x: Scalar) -> Scalar:
    """Rounds to nearest, ties to even. NaN gets its quiet bit, or it could become infinite."""
    bits = x.bitcast(U32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (where(x.is_nan(), bits | 0x400000, rounded) >> 16).cast(U16).bitcast(BF16)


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
