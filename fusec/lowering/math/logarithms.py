"""Logarithms: x = 2^n (1 + f), so log(x) = n log(2) + log1p(f) with a small f."""

from math import inf, nan, sqrt

from fusec.dialects.dtypes import F32, I32
from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math.coefficients import LN2, LOG, LOG2_E, LOG10_2, LOG10_E
from fusec.lowering.math.floats import (
    bias,
    bits_of,
    by_width,
    fraction_bits,
    polynomial,
    signed_bits,
    with_sign,
)


def _exponent_field(bits: Scalar, like: Scalar) -> Scalar:
    """Returns the n that puts 1 + f between sqrt(1/2) and sqrt(2), as an exponent field."""
    return (bits - bits_of(sqrt(0.5), like)) & (-1 << fraction_bits(like))


def _count(field: Scalar, like: Scalar) -> Scalar:
    """Returns n as a float. It goes through 32 bits, as AVX2 cannot convert wider integers."""
    return (field >> fraction_bits(like)).cast(I32).cast(like.dtype)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    places = fraction_bits(x)
    normalised = signed_bits(x * 2.0**places) - (places << places)
    bits = where(x < 2.0 ** (1 - bias(x)), normalised, signed_bits(x))
    field = _exponent_field(bits, x)
    return field, (bits - field).bitcast(x.dtype) - 1.0


def split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns n and f, both exact, for a positive and finite x."""
    field, f = _split(x)
    return _count(field, x), f


def _curvature(f: Scalar) -> tuple[Scalar, Scalar]:
    """Returns two factors of log1p(f) - f."""
    if f.dtype is F32:
        return f * f, polynomial(f, LOG[F32])
    # In float64 a division saves a dozen terms: log1p(f) = 2 atanh(s), and 2s = f - sf.
    s = f / (f + 2.0)
    square = s * s
    return s, square.fma(polynomial(square, LOG[f.dtype]), -f)


def _natural(field: Scalar, f: Scalar) -> Scalar:
    high, low = LN2[f.dtype]
    first, second = _curvature(f)
    if f.dtype is F32:
        return first.fma(second, field.cast(F32).fma(high * 2.0**-23, f))
    n = _count(field, f)
    return n.fma(high, f) + first.fma(second, n * low)


def _with_edges(result: Scalar, x: Scalar, pole: float) -> Scalar:
    """Adds the values at infinity, at NaN, and from the pole down."""
    return where(x < pole, nan, where(x.equals(pole), -inf, where(x < inf, result, x)))


def log(x: Scalar) -> Scalar:
    return _with_edges(_natural(*_split(x)), x, 0.0)


def _times_log1p(f: Scalar, factor: tuple[float, ...], addend: Scalar | None = None) -> Scalar:
    high, low = factor
    first, second = _curvature(f)
    small = f * low if addend is None else f.fma(low, addend)
    return f.fma(high, (first * second).fma(high, small))


def log2(x: Scalar) -> Scalar:
    n, f = split(x)
    return _with_edges(n + _times_log1p(f, LOG2_E[x.dtype]), x, 0.0)


def log10(x: Scalar) -> Scalar:
    n, f = split(x)
    high, low = LOG10_2[x.dtype]
    return _with_edges(n.fma(high, _times_log1p(f, LOG10_E[x.dtype], n * low)), x, 0.0)


def _split_successor(x: Scalar) -> tuple[Scalar, Scalar]:
    """Splits 1 + x. The rounded sum only picks n; f is x/2^n + (1/2^n - 1)."""
    field = _exponent_field(signed_bits(x + 1.0), x)
    # 1/2^n can be subnormal, but 4/2^n cannot.
    offset = (bits_of(4.0, x) - field).bitcast(x.dtype).fma(0.25, -1.0)
    return field, (signed_bits(x) - field).bitcast(x.dtype) + offset


def log1p(x: Scalar) -> Scalar:
    return _with_edges(with_sign(_natural(*_split_successor(x)), x), x, -1.0)


def _log1p_or_doubled(near: Scalar, x: Scalar) -> Scalar:
    """Returns log1p(near), or log(2x) where x is so large that `near` is 2x or has overflowed."""
    is_far = x > by_width(x, 2.0**26, 2.0**55)
    field, f = _split_successor(where(is_far, x, near))
    field = where(is_far, field + (1 << fraction_bits(x)), field)
    return where(x < inf, _natural(field, f), x)


def asinh(x: Scalar) -> Scalar:
    size = abs(x)
    root = size.fma(size, 1.0).apply("math.sqrt")
    return with_sign(_log1p_or_doubled(size.fma(size / (root + 1.0), size), size), x)


def acosh(x: Scalar) -> Scalar:
    near = (x - 1.0) + x.fma(x, -1.0).apply("math.sqrt")
    return where(x < 1.0, nan, _log1p_or_doubled(near, x))


def atanh(x: Scalar) -> Scalar:
    size = abs(x)
    twice = size + size
    magnitude = _natural(*_split_successor(twice.fma(size / (1.0 - size), twice))) * 0.5
    return with_sign(where(size < 1.0, magnitude, where(size.equals(1.0), inf, x.like(nan))), x)
