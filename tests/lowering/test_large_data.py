"""Kernels take another path when their data misses the caches: prefetches, streamed stores."""

import numpy as np
import pytest
from support import assert_same

import fusec

PROGRAMS = {
    "flat": lambda x: x * 2,
    "rows": lambda x: x - x.max(-1, keepdims=True),
    "columns": lambda x: (x + 1, (x + 1).max(0)),
    "kept and returned": lambda x: (y := x * x - x[::-1], y - y.min(-1, keepdims=True)),
    "shifted": lambda x: np.roll(x, 3, 1) + np.pad(x, ((1, 0), (0, 2)))[:-1, 2:],
    "transposed": lambda x: np.ascontiguousarray(x.T),
    "narrow": lambda x: (x > 0, x.astype(np.float16), x.astype(np.float64)),
    "interleaved": lambda x: np.stack([x, -x], -1),
}


SHAPES = [(4099, 1031), (70_001, 64), (3, 1_500_007)]
CASES = [
    (name, shape, 128 << (first + second) % 3)
    for first, name in enumerate(PROGRAMS)
    for second, shape in enumerate(SHAPES)
]
"""Each program and each shape meets every width of vector."""


@pytest.mark.parametrize(("name", "shape", "vector_bits"), CASES, indirect=["vector_bits"])
def test_large(name, shape, vector_bits):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_same(fusec.jit(PROGRAMS[name])(x), PROGRAMS[name](x))
