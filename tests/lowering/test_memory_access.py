"""Loads and stores that are masked, strided or gathered, at every length of a last vector."""

import numpy as np
import pytest
from guard_pages import guarded
from support import assert_same, check_exact

import fusec

pytestmark = pytest.mark.usefixtures("vector_bits")

MOVES = {
    "reversed": lambda x: x[::-1] + 1,
    "every third": lambda x: x[::3] + 1,
    "every other, backwards": lambda x: x[::-2] + 1,
    "padded": lambda x: np.pad(x, (3, 5)) + 1,
    "looked up": lambda x: x[(x % 2).astype(np.int64)],
}


def numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize("name", MOVES)
def test_every_tail(name, dtype):
    jitted = fusec.jit(MOVES[name])
    for length in range(400, 600, 1 if dtype is np.uint8 else 5):
        x = numbers(dtype, length)
        for at_end in (False, True):
            assert_same(jitted(guarded(x, at_end)), MOVES[name](x))


@pytest.mark.parametrize("width", [1, 7, 10, 45])
def test_a_store_leaves_its_neighbours(width):
    def fill(table, x):
        table[:, 1 : 1 + width] = x
        table[:, -2 * width :: 2] = x

    x, table, expected = numbers(np.int16, 9, width), *np.zeros((2, 9, 3 * width + 2), np.int16)
    fusec.jit(fill)(table, x)
    fill(expected, x)
    assert_same(table, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_margins_and_transposes(dtype):
    check_exact(lambda x: np.pad(x, 3, "reflect"), numbers(dtype, 40, 56))
    check_exact(lambda x: x.T.copy(), numbers(dtype, 70, 150))


@pytest.mark.parametrize(
    ("value", "shape"),
    [(True, (70_001,)), (np.uint8(255), (70_001,)), (np.int8(-128), (9001, 8, 2))],
)
def test_narrow_counts_do_not_overflow(value, shape):
    x = np.full((*shape, 3), value)[..., 0] if len(shape) > 1 else np.full(shape, value)
    assert_same(fusec.jit(np.sum)(x), x.sum())


@pytest.mark.parametrize(("dtype", "columns"), [("u2", 7), ("u1", 4), ("f4", 2)])
def test_a_row_of_many_short_pieces_makes_no_endless_shuffle(dtype, columns):
    def f(x):
        highest = np.maximum.accumulate(x, 0)
        return np.concatenate([x, highest, highest] * 6, 1)

    x = np.broadcast_to(np.arange(columns, dtype=dtype), (43, columns))
    jitted = fusec.jit(f, policy="all")
    np.testing.assert_array_equal(jitted(x), f(x))


def test_a_stack_of_many_columns_makes_no_endless_shuffle():
    check_exact(lambda x: np.stack([x + k for k in range(60)], 1), np.arange(143, dtype="u2"))
