"""Fused multiply-add for processors without one, where LLVM would call a library for each lane.

The product is exact, as the math functions need. The sum is rounded twice, the first time with at
least 29 bits to spare.
"""

from fusec.dialects.dtypes import F32, F64, U64
from fusec.dialects.scalar import Scalar, where

_LOW_BITS = 27


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Splits an f64 into two parts of 26 bits, whose products are exact."""
    high = ((x.bitcast(U64) + (1 << _LOW_BITS - 1)) & -(1 << _LOW_BITS)).bitcast(F64)
    return high, x - high


def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    if a.dtype is F32:
        return (a.cast(F64) * b.cast(F64) + c.cast(F64)).cast(F32)
    # Dekker's product and Knuth's two-sum give exactly what each rounding loses.
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    seen = total - product
    lost += (product - (total - seen)) + (c - seen)
    # Adding nothing would lose the sign of a zero, and an infinite total has no error.
    return where(lost.is_finite() & lost.differs(0), total + lost, total)
