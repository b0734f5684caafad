"""C's `fmod`, which is exact."""

from math import inf

from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math.floats import rarely


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """Returns the remainder by one fused multiply-add, or by a slow path for huge quotients."""
    size, modulus = abs(a), abs(b)
    quotient = (size / modulus).apply("math.trunc")
    rest = (-quotient).fma(modulus, size)
    # The division may have rounded up to the next whole number.
    rest = where(size < modulus, size, where(rest < 0, rest + modulus, rest))
    is_huge = (quotient >= 2.0 ** (a.dtype.precision - 1)) & (modulus > 0) & (size < inf)
    (rest,) = rarely(is_huge, [rest], lambda x, y: [x.apply("loop.remf", y)], size, modulus)
    return rest.apply("math.copysign", a)
