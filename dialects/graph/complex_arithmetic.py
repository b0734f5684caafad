"""Complex arithmetic on real and imaginary parts, rounded step by step as NumPy's is."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.complex import Complex, Imag, Real
from fusec.dialects.graph.lengths import hypot
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.sources import Fill


class Parts(NamedTuple):
    """The two parts of a complex tensor, which need only broadcast to its shape."""

    re: Tensor
    im: Tensor

    @classmethod
    def of(cls, z: Tensor) -> Parts:
        """Returns a tensor's parts. A real one's imaginary part is a zero of rank 0."""
        if isinstance(op := z.value.owner, ew.Cast) and not op.operand_specs[0].dtype.is_complex:
            z = Tensor(z.builder, op.operands[0]).cast(z.dtype.real)
        return cls(z.apply(Real), z.apply(Imag)) if z.dtype.is_complex else cls(z, z.like(0))

    def joined(self) -> Tensor:
        return self.re.apply(Complex, self.im)

    def like(self, re: Operand, im: Operand = 0) -> Parts:
        return Parts(self.re.like(re), self.re.like(im))

    def scaled(self, factor: Operand) -> Parts:
        return Parts(self.re * factor, self.im * factor)

    @property
    def swapped(self) -> Parts:
        return Parts(self.im, self.re)

    @property
    def conjugate(self) -> Parts:
        return Parts(self.re, -self.im)

    @property
    def is_zero(self) -> Tensor:
        return self.re.equals(0) & self.im.equals(0)

    def either(self, test: type[ew.Ufunc]) -> Tensor:
        return self.re.apply(test) | self.im.apply(test)


def choose(condition: Tensor, if_true: Parts, if_false: Parts) -> Parts:
    return Parts(*(select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)))


def multiply(a: Parts, b: Parts) -> Parts:
    """Returns the product as NumPy's vector loops round it, with one multiply-add for each part."""
    return Parts(a.re.apply(ew.Fma, b.re, -(a.im * b.im)), a.re.apply(ew.Fma, b.im, a.im * b.re))


def multiply_scalars(a: Parts, b: Parts) -> Parts:
    """Returns the product as Python's and NumPy's scalars round it: each term by itself."""
    return Parts(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _by_size(b: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """Returns whether a divisor's real part is the larger, the smaller over the larger, and the
    squared length over the larger. These are the steps of Smith's method, in which none overflows.
    """
    is_flat = abs(b.re).apply(ew.GreaterEqual, abs(b.im))
    larger, smaller = choose(is_flat, b, b.swapped)
    ratio = smaller / larger
    return is_flat, ratio, larger + smaller * ratio


def fraction(a: Parts, b: Parts) -> tuple[Parts, Tensor]:
    """Returns `a / b` as a numerator and a real denominator, unless b is 0."""
    if isinstance(op := beneath_views(b.im.value).owner, Fill) and op.number == 0:
        # The same steps for a real divisor, which show that an imaginary number stays one.
        ratio = b.im * b.re.like(1).apply(ew.BY_NAME["copysign"], b.re)
        return Parts(a.re + a.im * ratio, a.im - a.re * ratio), b.re
    is_flat, ratio, denominator = _by_size(b)
    p, q = select(is_flat, 1, ratio), select(is_flat, ratio, 1)
    return Parts(a.re * p + a.im * q, a.im * p - a.re * q), denominator


def divide(a: Parts, b: Parts) -> Parts:
    numerator, denominator = fraction(a, b)
    is_zero = b.is_zero
    return choose(is_zero, a, numerator).scaled(1 / select(is_zero, 0, denominator))


def reciprocal(z: Parts) -> Parts:
    """Returns NumPy's `reciprocal`, which differs from `1 / z` at 0 and in its rounding."""
    is_flat, ratio, denominator = _by_size(z)
    return Parts(select(is_flat, 1, ratio) / denominator, -select(is_flat, ratio, 1) / denominator)


def sign(z: Parts) -> Parts:
    """Returns `z / abs(z)`, or 0. With one infinite part, that is the direction of its axis."""
    length, is_along = hypot(*z), z.re.apply(ew.IsInf)
    ones = Parts(*(select(x > 0, x.like(1), -1) for x in z))
    axis = choose(is_along, z.like(ones.re), z.like(0, ones.im))
    axis = choose(is_along & z.im.apply(ew.IsInf), z.like(math.nan, math.nan), axis)
    unit = choose(length.equals(0), z.like(0), Parts(z.re / length, z.im / length))
    return choose(length.equals(math.inf), axis, unit)
