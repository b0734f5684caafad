"""Sine, cosine and tangent, after removing a multiple of pi/2 from the angle."""

from functools import partial
from math import inf, pi

from fusec.dialects.dtypes import F32
from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math import huge_angles
from fusec.lowering.math.coefficients import COS, HALF_PI, SIN, WIDE_SIN
from fusec.lowering.math.floats import (
    by_width,
    odd_polynomial,
    polynomial,
    rarely,
    rounder,
    unsigned_bits,
)

HALF_TURNS, QUARTER_TURNS = 1, 2


def _reduce(x: Scalar, sector_bits: int, quarters: int = 0) -> tuple[Scalar, Scalar]:
    """Reduces x as `huge_angles.reduce` does, calling it only if a lane needs it.

    The sector n is in the lowest bits of the second result.
    """
    width = 4 >> sector_bits
    shift = x.like(rounder(x))
    phase = quarters / width
    scale = 2 / (pi * width)
    shifted = x.fma(scale, phase) + shift if phase else x.fma(scale, shift)
    n = shifted - shift - phase if phase else shifted - shift
    r = x
    for part in HALF_PI[x.dtype]:
        r = n.fma(-part * width, r)
    sector = unsigned_bits(shifted)

    # Infinity has become NaN above, and stays so.
    is_huge = (abs(x) > by_width(x, 2.0**16, 2.0**30)) & (abs(x) < inf)
    exact = partial(huge_angles.reduce, sector_bits=sector_bits, quarters=quarters)
    r, sector = rarely(is_huge, (r, sector), exact, x)
    return r, sector


def _negate_if_odd(x: Scalar, count: Scalar) -> Scalar:
    return (unsigned_bits(x) ^ (count << x.dtype.bits - 1)).bitcast(x.dtype)


def _sin_and_cos(r: Scalar) -> tuple[Scalar, Scalar]:
    square = r * r
    return odd_polynomial(r, square, SIN[r.dtype]), polynomial(square, (1.0, *COS[r.dtype]))


def _shifted_sin(x: Scalar, quarters: int) -> Scalar:
    """Returns sin(x + `quarters` pi/2)."""
    if x.dtype is F32:
        # One polynomial covers half a turn. In float64 its rounding errors would pass 2 ulp.
        r, halves = _reduce(x, HALF_TURNS, quarters)
        return _negate_if_odd(odd_polynomial(r, r * r, WIDE_SIN[F32]), halves)
    r, quadrant = _reduce(x, QUARTER_TURNS)
    if quarters:
        quadrant = quadrant + quarters
    return _negate_if_odd(where((quadrant & 1).equals(0), *_sin_and_cos(r)), quadrant >> 1)


def sin(x: Scalar) -> Scalar:
    return _shifted_sin(x, 0)


def cos(x: Scalar) -> Scalar:
    return _shifted_sin(x, 1)


def tan(x: Scalar) -> Scalar:
    r, quadrant = _reduce(x, QUARTER_TURNS)
    sine, cosine = _sin_and_cos(r)
    even = (quadrant & 1).equals(0)
    return where(even, sine, cosine) / where(even, cosine, -sine)
