"""What the random graphs share: seeded steps that can be left out, and arrays in any layout."""

import math
import random
from contextlib import contextmanager
from typing import NamedTuple

import ml_dtypes
import numpy as np

POLICIES = "profit", "profit", "profit", "all", "all", "none"
SPECIALS = [np.nan, np.inf, -np.inf, -0.0, 0.0]
MOST_STEPS = 16


class Cuts(NamedTuple):
    """The ways in which a failing graph has been shrunk from what its seed would draw."""

    skipped: tuple[int, ...] = ()
    longest: int = 1 << 30
    is_dense: bool = False


UNCUT = Cuts()


class Drawing:
    """The base of the generators. Each step has its own seed, so dropping one changes no other."""

    def __init__(self, seed, cuts):
        self.seed, self.cuts = seed, cuts
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.policy = self.pick(POLICIES)

    def chance(self, probability):
        return self.random.random() < probability

    def length(self, choices):
        return min(self.pick(choices), self.cuts.longest)

    def steps(self, count):
        """Yields whether each step is taken, after seeding it."""
        for step in range(count):
            self.random.seed(f"{self.seed} {step}")
            yield step not in self.cuts.skipped
        self.random.seed(f"{self.seed} end")

    def recent(self, values):
        """Picks mostly one of the last three, so that graphs are deep and still have diamonds."""
        return self.pick(values[-3:] if self.chance(0.7) else values)

    def shape(self, sizes, ranks, most_elements):
        while True:
            shape = [self.pick(sizes) for _ in range(self.pick(ranks))]
            fits = math.prod(max(n, 1) for n in shape) <= most_elements
            if fits and (0 not in shape or self.chance(0.4)):
                return tuple(min(n, self.cuts.longest) for n in shape)

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.2) else n for n in shape[self.random.randrange(2) :])

    def plain_array(self, shape, dtype, number):
        """Returns small whole numbers for argument `number`."""
        rng = np.random.default_rng([self.seed, number])
        return np.asarray(rng.integers(-4, 5, shape)).astype(dtype)

    def array(self, shape, dtype, number):
        """Returns an argument. Some have a few special values, and some their type's extremes."""
        x, rng = self.plain_array(shape, dtype, number), np.random.default_rng([number, self.seed])
        has_specials, has_extremes = rng.random() < 0.3, rng.random() < 0.2
        if x.size and is_float(x) and has_specials:
            x.flat[rng.integers(x.size, size=3)] = rng.choice(SPECIALS, 3)
        if x.size and x.dtype != bool and has_extremes:
            info = ml_dtypes.finfo(x.dtype) if is_float(x) else np.iinfo(x.dtype)
            for extreme in (info.min, info.max, getattr(info, "smallest_subnormal", 1)):
                x.flat[rng.integers(x.size)] = extreme
        return x

    def laid_out(self, x, number):
        """Returns the same values with axes in any order, and with gaps, steps or repeats."""
        if self.cuts.is_dense:
            return x
        layout = random.Random(f"{self.seed} layout {number}")
        choices = [1] * 12 + [2, -1, -1] + [7, -3] * (x.ndim < 4)
        steps = [layout.choice(choices) for _ in x.shape]
        gaps = [layout.choice([0, 0, 0, 0, 3]) for _ in x.shape]
        order = layout.sample(range(x.ndim), x.ndim) if layout.random() < 0.3 else range(x.ndim)
        full = np.zeros([x.shape[a] * abs(steps[a]) + gaps[a] for a in order], x.dtype)
        full = full.transpose(np.argsort(order))
        copy = full[(*(slice(None, None, step) for step in steps), ...)]
        copy = copy[(*map(slice, x.shape), ...)]
        copy[...] = x
        return copy


listeners = []
"""The functions that are told what is about to run, in case that ends the process."""


@contextmanager
def described(description):
    for listener in listeners:
        listener(description)
    try:
        yield
    except Exception as error:
        error.add_note(description)
        raise


def is_float(x):
    return x.dtype.kind == "f" or x.dtype == ml_dtypes.bfloat16


def sums_exactly(x):
    """Returns whether every sum of the elements is exact, and so the same in any order."""
    if not is_float(x):
        return True
    wide = np.asarray(x, np.float64)
    finite = wide[np.isfinite(wide)]
    limit = 2.0 ** ml_dtypes.finfo(x.dtype.type).nmant
    return np.all(finite % 0.25 == 0) and 4 * np.abs(finite).sum() < limit


def casts_exactly(x, dtype):
    """Returns whether the cast is defined. A float out of range may become any integer."""
    return not (is_float(x) and "int" in dtype) or np.all((x >= 0) & (x < 100))


def assert_identical(actual, expected, signs_of_zeros=True):
    assert type(actual) is type(expected)
    assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
    if expected.dtype.kind == "c":
        assert_identical(actual.real, expected.real, signs_of_zeros)
        return assert_identical(actual.imag, expected.imag, signs_of_zeros)
    if is_float(expected):
        actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
        is_zero = (expected == 0) & signs_of_zeros
        np.testing.assert_array_equal(np.signbit(actual)[is_zero], np.signbit(expected)[is_zero])
    np.testing.assert_array_equal(actual, expected)
