"""The elementary functions of complex numbers, on their parts.

Infinities, NaNs and the signs of zeros on branch cuts follow C's Annex G, as NumPy's do.
"""

import math
from collections.abc import Callable

from xdsl.ir import SSAValue

from fusec.dialects.dtypes import F32, F64, I32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.complex_arithmetic import Parts, choose, divide, multiply_scalars
from fusec.dialects.graph.lengths import Scaled, hypot, log_hypot
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.sources import Fill

_EXPONENTIALS = {F32: (88, 87), F64: (709, 708)}
"""Where `exp` nears overflow, and how much is then taken off its argument."""
_HYPERBOLICS = {F32: (88, 64), F64: (709, 680)}
"""The same for `sinh` and `cosh`, whose arguments must stay where they are exponentials."""
MOST_FACTORS = 100
"""NumPy multiplies a power out if its exponent is a whole number of less than this size."""


def _call(name: str, x: Tensor, *others: Operand) -> Tensor:
    return x.apply(ew.BY_NAME[name], *others)


def _with_sign(x: Operand, sign: Tensor) -> Tensor:
    return _call("copysign", sign.like(x), sign)


def _vanishes(value: SSAValue, depth: int = 12) -> bool:
    """Returns whether each element is certainly 0 or NaN, as the real part of `1j * x` is."""
    op = beneath_views(value).owner
    if isinstance(op, Fill):
        return op.number == 0
    if not depth or not isinstance(op, ew.Elementwise) or not op.spec.dtype.is_float:
        return False

    def vanishing(*positions: int) -> bool:
        return all(_vanishes(op.operands[n], depth - 1) for n in positions)

    if isinstance(op, ew.Div):
        return vanishing(0)
    if isinstance(op, ew.Mul | ew.Fma):
        return (vanishing(0) or vanishing(1)) and vanishing(*range(2, len(op.operands)))
    if isinstance(op, ew.Add | ew.Sub | ew.Neg | ew.Cast):
        return vanishing(*range(len(op.operands)))
    return isinstance(op, ew.Select) and vanishing(1, 2)


def _in_range(x: Tensor, is_large: Tensor, shift: Operand, size: int) -> tuple[Tensor, Tensor]:
    """Returns a smaller argument where an exponential is large, and the factor that makes up for
    it. A product with a small sine may then be finite, though the exponential alone is not.
    """
    return select(is_large, x - shift, x), select(is_large, x.like(math.exp(size)), 1)


def _direction(z: Parts) -> tuple[Parts, Tensor]:
    """Returns the cosine and sine of the imaginary part, and whether they are undefined beside an
    infinite real part. The cosine is then 1, so that an infinity or a zero survives it.
    """
    is_lost = z.re.apply(ew.IsInf) & ~z.im.apply(ew.IsFinite)
    return Parts(select(is_lost, 1, _call("cos", z.im)), _call("sin", z.im)), is_lost


def exp(z: Parts) -> Parts:
    x, y = z
    if _vanishes(x.value):
        return Parts(_call("cos", y) + x, select(y.equals(0), y, _call("sin", y) + x))
    limit, shift = _EXPONENTIALS[x.dtype]
    reduced, factor = _in_range(x, x > limit, shift, shift)
    direction, is_lost = _direction(z)
    re, im = direction.scaled(factor).scaled(reduced.apply(ew.Exp))
    return Parts(re, select(y.equals(0) | (is_lost & (x < 0)), _with_sign(0, y), im))


def expm1(z: Parts) -> Parts:
    x, y = z
    half = _call("sin", y * 0.5)
    re = _call("expm1", x) * _call("cos", y) - 2 * half * half
    return Parts(re, x.apply(ew.Exp) * _call("sin", y))


def log(z: Parts) -> Parts:
    return Parts(log_hypot(*z), _call("atan2", z.im, z.re))


