"""Whether NumPy makes a view or a copy depends on sizes and layouts, which change between calls."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusec

LINKS = [
    lambda x, n: x[..., :131],
    lambda x, n: x[..., 130:],
    lambda x, n: x[..., :n],
    lambda x, n: x[..., ::2],
    lambda x, n: x[..., ::-1],
    lambda x, n: x[2:],
    lambda x, n: x[::2],
    lambda x, n: x[::-1],
    lambda x, n: x[: n - 129],
    lambda x, n: x[None],
    lambda x, n: x.T,
    lambda x, n: x * 2,
]
DECISIONS = [
    lambda x: x.reshape(-1),
    lambda x: x.reshape(-1).reshape(x.shape),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.reshape(-1, order="F"),
    np.ravel,
    np.ascontiguousarray,
    np.asfortranarray,
]
LAYOUTS = [
    lambda x: x,
    lambda x: x,
    np.asfortranarray,
    lambda x: x[::-1],
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    lambda x: np.pad(x, 1)[1:-1, 1:-1],
]


def assert_same_outcome(jitted, function, make, *others):
    ours, theirs = make(), make()
    found, wanted = jitted(ours, *others), function(theirs, *others)
    np.testing.assert_array_equal(ours, theirs)
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert np.shares_memory(got, ours) == np.shares_memory(expected, theirs)


def numbered(rows, columns, layout=lambda x: x):
    return lambda: layout(np.arange(rows * columns).reshape(rows, columns))


def check_random_program(seed, calls):
    generator = random.Random(seed)
    links = generator.sample(LINKS, generator.randrange(4))
    decide, writes = generator.choice(DECISIONS), generator.random() < 0.6

    def function(x, n):
        for link in links:
            x = link(x, n)
        y = decide(x)
        if writes:
            y += 1
        return y, x.sum()

    jitted = fusec.jit(function, strict=True)
    for _ in range(calls):
        rows, columns, n = (generator.randint(*each) for each in [(3, 5), (131, 133), (130, 133)])
        make = numbered(rows, columns, generator.choice(LAYOUTS))
        assert_same_outcome(jitted, function, make, n)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_at_changing_sizes_and_layouts(seed):
    check_random_program(seed, calls=6)


@pytest.mark.parametrize("widths", [(150, 200), (200, 150), (150, 149, 148)], ids=str)
@pytest.mark.parametrize("key", [np.s_[:, :150], np.s_[:, ::2], np.s_[:, 149:]], ids=str)
def test_a_slice_that_is_dense_at_some_widths(key, widths):
    def function(x):
        x[key].reshape(-1)[:] += 1
        return ()

    jitted = fusec.jit(function, strict=True)
    for width in widths:
        assert_same_outcome(jitted, function, numbered(4, width))


def test_a_size_of_one_does_not_hide_the_order_of_axes():
    def function(x):
        y = (x[:, 149:] * 2).T + 1
        y.reshape(-1)[:] = 0
        return (y,)

    jitted = fusec.jit(function, strict=True)
    for width in (150, 152):
        assert_same_outcome(jitted, function, numbered(4, width))


def test_windows_that_are_dense_when_there_is_only_one():
    def function(x):
        windows = sliding_window_view(x[0], 150).reshape(-1)
        x += 1
        return (windows.sum(),)

    jitted = fusec.jit(function, strict=True)
    for width in (152, 150, 151):
        assert_same_outcome(jitted, function, numbered(4, width))
