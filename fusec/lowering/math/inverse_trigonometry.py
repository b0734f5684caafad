"""Inverse trigonometric functions, as a multiple of pi/2 plus or minus a small angle."""

from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math.coefficients import ASIN, ATAN, HALF_PI
from fusec.lowering.math.floats import odd_polynomial, signed_bits, with_sign


def _plus_quarters(angle: Scalar, quarters: Scalar) -> Scalar:
    high, low, _ = HALF_PI[angle.dtype]
    return quarters.fma(high, quarters.fma(low, angle))


def _arc(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns whether |x| is at most 1/2; and asin(|x|) if so, else acos(|x|)/2."""
    size = abs(x)
    is_small = size <= 0.5
    square = where(is_small, x * x, size.fma(-0.5, 0.5))
    sine = where(is_small, size, square.apply("math.sqrt"))
    return is_small, odd_polynomial(sine, square, ASIN[x.dtype])


def asin(x: Scalar) -> Scalar:
    is_small, arc = _arc(x)
    return with_sign(where(is_small, arc, _plus_quarters(arc * -2.0, x.like(1.0))), x)


def acos(x: Scalar) -> Scalar:
    is_small, arc = _arc(x)
    arc = with_sign(arc, x)
    quarters = where(is_small, 1.0, where(x < 0.0, 2.0, x.like(0.0)))
    return _plus_quarters(where(is_small, -arc, arc + arc), quarters)


def _small_atan(x: Scalar) -> Scalar:
    return odd_polynomial(x, x * x, ATAN[x.dtype])


def atan(x: Scalar) -> Scalar:
    size = abs(x)
    is_steep = size > 1.0
    angle = _small_atan(where(is_steep, -1.0 / size, size))
    return with_sign(where(is_steep, _plus_quarters(angle, x.like(1.0)), angle), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    rise, run = abs(y), abs(x)
    is_steep, is_left = rise > run, signed_bits(x) < 0
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    # C gives 0/0 the slope 0, and inf/inf the slope 1.
    slope = where(rise.equals(run), where(rise > 0.0, 1.0, rise), slope)
    angle = _small_atan(slope)
    quarters = where(is_steep, 1.0, where(is_left, 2.0, x.like(0.0)))
    return with_sign(_plus_quarters(where(is_steep ^ is_left, -angle, angle), quarters), y)
