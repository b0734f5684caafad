"""Exponentials: x = n log(2) + r, so exp(x) = 2^n exp(r) with a small r."""

from fusec.dialects.lanewise import Scale
from fusec.dialects.scalar import Scalar, where
from fusec.dialects.target import target_of
from fusec.lowering.math.coefficients import ERF, EXP, EXP2, EXPM1, LN2, LOG2_E, TANH
from fusec.lowering.math.floats import (
    as_exponent,
    at_least,
    at_most,
    bias,
    by_width,
    fraction_bits,
    odd_polynomial,
    polynomial,
    rounder,
    unsigned_bits,
    with_sign,
)


def saturation(x: Scalar) -> float:
    """Returns the bound on |n|. At its negative end `_scale` multiplies by exact zeros.

    Very negative inputs, as in a masked softmax, thus avoid the slow path that underflow takes.
    """
    return 2.0 * bias(x)


def _reduce(x: Scalar, offset: int) -> tuple[Scalar, Scalar, Scalar]:
    """Returns r, n, and an integer with n + offset in its lowest bits."""
    high, low = LN2[x.dtype]
    shift = x.like(rounder(x) + offset)
    shifted = x.fma(LOG2_E[x.dtype][0], shift)
    n = shifted - shift
    return n.fma(-low, n.fma(-high, x)), n, unsigned_bits(shifted)


def _scale(x: Scalar, exponents: Scalar) -> Scalar:
    """Returns x 2^n, given n plus twice the bias. 2^n may not be a float, but its halves are."""
    half = exponents >> 1
    return x * as_exponent(half, x) * as_exponent(exponents - half, x)


def exp(x: Scalar) -> Scalar:
    limit = saturation(x) * LN2[x.dtype][0]
    if Scale.suits(x.dtype, x.lanes) and target_of(x.value).has("scale-512"):
        # One instruction scales, with the same rounding. Its mask stands in for the lower clamp.
        r, n, _ = _reduce(at_most(x, limit), 2 * bias(x))
        vanishes = x < -(bias(x) + fraction_bits(x) + 2) * LN2[x.dtype][0]
        return where(vanishes, 0, polynomial(r, (1.0, *EXP[x.dtype])).apply(Scale.name, n))
    r, _, exponents = _reduce(at_most(at_least(x, -limit), limit), 2 * bias(x))
    return _scale(polynomial(r, (1.0, *EXP[x.dtype])), exponents)


def exp2(x: Scalar, correction: Scalar | None = None) -> Scalar:
    """Returns 2^(x + correction), where the correction is tiny."""
    x = at_most(at_least(x, -saturation(x)), saturation(x))
    shift = x.like(rounder(x) + 2 * bias(x))
    shifted = x + shift
    r = x - (shifted - shift)
    if correction is not None:
        r = r + correction
    return _scale(polynomial(r, (1.0, *EXP2[x.dtype])), unsigned_bits(shifted))


def _scaled_expm1(x: Scalar, halvings: int) -> Scalar:
    """Returns expm1(x) / 2^halvings, for an x at which 2^(n - halvings) is a normal float."""
    r, _, exponent = _reduce(x, bias(x) - halvings)
    scale = as_exponent(exponent, x)
    linear = scale.fma(r, scale - 0.5**halvings)
    return scale.fma(r * r * polynomial(r, EXPM1[x.dtype]), linear)


def times_gaussian(y: Scalar, x: Scalar, rate: float) -> Scalar:
    """Returns y exp(-rate x^2), for a rate that is a power of two. The square is not rounded."""
    scaled = x * -rate
    square = scaled * x
    r, _, exponents = _reduce(at_least(square, -saturation(x) * LN2[x.dtype][0]), 2 * bias(x))
    r = r + scaled.fma(x, -square)
    return _scale(y.fma((r * r).fma(polynomial(r, EXPM1[x.dtype]), r), y), exponents)


def _is_tiny(x: Scalar) -> Scalar:
    return abs(x) < 0.5 ** (fraction_bits(x) + 2)


def expm1(x: Scalar) -> Scalar:
    half = _scaled_expm1(at_most(at_least(x, -40.0), by_width(x, 89.0, 710.0)), 1)
    return where(_is_tiny(x), x, half + half)


def _quarter_expm1(x: Scalar) -> Scalar:
    """Returns expm1(|x|)/4, which is finite wherever sinh and cosh are."""
    return _scaled_expm1(at_most(abs(x), by_width(x, 89.5, 710.6)), 2)


def sinh(x: Scalar) -> Scalar:
    """Computes (e + e/(e + 1))/2 with e = expm1(|x|), in which nothing cancels."""
    quarter = _quarter_expm1(x)
    magnitude = (quarter / (quarter + 0.25)).fma(0.5, quarter + quarter)
    return where(_is_tiny(x), x, with_sign(magnitude, x))


def cosh(x: Scalar) -> Scalar:
    """Computes 1 + e^2/(2e + 2) with e = expm1(|x|), which is never below 1."""
    quarter = _quarter_expm1(x)
    return quarter.fma(quarter / quarter.fma(0.5, 0.125), 1.0)


def tanh(x: Scalar) -> Scalar:
    """Applies the addition formula to |x| = n log(2)/2 + r.

    It uses tanh(n log(2)/2) = (2^n - 1)/(2^n + 1).
    """
    size = at_most(abs(x), by_width(x, 10.0, 20.0))
    shift = x.like(rounder(x) + bias(x))
    shifted = size.fma(2 * LOG2_E[x.dtype][0], shift)
    # One part of log(2) will do: tanh flattens faster than the error grows.
    r = (shifted - shift).fma(-LN2[x.dtype][0] / 2, size)
    small = odd_polynomial(r, r * r, TANH[x.dtype])
    power = as_exponent(unsigned_bits(shifted), x)
    below, above = power - 1.0, power + 1.0
    return with_sign(above.fma(small, below) / below.fma(small, above), x)


def erf(x: Scalar) -> Scalar:
    """Computes 1 - (1 - u/4)^4, as the fourth root of erfc is everywhere close to a polynomial.

    Each squaring is multiplied out, so nothing cancels near 0 and the result never passes 1.
    """
    size = at_most(abs(x), by_width(x, 4.0, 6.0))
    u = size.fma(polynomial(size, ERF[x.dtype]), size)
    for factor in (-1 / 8, -1 / 4):
        u = u.fma(u * factor, u)
    return with_sign(u, x)
