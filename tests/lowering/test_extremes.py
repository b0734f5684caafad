"""Maxima and their positions in long rows, wherever ties and NaN lie."""

from itertools import product

import numpy as np
import pytest
from support import assert_same

import fusec

pytestmark = pytest.mark.usefixtures("vector_bits")


def extremes(x):
    return x.max(-1), x.argmax(-1), x.min(-1), x.argmin(-1), x.argmax()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_the_first_of_two_wins(dtype):
    jitted, random = fusec.jit(extremes), np.random.default_rng(0)
    marks = [(5, 5), (-5, -5)] + [(np.nan, np.nan), (5, np.nan)] * (dtype is not np.int16)
    for length in (300, 8192, 8255, 20_011):
        edges = [0, length // 64 - 1, length // 64, length - 65, length - 64, length - 1]
        x = random.integers(-2, 3, (len(edges) ** 2 * len(marks), length)).astype(dtype)
        for row, (first, second, mark) in zip(x, product(edges, edges, marks), strict=True):
            row[[first, second]] = mark
        for found, expected in zip(jitted(x), extremes(x), strict=True):
            assert_same(found, expected)


def test_a_scan_for_maxima_keeps_nan():
    x = np.random.default_rng(0).standard_normal(1001)
    x[700] = np.nan
    assert_same(fusec.jit(lambda x: np.maximum.accumulate(x))(x), np.maximum.accumulate(x))
