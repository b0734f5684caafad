"""Draws random NumPy programs on complex numbers, as `random_programs.py` does on real ones.

Products and sums are drawn only where they are exact, so results are compared bit for bit.
"""

from functools import partial

import numpy as np
import random_programs
from drawing import sums_exactly

DTYPES = ["complex128", "complex64"] * 3 + ["float32", "float64", "int16"]
UNARY = [
    *("-{}", "{}.conj()", "{}.real", "{}.imag", "{} * 1j", "{} + 2j", "{} / 2j", "{} * scale"),
    *("{}.copy()", "np.isnan({})", "np.isfinite({})", "{} == 0", "np.rint({})", "np.tril({})"),
    *("np.zeros_like({})", "np.full_like({}, 3)", "np.ascontiguousarray({})", "np.diff({})"),
    *("{}.astype('complex64')", "{}.astype('complex128')", "{}.astype(bool)", "{} + count"),
]
BINARY = [
    "{} + {}",
    "{} - {}",
    "{} != {}",
    "{}.real + 1j * {}.imag",
    "np.where({1}.real > 0, {0}, 1j)",
]
PRODUCTS = ["{} * {}", "{0} ** 2 + {1}", "{} @ {}.T + 0", "np.vdot({}, {}) + 0", "{}.T @ {} + 0"]


def is_plain(x):
    """Returns whether products of such elements are exact, and sums of many of those."""
    parts = np.stack([x.real, x.imag]).astype(np.float32)
    return np.isfinite(parts).all() and sums_exactly(parts) and sums_exactly(8 * parts**2)


class Program(random_programs.Program):
    dtypes = DTYPES

    def array(self, shape, dtype, number):
        if "complex" not in dtype:
            return super().array(shape, dtype, number)
        z = np.empty(shape, dtype)
        z.real, z.imag = (
            super(Program, self).array(shape, z.real.dtype, number + n) for n in (0, 9)
        )
        return z

    def scope_of(self, arguments):
        return super().scope_of(arguments) | {"is_plain": is_plain}

    def key(self, x):
        return super().key(x).replace("x0 >", "x0.real >")

    def unary(self, name, x):
        formula = self.pick(UNARY)
        return (x.ndim > 1 or "tril" not in formula) and formula.format(name)

    def binary(self, name, x):
        other, y = self.operand()
        return self.fits(x, y) and self.pick(BINARY).format(name, other)

    def reduce(self, name, x):
        sums = f"np.sum({name}, {self.axes(x)})", f"np.cumsum({name}, {self.axis(x)})"
        return self.holds(f"is_plain({name})") and self.pick(sums)

    def mutate(self, name, x):
        if not isinstance(x, np.ndarray) or x.dtype.kind != "c":
            return None
        (other, _), key = self.operand(), self.key(x)
        value = self.pick([other, f"{other}[{key}]", "2j", f"{name}[{self.key(x)}].copy()"])
        part = self.pick(["real", "imag"])
        return self.pick(
            [
                *[f"{name}[{key}] {self.pick(['', '+', '-'])}= {value}"] * 3,
                f"{name}[{key}] *= 2j",
                f"{name}.{part} = np.real({value})",
                f"{name}.{part}[{key}] += 1",
                f"{name}[{name}.{part} > 1] = 1j",
                f"{name}[[0, -1]] = 1j",
                f"np.add.at({name}, [0, -1, 0], np.{x.dtype.name}(1j))",
            ]
        )

    def other(self, name, x):
        other, y = self.operand()
        if self.chance(0.3):
            return x.ndim and f"np.take({name}, [0, -1, 0], {self.axis(x)})"
        is_exact = self.holds(f"is_plain({name})") and self.holds(f"is_plain({other})")
        is_small = x.size * y.size <= 2000 * self.most_elements and self.fits(x, y)
        return is_exact and is_small and self.pick(PRODUCTS).format(name, other)

    def draw_inexact(self):
        return []


check = partial(random_programs.check, kind=Program)
