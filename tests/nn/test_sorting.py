"""`graph.sort`, whose network has a different shape at each length."""

import numpy as np
import pytest

import fusec


def sorting(shape, **options):
    sizes = "x".join("?" if isinstance(n, str) else str(n) for n in shape)
    names = ", ".join(n for n in shape if isinstance(n, str))
    rows = f"tensor<{sizes}xf64{f', #graph.dims<{names}>' if names else ''}>"
    text = f"""func.func @main(%x: {rows}) -> {rows} {{
      %sorted = graph.sort %x
      func.return %sorted : {rows}
    }}"""
    return fusec.compile(text, **options)


def check(function, x):
    given = x.copy()
    np.testing.assert_array_equal(function(x), np.sort(given)[..., ::-1], strict=True)
    np.testing.assert_array_equal(x, given)


@pytest.mark.parametrize("target", ["cpu", "numba"])
def test_rows_of_every_length(normal, target):
    """The longest rows span several tiles, and are cut into pieces where they are few."""
    function = sorting(["R", "N"], target=target)
    near_powers = [(1 << bits) + step for bits in range(8, 17) for step in (-1, 0, 1)]
    for length in (*range(140), *near_powers, 3000, 12_345, 50_257):
        for rows in (1, 3, 9) if length < 1 << 15 else (1, 2):
            check(function, np.abs(normal(rows, length)).astype(np.float64))
    check(function, np.arange(70_000.0).reshape(2, -1))
    check(function, np.arange(70_000.0).reshape(-1, 2).T % 3)


def test_short_rows_on_each_target(normal, target):
    function = sorting([2, "N"], target=target)
    for length in (1, 2, 3, 8, 9, 37):
        check(function, np.abs(normal(2, length)).astype(np.float64))


@pytest.mark.parametrize("shape", [(1,), (2, 3, 5), (4, 27), (64,), (2, 0), (40_000,)])
def test_rows_of_a_fixed_length(normal, shape):
    check(sorting(shape), np.abs(normal(*shape)).astype(np.float64))


def test_a_sort_in_a_loop_leaves_its_invariant_operand_alone():
    function = fusec.compile("""func.func @main(%x: tensor<9xf64>)
        -> (tensor<9xf64>, tensor<9xf64>) {
      %rows = graph.copy %x {order = [0]}
      %low = arith.constant 0 : i64
      %step = arith.constant 1 : i64
      %high = arith.constant 2 : i64
      %sum = scf.for %i = %low to %high step %step iter_args(%y = %x) -> (tensor<9xf64>) : i64 {
        %sorted = graph.sort %rows
        %next = graph.add %y, %sorted
        scf.yield %next : tensor<9xf64>
      }
      func.return %sum, %rows : tensor<9xf64>, tensor<9xf64>
    }""")
    x = np.arange(9.0)
    total, rows = function(x)
    np.testing.assert_array_equal(total, x + 2 * x[::-1])
    np.testing.assert_array_equal(rows, x)
