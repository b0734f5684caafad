"""Reductions and scans that share a scatter's loop, which runs one step at a time."""

import numpy as np
import pytest
from support import assert_close, assert_same

import fusec

TOTALS = {
    "sum": ("graph.sum %y {axes = [0]}", lambda y: y.sum(0, y.dtype)),
    "max": ("graph.max %y {axes = [0]}", lambda y: y.max(0)),
    "scan": ("graph.cumsum %y {axis = 0}", lambda y: y.cumsum(0, y.dtype)),
}


def program(total, rows, columns, dtype):
    whole, sums = f"tensor<{rows}x{columns}x{dtype}>", f"tensor<{rows}x{columns}x{dtype}>"
    result = whole if total == "scan" else f"tensor<{columns}x{dtype}>"
    return f"""
    func.func @main(%x: {whole}, %at: tensor<{rows}xi64>) -> ({result}, {sums}) {{
      %y = graph.abs %x
      %total = {TOTALS[total][0]}
      %sums = graph.scatter_add %y, %at {{length = {rows}}}
      %z = graph.sub %y, %sums
      func.return %total, %z : {result}, {sums}
    }}"""


@pytest.mark.parametrize("shape", [(3, 1), (8, 3), (9, 1), (70, 2), (5, 40), (300, 19)])
@pytest.mark.parametrize("total", TOTALS)
def test_a_total_is_carried_from_step_to_step(total, shape, target):
    random = np.random.default_rng(shape)
    x, at = random.integers(1, 99, shape, np.int32), random.integers(0, 3, shape[0])
    np.add.at(sums := np.zeros_like(x), at, x)
    assert_same(
        fusec.compile(program(total, *shape, "i32"))(x, at), (TOTALS[total][1](x), x - sums)
    )


def test_a_long_float_sum_stays_accurate():
    x = np.full((100_000, 1), 0.1, np.float32)
    total, _ = fusec.compile(program("sum", *x.shape, "f32"))(x, np.arange(len(x)))
    assert_close(total, x.sum(0, np.float64), 2e-7)
