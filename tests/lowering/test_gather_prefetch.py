"""Gathers of rows from a table that is large enough for later rows to be prefetched."""

import numpy as np
import pytest
from support import assert_same

import fusec


@pytest.mark.parametrize("step", [1, -3])
def test_rows_and_sums_of_rows(step):
    def look_up(table, words):
        return table[words], table[words].sum(1, np.int32)

    random, function = np.random.default_rng(0), fusec.jit(look_up)
    table = random.integers(99, size=(9001, 75), dtype=np.int32)
    for count in (301, 2):
        words = random.integers(-9001, 9001, (count * abs(step), 5))[::step]
        assert_same(function(table, words), look_up(table, words))
