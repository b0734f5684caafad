"""Running error analysis: a value in extended precision, and how far off a rounded one may be.

Each operation carries its operands' radii forward and adds one rounding of its own, so the bound
follows from the formula alone. It is tight where nothing cancels, and widens where something does.
"""

import math

import ml_dtypes
import numpy as np


def _exact(value):
    return np.asarray(value, np.float64).astype(np.longdouble)


class Ball:
    """The numbers within `radius` of `middle`, which is computed in `dtype`."""

    __array_ufunc__ = None

    def __init__(self, middle, radius, dtype):
        """Adds one rounding. That is a whole epsilon, as the middle may have been rounded too."""
        info, self.middle, self.dtype = ml_dtypes.finfo(dtype), middle, dtype
        radius = radius + float(info.eps) * (abs(middle) + radius) + float(info.smallest_subnormal)
        self.radius = np.where(np.isfinite(middle), radius, 0)

    @classmethod
    def of(cls, value, dtype):
        return cls(_exact(value), 0, dtype)

    def to(self, dtype):
        return Ball(self.middle, self.radius, dtype)

    def _like(self, other):
        return other if isinstance(other, Ball) else Ball.of(other, self.dtype)

    def __add__(self, other):
        other = self._like(other)
        return Ball(self.middle + other.middle, self.radius + other.radius, self.dtype)

    def __sub__(self, other):
        other = self._like(other)
        return Ball(self.middle - other.middle, self.radius + other.radius, self.dtype)

    def __rsub__(self, other):
        return self._like(other) - self

    def __mul__(self, other):
        other = self._like(other)
        radius = self.radius * (abs(other.middle) + other.radius) + other.radius * abs(self.middle)
        return Ball(self.middle * other.middle, radius, self.dtype)

    def __truediv__(self, other):
        other = self._like(other)
        quotient, least = self.middle / other.middle, abs(other.middle) - other.radius
        radius = np.where(least > 0, (self.radius + abs(quotient) * other.radius) / least, np.inf)
        return Ball(quotient, radius, self.dtype)

    def __rtruediv__(self, other):
        return self._like(other) / self

    def __pow__(self, count):
        """Returns the power, given that `pow` is within 4 ulp."""
        power = self.middle**count
        radius = (self.middle + self.radius) ** count - power
        return Ball(power, radius + 4 * float(np.finfo(self.dtype).eps) * power, self.dtype)

    def sqrt(self):
        root = np.sqrt(self.middle)
        return Ball(root, np.fmin(self.radius / root, np.sqrt(self.radius)), self.dtype)

    def sum(self):
        """Returns the sum, with twice the roundings that NumPy's pairwise sum gives an element."""
        depth = min(self.middle.size, 16 + math.log2(self.middle.size or 1))
        error = depth * float(np.finfo(self.dtype).eps) * (abs(self.middle) + self.radius).sum()
        return Ball(self.middle.sum(), self.radius.sum() + error, self.dtype)

    def assert_holds(self, actual, name):
        """Checks that the ball holds `actual`. One that passes the largest float holds inf."""
        largest, actual = float(ml_dtypes.finfo(self.dtype).max), _exact(actual)
        assert actual.shape == self.middle.shape, name
        holds = (abs(actual - self.middle) <= self.radius) | (actual == self.middle)
        holds |= np.isnan(actual) & np.isnan(self.middle)
        holds |= np.isinf(actual) & (np.sign(actual) * self.middle + self.radius >= largest)
        if not holds.all():
            at = tuple(map(int, np.argwhere(~holds)[0]))
            wanted = f"{self.middle[at]} +- {self.radius[at]:.1e}"
            raise AssertionError(f"{name}{list(at)} is {actual[at]}, not {wanted}")
