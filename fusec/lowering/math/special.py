"""The tail of the normal distribution, and the logarithm of the gamma function."""

from math import inf, log, sqrt, tau

from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math import logarithms
from fusec.lowering.math.coefficients import ERFCX, ERFCX_PIVOT, LGAMMA, SIN_PI, STIRLING
from fusec.lowering.math.exponentials import times_gaussian
from fusec.lowering.math.floats import at_most, odd_polynomial, polynomial, rarely

STIRLING_FROM = 8.0


def _erfcx(x: Scalar, stretch: float, factor: float) -> Scalar:
    """Returns factor exp(a^2) erfc(a), where a = x / stretch is finite and not negative.

    (1 + 2a) exp(a^2) erfc(a) stays between 1 and 1.3, and is smooth in a / (a + k).
    """
    u = x / (x + ERFCX_PIVOT[x.dtype][0] * stretch)
    excess = u * polynomial(u.fma(2.0, -1.0), ERFCX[x.dtype])
    return excess.fma(factor, factor) / x.fma(2 / stretch, 1.0)


def erfc(x: Scalar) -> Scalar:
    size = at_most(abs(x), 28.0)
    tail = times_gaussian(_erfcx(size, 1.0, 1.0), size, 1.0)
    return where(x < 0.0, 2.0 - tail, tail)


def _normal_tail(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns ndtr(-|x|) exp(x^2/2), and ndtr(-|x|). Rounding x / sqrt(2) would cost x^2 ulp."""
    scaled = _erfcx(at_most(abs(x), 2.0**60), sqrt(2), 0.5)
    return scaled, times_gaussian(scaled, at_most(abs(x), 40.0), 0.5)


def ndtr(x: Scalar) -> Scalar:
    _, tail = _normal_tail(x)
    return where(x > 0.0, 1.0 - tail, tail)


def log_ndtr(x: Scalar) -> Scalar:
    """Takes one logarithm for both sides, since log1p(-t) = log(1 - t) - e for its rounding e."""
    scaled, tail = _normal_tail(x)
    body = 1.0 - tail
    logarithm = logarithms.log(where(x > 0.0, body, scaled))
    above = -(((body - 1.0) + tail) / body - logarithm)
    return where(x > 0.0, above, (x * -0.5).fma(x, logarithm))


def _reflected(x: Scalar, successor: Scalar) -> list[Scalar]:
    """Returns lgamma(x) for x < 1/2, given lgamma(1 + |x|).

    gamma(x) is gamma(1 + x) / x, and for a negative x also pi / (sin(pi x) gamma(1 - x)).
    """
    distance = abs(x - x.apply("math.roundeven"))
    sine = odd_polynomial(distance, distance * distance, SIN_PI[x.dtype])
    logarithm = logarithms.log(where(x < 0.0, sine, x))
    result = where(x < 0.0, -successor, successor) - logarithm
    return [where(distance > 0.0, result, inf)]


def lgamma(x: Scalar) -> Scalar:
    """Divides out the zeros at 1 and 2, which leaves a smooth function of log(x)."""
    is_low = x < 0.5
    y = where(is_low, abs(x) + 1.0, x)
    logarithm = logarithms.log(y * 0.5)
    zeros = where(is_low, abs(x), x - 1.0) * where(is_low, abs(x) - 1.0, x - 2.0) + 0.0
    near = zeros * polynomial(logarithm, LGAMMA[x.dtype])
    inverse = 1.0 / y
    series = inverse.fma(polynomial(inverse * inverse, STIRLING[x.dtype]), (log(tau) - 1) / 2)
    far = (y - 0.5).fma(logarithm + (log(2) - 1), series)
    result = where(y < STIRLING_FROM, near, far)
    return rarely(is_low, [result], _reflected, x, result)[0]


FUNCTIONS = {each.__name__: each for each in (erfc, lgamma, ndtr, log_ndtr)}
