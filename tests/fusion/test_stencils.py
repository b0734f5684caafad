"""A stencil is computed within the one that reads it, if their copies share enough loads."""

import numpy as np
import pytest
from support import assert_same

import fusec
from fusec.targets.cpu.description import scheduling_for
from fusec.targets.cpu.processors import ZEN5


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def twice(u):
    return laplacian(laplacian(u))


def blur(u):
    rows = sum(u[:, n : n - 6] * (n + 3) for n in range(5))
    return sum(rows[n : n - 6] * (n + 3) for n in range(5))


def with_two_readers(u):
    once = laplacian(u)
    return laplacian(once), once[::2].max(1)


@pytest.mark.parametrize(
    ("function", "side", "is_inlined"),
    [
        (twice, 1500, True),
        (twice, 200, False),
        (blur, 1500, False),
        (with_two_readers, 1500, False),
    ],
)
def test_only_a_large_stencil_with_shared_loads_is_inlined(function, side, is_inlined):
    u = np.random.default_rng(0).random((side, side), np.float32)
    with scheduling_for(ZEN5):
        jitted = fusec.jit(function)
        assert (len(jitted.explain(u).launches) == 1) == is_inlined
        assert_same(jitted(u), function(u))
