"""Powers and the cube root."""

from math import inf, nan

from fusec.dialects.dtypes import F32, F64
from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math.coefficients import CBRT, LOG2_E, POW, POW_CUBIC
from fusec.lowering.math.exponentials import exp2, saturation
from fusec.lowering.math.floats import (
    as_exponent,
    bias,
    by_width,
    polynomial,
    rounder,
    unsigned_bits,
    with_sign,
)
from fusec.lowering.math.logarithms import split


def _multiply_add(a: Scalar, b: Scalar | float, addend: Scalar) -> tuple[Scalar, Scalar]:
    """Returns a*b + addend and its rounding error. The addend is 0 or outweighs the product."""
    total = a.fma(b, addend)
    return total, a.fma(b, addend - total)


def _wide_log2(n: Scalar, f: Scalar) -> tuple[Scalar, Scalar]:
    """Returns n + log2(1 + f) as two floats, from log1p(f) = 2 atanh(s) with s = f/(2 + f).

    The exponent multiplies this sum's error by up to the bias, so it needs that many more bits.
    """
    slope, slope_low = (2 * part for part in LOG2_E[f.dtype])
    inverse = 1.0 / (f + 2.0)
    s = f * inverse
    s_low = (-s).fma(f, s.fma(-2.0, f)) * inverse
    square = s * s
    cube = square * s
    high, low = _multiply_add(s, slope, n)
    low = s.fma(slope_low, low)
    low = s_low.fma(polynomial(square, [slope] * by_width(f, 2, 3)), low)
    curve = polynomial(square, POW[f.dtype])
    if f.dtype is not F32:
        cubic, cubic_low = POW_CUBIC[F64]
        curve, curve_low = _multiply_add(square, curve, f.like(cubic))
        cube_low = s.fma(s, -square).fma(s, square.fma(s, -cube))
        low = cube_low.fma(curve, cube.fma(curve_low + cubic_low, low))
    high, error = _multiply_add(cube, curve, high)
    return high, low + error


def _is_whole(x: Scalar) -> Scalar:
    return x.apply("math.trunc").equals(x)


def powf(x: Scalar, y: Scalar) -> Scalar:
    size = abs(x)
    n, f = split(size)
    high, low = _wide_log2(where(size.equals(0.0), -inf, where(size < inf, n, size)), f)
    product = y * high
    correction = y.fma(low, y.fma(high, -product))
    correction = where(abs(product) < saturation(x), correction, 0.0)
    # Zero times infinity or NaN is zero here: pow(x, 0) = pow(1, y) = 1.
    magnitude = exp2(where(y.equals(0.0) | size.equals(1.0), 0.0, product), correction)
    signed = where(_is_whole(y * 0.5), magnitude, with_sign(magnitude, x))
    return where(_is_whole(y), signed, where((x < 0.0) & (x > -inf), nan, magnitude))


def ipowi(base: Scalar, exponent: Scalar) -> Scalar:
    """Squares and multiplies. LLVM drops the idle steps when the exponent is a constant."""
    result, square = base.like(1), base
    for place in range(base.dtype.bits - 1):
        result = where((exponent & (1 << place)).differs(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(base).differs(1), 0, result)


def cbrt(x: Scalar) -> Scalar:
    """Applies Halley's iteration to x/8^k, accurately enough that cubes give whole roots."""
    size = abs(x)
    n, f = split(size)
    shift = x.like(rounder(x) + bias(x))
    shifted = n.fma(1 / 3, shift)
    rest = (shifted - shift).fma(-3.0, n) + shift
    reduced = (f + 1.0) * as_exponent(unsigned_bits(rest), x)
    root = polynomial(reduced, CBRT[x.dtype])
    for _ in range(by_width(x, 1, 2)):
        square = root * root
        excess = root.fma(root, -square).fma(root, square.fma(root, -reduced))
        root = (-root).fma(excess / square.fma(root + root, reduced), root)
    root = with_sign(root * as_exponent(unsigned_bits(shifted), x), x)
    return where((size > 0.0) & (size < inf), root, x)
