"""The lengths of vectors in the plane, whose squares neither overflow nor underflow."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fusec.dialects.dtypes import F32, F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select

_EXPONENTS = {F32: (60, -70, -40, 90), F64: (500, -600, -400, 600)}
"""The size above which a vector is scaled, and its scale. Then the same for a small one."""


class Scaled(NamedTuple):
    """A vector's magnitudes, times an even power of two that keeps their squares in range."""

    x: Tensor
    y: Tensor
    is_large: Tensor
    is_small: Tensor
    is_infinite: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "Scaled":
        x, y, (large, down, small, up) = abs(x), abs(y), (2.0**n for n in _EXPONENTS[x.dtype])
        is_large, is_small = (total := x + y) > large, total < small
        scale = select(is_large, down, select(is_small, x.like(up), 1))
        return cls(
            x * scale, y * scale, is_large, is_small, x.equals(math.inf) | y.equals(math.inf)
        )

    def by_exponent(self, function: Callable[[int], float]) -> Tensor:
        """Returns a function of the exponent of the power of two that undoes the scale."""
        _, down, _, up = _EXPONENTS[self.x.dtype]
        otherwise = select(self.is_small, self.x.like(function(-up)), function(0))
        return select(self.is_large, function(-down), otherwise)

    @property
    def length(self) -> Tensor:
        return self.x.apply(ew.Fma, self.x, self.y * self.y).sqrt()


def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Returns C's `hypot`, which is infinite if either operand is, even beside a NaN."""
    scaled = Scaled.of(x.widen(), y.widen())
    length = scaled.length * scaled.by_exponent(lambda n: 2.0**n)
    return select(scaled.is_infinite, math.inf, length).cast(x.dtype)


def log_hypot(x: Tensor, y: Tensor) -> Tensor:
    """Returns `log(hypot(x, y))`. Near 1, what the sum of squares loses to rounding counts too."""
    scaled = Scaled.of(x, y)
    a, b = scaled.x.apply(ew.Maximum, scaled.y), scaled.x.apply(ew.Minimum, scaled.y)
    total = (first := a * a) + (second := b * b)
    lost = (first - total + second) + (a.apply(ew.Fma, a, -first) + b.apply(ew.Fma, b, -second))
    logarithm = (total.apply(ew.Log) + select(total > 0, lost / total, 0)) * 0.5
    return select(
        scaled.is_infinite, math.inf, logarithm + scaled.by_exponent(lambda n: n * math.log(2))
    )
