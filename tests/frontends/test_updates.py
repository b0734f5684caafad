"""Indexed writes under jit do what NumPy's do, cost what they touch, and trace once."""

import time

import numpy as np
import pytest
from support import assert_same
from traffic import traffic

import fusec

ROWS, COLUMNS = 4096, 16
AT = np.array([5, -1, 5, 900, 5, -4096])
NEW = np.arange(6 * COLUMNS, dtype=np.float32).reshape(6, COLUMNS) % 5 - 2.25


def fresh():
    return np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS) % 7


def traffic_of(jitted, *arguments):
    traced = jitted._trace(arguments, {})
    return traffic(traced.graph, traced.shapes.examples)


def row(buffer, n):
    buffer[n] = NEW[0]


def window(buffer, n):
    buffer[n : n + 2] += NEW[:2]


def element(buffer, n):
    buffer[n, n % COLUMNS] *= 3


def row_of_a_view(buffer, n):
    buffer.reshape(2, -1, COLUMNS)[1, n, ::2] = NEW[1, :8]


def traced_scalars(buffer, n):
    buffer[AT[0], AT[1]] = n


def written_then_read(buffer, n):
    buffer[n] = buffer[n - 1] + 1
    return buffer[AT] + buffer[n]


def repeated_positions(buffer, n):
    buffer[AT + n % 2] = NEW


def integer_beside_an_array(buffer, n):
    buffer[n, AT % COLUMNS] = NEW[:, 0]


def one_in_each_row(buffer, n):
    buffer.reshape(4, -1)[np.arange(4), AT[:4]] = n


def at(buffer, n):
    for ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum):
        ufunc.at(buffer, AT, NEW + n % 3)


@pytest.mark.parametrize(
    "update",
    [
        *(row, window, element, row_of_a_view, traced_scalars, written_then_read),
        *(repeated_positions, integer_beside_an_array, one_in_each_row, at),
    ],
)
def test_an_update_moves_only_what_it_touches(update):
    jitted, ours, theirs = fusec.jit(update, strict=True), fresh(), fresh()
    for n in (3, 0, 2000, -7, -2047):
        np.testing.assert_equal(jitted(ours, n), update(theirs, n))
        assert_same(ours, theirs)
    assert len(jitted._variants) == 1
    assert sum(traffic_of(jitted, ours, n)) < ours.nbytes / 8


def test_the_count_of_bytes_sees_a_copy():
    def copied(buffer, n):
        (buffer := buffer.copy())[n] = 1
        return buffer

    assert min(traffic_of(fusec.jit(copied), buffer := fresh(), 3)) >= buffer.nbytes


@pytest.mark.parametrize("kind", [int, np.int8, np.uint8])
def test_a_changing_index_is_checked_before_any_write(kind, target):
    def f(buffer, n):
        buffer[n] = 1

    jitted, buffer = fusec.jit(f), np.zeros(100)
    jitted(buffer, kind(99))
    with pytest.raises(IndexError, match="index 100 is out of bounds"):
        jitted(buffer, kind(100))
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        jitted(buffer[:50], kind(99))
    assert buffer.nonzero()[0].tolist() == [99]


def test_a_changing_window_is_clamped_as_numpy_clamps_it():
    def f(x, start, stop):
        x[start:stop] += 1
        return x[start:stop] * 2

    jitted, ours, theirs = fusec.jit(f), np.zeros(9), np.zeros(9)
    for ends in ((2, 4), (7, 9), (8, 10), (-2, 0), (-3, -1), (-1, 1), (-10, -8), (2, 5), (4, 2)):
        assert_same(jitted(ours, *ends), f(theirs, *ends))
    assert_same(ours, theirs)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_view_at_a_changing_index_shares_memory(breaks):
    def f(x, n):
        view, rows = x[n], x[n : n + 2]
        if breaks:
            time.time()
        view += 1
        return view, rows

    jitted, x = fusec.jit(f), np.zeros((9, 3))
    for n in (1, -4):
        view, rows = jitted(x, n)
        assert view.ctypes.data == rows.ctypes.data == x[n].ctypes.data and rows.shape == (2, 3)
    assert x.sum(1).tolist() == [0, 3, 0, 0, 0, 3, 0, 0, 0]


def test_a_constant_at_a_changing_index_can_steer_the_function():
    def f(x, n):
        (mask := np.zeros(4, bool))[n] = True
        return x[mask] * (2 if np.arange(4)[n] > 1 else 3)

    jitted, x = fusec.jit(f), np.arange(4.0)
    for n in (1, 2, -1, 1):
        assert_same(jitted(x, n), f(x, n))


FUSED_SCATTERS = """
z[[0, -1, 0]] = x[:3] + 1; z[:, [[2], [-2]]] = 5
z[np.arange(len(z)), at] -= 1
z[at[: z.shape[1]], np.arange(z.shape[1])] = x[0]
np.put_along_axis(z.reshape(len(z), 2, 3), np.tile(at[:, None, None] % 2, 3), -0.0, 1)
np.maximum.at(z, (np.arange(len(z)), at), np.nan); np.add.at(z, (range(7), at), x[:, 0])
np.fill_diagonal(z, 7); np.fill_diagonal(z.T[1:], x[1, :2])
"""


