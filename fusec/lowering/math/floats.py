"""What the math functions share: the layout of a float, and arithmetic that exploits it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import F32, I32, I64, U32, U64
from fusec.dialects.scalar import Scalar, ScalarBuilder, where
from fusec.lowering.lanes import reduce_lanes
from fusec.lowering.register import Register

T = TypeVar("T")


def by_width(x: Scalar, single: T, double: T) -> T:
    return single if x.dtype is F32 else double


def fraction_bits(x: Scalar) -> int:
    return by_width(x, 23, 52)


def bias(x: Scalar) -> int:
    return by_width(x, 127, 1023)


def signed_bits(x: Scalar) -> Scalar:
    return x.bitcast(by_width(x, I32, I64))


def unsigned_bits(x: Scalar) -> Scalar:
    return x.bitcast(by_width(x, U32, U64))


def bits_of(number: float, like: Scalar) -> int:
    return int(np.array(number, like.dtype.numpy).view(f"i{like.dtype.bits // 8}"))


def rounder(x: Scalar) -> float:
    """Returns the constant whose addition rounds to an integer, left in the sum's lowest bits."""
    return 1.5 * (1 << fraction_bits(x))


def as_exponent(bits: Scalar, like: Scalar) -> Scalar:
    """Returns the power of two whose biased exponent is in the lowest bits."""
    return (bits << fraction_bits(like)).bitcast(like.dtype)


def at_least(x: Scalar, low: float) -> Scalar:
    """Clamps x from below in one instruction, which keeps NaN."""
    bound = x.like(low)
    return where(x < bound, bound, x)


def at_most(x: Scalar, high: float) -> Scalar:
    """Clamps x from above in one instruction, which keeps NaN."""
    bound = x.like(high)
    return where(x > bound, bound, x)


def with_sign(magnitude: Scalar, sign: Scalar) -> Scalar:
    return magnitude.apply("math.copysign", sign)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluates a polynomial by Horner's rule. The coefficients come lowest degree first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def odd_polynomial(x: Scalar, square: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Returns x + x^3 P(x^2). Adding 0 to the cube keeps the sign of a zero x where P(0) < 0."""
    return x.fma(square, 0.0).fma(polynomial(square, coefficients), x)


def rarely(
    condition: Scalar,
    usual: Sequence[Scalar],
    exact: Callable[..., Sequence[Scalar]],
    *operands: Scalar,
) -> list[Scalar]:
    """Returns `exact(*operands)` where the condition holds, else `usual`.

    The slow path is behind a branch, which most vectors skip.
    """
    builder, cells = condition.builder, [Register(value) for value in usual]
    branch = builder.insert(loop.If.make([reduce_lanes(condition, reducers.OR).value]))
    rare = ScalarBuilder(branch.body)
    rare.location = builder.location
    replacements = exact(*(rare.wrap(x.value, x.dtype) for x in operands))
    for cell, new, old in zip(cells, replacements, usual, strict=True):
        cell.set(where(rare.wrap(condition.value), new, old))
    return [cell.get(builder) for cell in cells]