def sqrt(z: Parts) -> Parts:
    x, y = z
    scaled = Scaled.of(x, y)
    root = ((scaled.length + scaled.x) * 0.5).sqrt() * scaled.by_exponent(lambda n: 2.0 ** (n // 2))
    root = select(scaled.is_infinite, math.inf, root)
    other = select(y.equals(0) & root.equals(0) | y.apply(ew.IsInf), abs(y), abs(y) / (root + root))
    re, im = choose(x < 0, Parts(other, root), Parts(root, other))
    return Parts(re, _with_sign(im, y))


def _hyperbolic(z: Parts) -> tuple[Tensor, Tensor, Parts]:
    """Returns sinh and cosh of the real part, and the direction, scaled to keep them in range."""
    limit, shift = _HYPERBOLICS[z.re.dtype]
    x, factor = _in_range(z.re, abs(z.re) > limit, _with_sign(shift, z.re), shift)
    return _call("sinh", x), _call("cosh", x), _direction(z)[0].scaled(factor)


def sinh(z: Parts) -> Parts:
    (x, y), (odd, even, (cosine, sine)) = z, _hyperbolic(z)
    re = select(x.equals(0) & cosine.apply(ew.IsNan), x, odd * cosine)
    return Parts(re, select(y.equals(0), y, even * sine))


def cosh(z: Parts) -> Parts:
    (x, y), (odd, even, (cosine, sine)) = z, _hyperbolic(z)
    is_real = y.equals(0) | (x.equals(0) & sine.apply(ew.IsNan))
    zero = _with_sign(0, x) * _with_sign(1, y)
    return Parts(even * cosine, select(is_real, zero, odd * sine))


def tanh(z: Parts) -> Parts:
    """Returns `(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y)`, with both sides of that
    fraction multiplied by `4 exp(-2|x|)`, so that neither overflows.
    """
    (x, y), ((cosine, sine), is_lost) = z, _direction(z)
    decay, less_one = (_call(name, abs(x) * -2) for name in ("exp", "expm1"))
    weight = decay * cosine * 4
    denominator = less_one * less_one + weight * cosine
    re = _with_sign(less_one * (decay + 1) / denominator, x)
    im = select(y.equals(0) | is_lost, _with_sign(0, y), weight * sine / denominator)
    return Parts(select(x.equals(0), x, re), im)


def _arc(z: Parts) -> tuple[Parts, Parts, Tensor, Tensor]:
    """Returns what asin and acos share in Kahan's formulas: the roots of `1 - z` and of `1 + z`,
    the imaginary part of asin, and whether z is so large that it alone gives their angles.
    """
    is_infinite = z.either(ew.IsInf)
    is_huge = is_infinite | (abs(z.re) + abs(z.im) > 2.0 ** (100 if z.re.dtype is F32 else 1000))
    x, y = z.scaled(select(is_huge, z.re.like(0.25), 1))
    below, above = sqrt(Parts(1 - x, -y)), sqrt(Parts(1 + x, y))
    height = _call("asinh", abs(below.re * above.im - below.im * above.re))
    height = height + select(is_huge, x.like(math.log(4)), 0)
    return below, above, _with_sign(select(is_infinite, math.inf, height), y), is_huge


def asin(z: Parts) -> Parts:
    below, above, height, is_huge = _arc(z)
    width = select(is_huge, abs(z.im), below.re * above.re - below.im * above.im)
    return Parts(select(z.re.equals(0), z.re, _call("atan2", z.re, width)), height)


def acos(z: Parts) -> Parts:
    below, above, height, is_huge = _arc(z)
    sides = choose(is_huge, Parts(abs(z.im), z.re), Parts(below.re, above.re))
    angle = _call("atan2", *sides) * select(is_huge, z.re.like(1), 2)
    return Parts(select(z.re.equals(0), math.pi / 2, angle), -height)


def acosh(z: Parts) -> Parts:
    angle, height = acos(z)
    return Parts(abs(height), _with_sign(angle, z.im))


def atanh(z: Parts) -> Parts:
    x, y = abs(z.re), z.im
    distance, is_infinite = hypot(1 - x, y), z.either(ew.IsInf)
    # Beside the pole, the ratio would overflow where its fourth root does not.
    is_close = distance < 2.0 ** (-60 if x.dtype is F32 else -500)
    ratio = select(is_close, math.sqrt(2) / distance.sqrt(), x / distance * 4 / distance)
    re = ratio.apply(ew.Log1p) * select(is_close, x.like(1), 0.25)
    re = select(x.equals(0) | distance.equals(math.inf), 0, re)
    width = select(is_infinite, -1, ((1 - x) * (1 + x) - y * y) * 0.5)
    angle = _call("atan2", select(is_infinite, _with_sign(0, y), y), width) * 0.5
    return Parts(_with_sign(re, z.re), select(y.apply(ew.IsNan), y, angle))


def _mirrored(function: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    """Returns `-i f(iz)`. For an odd function, that only swaps the parts before and after."""
    return lambda z: function(z.swapped).swapped


def by_squaring(a: Parts, count: int) -> Parts:
    total = a.like(1)
    for bit in range(count.bit_length()):
        a = multiply_scalars(a, a) if bit else a
        total = multiply_scalars(total, a) if count >> bit & 1 else total
    return total


def _whole_power(a: Parts, count: int) -> Parts:
    if count in (1, 2, 3):
        return a if count == 1 else multiply_scalars(a, _whole_power(a, count - 1))
    total = by_squaring(a, abs(count))
    return divide(a.like(1), total) if count < 0 else total


def _any_whole_power(a: Parts, exponent: Tensor) -> Parts:
    """Returns what `_whole_power` does, for an exponent that only the run knows."""
    count, total, square = abs(exponent).apply(ew.Minimum, MOST_FACTORS).cast(I32), a.like(1), a
    for bit in range(MOST_FACTORS.bit_length()):
        square = multiply_scalars(square, square) if bit else square
        total = choose((count & 1 << bit) > 0, multiply_scalars(total, square), total)
    for small in (1, 2, 3):
        total = choose(exponent.equals(small), _whole_power(a, small), total)
    return choose(exponent < 0, divide(a.like(1), total), total)


def power(a: Parts, b: Parts, known: complex | None = None) -> Parts:
    """Returns `a ** b`. If b is a constant, then `known` is its value."""
    if (
        known is not None
        and known.imag == 0
        and known.real in range(1 - MOST_FACTORS, MOST_FACTORS)
    ):
        y = _whole_power(a, int(known.real))
    else:
        y = exp(multiply_scalars(b, log(a)))
    if known is None:
        is_whole = b.im.equals(0) & b.re.equals(b.re.apply(ew.Trunc)) & (abs(b.re) < MOST_FACTORS)
        y = choose(is_whole, _any_whole_power(a, b.re), y)
    of_zero = select(b.re > 0, a.re.like(0), math.nan)
    return choose(b.is_zero, a.like(1), choose(a.is_zero, Parts(of_zero, of_zero), y))


FUNCTIONS: dict[str, Callable[[Parts], Parts]] = {
    **{f.__name__: f for f in (exp, expm1, log, sqrt, sinh, cosh, tanh, asin, acos, acosh, atanh)},
    "exp2": lambda z: exp(z.scaled(math.log(2))),
    "log2": lambda z: log(z).scaled(1 / math.log(2)),
    "log10": lambda z: log(z).scaled(1 / math.log(10)),
    "log1p": lambda z: log(Parts(z.re + 1, z.im)),
    "sin": _mirrored(sinh),
    "cos": lambda z: cosh(Parts(-z.im, z.re)),
    "tan": _mirrored(tanh),
    "asinh": _mirrored(asin),
    "atan": _mirrored(atanh),
}
"""The functions of one operand, by the names of their ops."""