@pytest.mark.parametrize("statements", FUSED_SCATTERS.strip().splitlines())
def test_a_scatter_to_listed_rows_or_to_each_line_fuses(statements):
    scope = {"np": np}
    exec(f"def f(x, at): z = x * 2; {statements}; return z + 1", scope)
    jitted, x, at = fusec.jit(f := scope["f"]), fresh()[:7, :6], np.array([5, -1, 0, 2, -6, 3, 3])
    assert_same(jitted(x, at), f(x, at))
    ops = [op for kernel in jitted.explain(x, at).kernels for op in kernel.ops]
    assert ops and not any("assign_at" in op or "scatter" in op for op in ops)


def test_a_fused_scatter_checks_its_positions():
    fused = fusec.compile("""
    func.func @main(%x: tensor<2x3xf32>, %v: tensor<2xf32>, %j: tensor<2xi8>) -> tensor<2x3xf32> {
      %i = graph.iota : tensor<2xi64>
      %y = graph.scatter %x, %v, %i, %j
      func.return %y : tensor<2x3xf32>
    }""")
    x, v = np.zeros((2, 3), np.float32), np.float32([1, 2])
    assert fused(x, v, np.int8([-3, 2])).tolist() == [[1, 0, 0], [0, 0, 2]]
    for outside in (3, -4):
        with pytest.raises(IndexError, match="out of bounds"):
            fused(x, v, np.int8([0, outside]))


SIZED = """
x[:n] += 1; y = x[n:] * 2
y = x[-n:] - x[1 : n + 1]
y = x[n:2:-2] + 1
y = np.outer(np.arange(n), x[:3]) + np.zeros((n, 3))
y = np.pad(x[:n].reshape(n, -1), [(0, 30 - n), (0, 0)]).sum(1)
"""


@pytest.mark.parametrize("statements", SIZED.strip().splitlines())
def test_a_changing_integer_becomes_a_size(statements):
    scope = {"np": np}
    exec(f"def f(x, n): {statements}; return y", scope)
    jitted, ours, theirs = fusec.jit(f := scope["f"]), np.arange(24.0), np.arange(24.0)
    for n in (7, 8, 9, 22, 10, 7, 21):
        assert_same(jitted(ours, n), f(theirs, n))
    assert_same(ours, theirs)
    assert len(jitted._variants) == 2


@pytest.mark.parametrize(
    ("expression", "most_traces"),
    [
        ("M[:, n : n + 4] * 2", 2),
        ("M[:, n : n + 8 : 2].sum(1)", 2),
        ("M[:, :n] * 2", 5),
        *((f"np.pad(M, n, mode='{mode}')", 2) for mode in ("edge", "reflect", "wrap")),
        ("M.ravel()[: 4 * n].reshape(-1, n) * 2", 5),
        ("M.ravel()[: 4 * n].reshape(n, -1) * 2", 2),
        ("M.ravel()[: n * (n + 50)].reshape(n, -1).sum(1)", 5),
    ],
)
def test_a_changing_integer_stops_tracing(expression, most_traces):
    f = eval(f"lambda M, n: {expression}", {"np": np})
    jitted, M = fusec.jit(f, strict=True), np.arange(10_000.0).reshape(50, 200)
    for n in range(9, 40):
        assert_same(jitted(M, n), f(M, n))
    assert len(jitted._variants) <= most_traces


def test_a_changing_size_must_divide_the_array():
    jitted, x = fusec.jit(lambda x, n: x.reshape(n, -1).sum(1)), np.arange(5040.0)
    for n in (4, 5, 6, 7):
        assert_same(jitted(x, n), x.reshape(n, -1).sum(1))
    assert len(jitted._variants) == 2
    for n in (11, 0):
        with pytest.raises(ValueError, match="do not divide"):
            jitted(x, n)


def test_a_changing_bound_is_clamped_as_numpy_clamps_it(target):
    def f(x, n):
        x[:n] += 1
        return x[n:]

    jitted, ours, theirs = fusec.jit(f), np.zeros(9), np.zeros(9)
    for n in (3, 4, 12, 10, 9, 0, -4, -3, -20, 5, 1 << 70):
        assert_same(jitted(ours, n), f(theirs, n))
        assert_same(ours, theirs)


def test_an_integer_that_stays_the_same_stays_a_number():
    jitted = fusec.jit(lambda x, fixed, n: x[:fixed].sum() + x[:n].sum())
    jitted(x := np.ones(40), 5, 6)
    assert "size = [5]" in (text := jitted.ir(x, 5, 7)) and "size = [7]" not in text


def test_a_long_window_that_moves_keeps_its_length():
    jitted, x = fusec.jit(lambda x, n, k: x[n : n + k] * 2), np.arange(200.0)
    for n in (3, 50, 120):
        assert_same(jitted(x, n, 64), x[n : n + 64] * 2)
    assert len(jitted._variants) == 2 and "size = [64]" in jitted.ir(x, 9, 64)


def test_a_changing_size_cannot_be_negative():
    jitted = fusec.jit(lambda x, n: np.zeros(n) + np.zeros(len(x) - n).sum())
    for n in (3, 4):
        jitted(np.ones(9), n)
    for n in (-4, 12):
        with pytest.raises(ValueError, match="negative size"):
            jitted(np.ones(9), n)
