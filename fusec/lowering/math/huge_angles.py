"""Payne and Hanek's reduction, for angles too large to subtract multiples of pi from.

An angle is m 2^e with a whole m. Of 2^e/(2 pi) only the fraction matters, and its product with m,
in wrapping fixed-point arithmetic, is the fraction of a turn.
"""

from fusec.dialects.dtypes import F32, F64, I64, U64
from fusec.dialects.scalar import Scalar, where
from fusec.lowering.math.coefficients import HALF_PI, TURNS_PER_RADIAN
from fusec.lowering.math.floats import bias, by_width, fraction_bits, unsigned_bits


def _window(start: Scalar, last_start: int, count: int) -> list[Scalar]:
    """Returns words of 1/(2 pi), from `start` - 64 bits after the point, by a barrel shifter."""
    last_word = last_start // 64
    words = [start.like(word) for word in (0, *TURNS_PER_RADIAN)[: last_word + count + 1]]
    for step in (1 << place for place in reversed(range(last_word.bit_length()))):
        skip = (start & 64 * step).differs(0)
        words = [
            where(skip, words[at + step], word) if at + step < len(words) else word
            for at, word in enumerate(words[: count + step])
        ]
    left = start & 63
    right = 63 - left
    return [(words[at] << left) | (words[at + 1] >> 1 >> right) for at in range(count)]


def _high_product(a: Scalar, b: Scalar) -> Scalar:
    """Returns the upper 64 bits of a*b."""
    mask = a.like(0xFFFFFFFF)
    a_high, a_low, b_high, b_low = a >> 32, a & mask, b >> 32, b & mask
    middle = a_high * b_low + ((a_low * b_low) >> 32)
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & mask)) >> 32)


def _turns(x: Scalar) -> tuple[Scalar, Scalar | None]:
    """Returns the fraction of |x|/(2 pi): 64 bits, and for float64 the next 64 too."""
    places = fraction_bits(x)
    bits = unsigned_bits(abs(x)).cast(U64)
    whole = (bits & (1 << places) - 1) | 1 << places
    start = (bits >> places) + (64 - bias(x) - places)
    words = _window(start, bias(x) + 64 - places, by_width(x, 2, 3))
    if x.dtype is F32:
        return whole * words[0] + ((whole * (words[1] >> 32)) >> 32), None
    partial = whole * words[1]
    low = partial + _high_product(whole, words[2])
    return whole * words[0] + _high_product(whole, words[1]) + (low < partial).cast(U64), low


def _radians(high: Scalar, low: Scalar | None, unit: float) -> Scalar:
    """Returns the signed fixed-point number `high`.`low`, times `unit` pi/2, as a float64."""
    first, second = (part * unit for part in HALF_PI[F64][:2])
    if low is None:
        return high.bitcast(I64).cast(F64) * first
    # The three pieces convert exactly, as any of them may be all that survives cancellation.
    top = (high & -2048).bitcast(I64).cast(F64)
    middle = (((high & 2047) << 42) | (low >> 22)).cast(F64) * 2.0**-42
    total = top + middle
    rest = (low & (1 << 22) - 1).cast(F64).fma(2.0**-64, (top - total) + middle)
    return total.fma(first, total.fma(second, rest * first))


def reduce(x: Scalar, sector_bits: int, quarters: int) -> tuple[Scalar, Scalar]:
    """Returns r and n with x + `quarters` pi/2 = r + n 2 pi/2^`sector_bits`, modulo 2 pi."""
    high, low = _turns(x)
    negative = x < 0.0
    high = high + where(negative, high.like(-quarters << 62), quarters << 62)
    sector = (high + (1 << 63 - sector_bits)) >> 64 - sector_bits
    high = high << sector_bits
    if low is not None:
        high, low = high | (low >> 64 - sector_bits), low << sector_bits
    r = _radians(high, low, 2.0 ** (2 - sector_bits - 64)).cast(x.dtype)
    sector = where(negative, -sector, sector).cast(unsigned_bits(x).dtype)
    return where(negative, -r, r), sector
