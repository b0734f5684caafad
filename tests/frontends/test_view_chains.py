"""Long chains of views trace to a number of ops in proportion to their length."""

import random

import numpy as np
import pytest

import fusec

LINKS = {
    "slice": lambda x: x[1:],
    "reversal": lambda x: x[::-1, ::-1],
    "stride": lambda x: x[::2],
    "transpose": lambda x: x.T,
    "slice and transpose": lambda x: x.T[:, 1:].T,
    "new axis": lambda x: x[None, 1:][0],
    "reshape and slice": lambda x: x.reshape(-1)[6:].reshape(-1, 6),
}


def chain(link, length, writes):
    def function(x):
        for number in range(length):
            x = link(x)
            if writes:
                x[0] += number
        return x, x + 1

    return function


def assert_same_effects(function, x):
    mine, numpys = x.copy(), x.copy()
    for got, wanted in zip(fusec.jit(function, strict=True)(mine), function(numpys), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert np.shares_memory(got, mine) == np.shares_memory(wanted, numpys)
    np.testing.assert_array_equal(mine, numpys)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("name", LINKS)
def test_ops_grow_in_proportion_to_the_chain(name, writes):
    x = np.zeros((200, 6))
    short, long = (
        fusec.jit(chain(LINKS[name], length, writes)).ir(x).count("graph.") for length in (20, 80)
    )
    assert long <= 5 * short


@pytest.mark.parametrize("name", LINKS)
def test_a_chain_longer_than_the_recursion_limit(name):
    assert_same_effects(chain(LINKS[name], 1200, False), np.arange(9000.0).reshape(-1, 6))


@pytest.mark.parametrize("seed", range(8))
def test_reads_and_writes_anywhere_in_a_tree_of_views(seed):
    generator = random.Random(seed)
    links = [*list(LINKS.values())[:-1], lambda x: x[:, None].reshape(x.shape[0], 1, -1)[:, 0, 1:]]
    script = [
        (generator.choice(links), generator.randrange(max(0, n - 2), n + 1), generator.random())
        for n in range(10)
    ]

    def function(x):
        views, totals = [x], []
        for link, parent, draw in script:
            views.append(link(views[parent]))
            chosen = views[int(draw * len(views))]
            if parent % 2:
                totals.append(chosen.sum())
            else:
                chosen *= 3
        return *views, *totals

    assert_same_effects(function, np.arange(40 * 30).reshape(40, 30))


def test_a_reshape_is_a_view_when_strides_are_no_multiple_of_an_element():
    def f(x):
        x.reshape(4, -1)[0] = 1

    ours, theirs = (np.zeros((4, 6, 2), "u1,i2")["f1"] for _ in range(2))
    fusec.jit(f)(ours), f(theirs)
    assert theirs.any() and (ours == theirs).all()


def scaled_row(x):
    row = x[x[:, 0].argmax()]
    row *= 2
    return row, x.sum(0)


def pivoted(x):
    column, row = x[:, x[0].argmin() - 6], x[x[:, 1].argmax(), 1:]
    x[0], row[...] = x[1], 7
    x[row.argmax()][column.argmin() % 6] += 1
    return column, row[::2], column + 1


def fresh(x):
    y, k = x * 2, x[0].argmax()
    view = y[k, k, ...]
    y += 1
    return view, (x + 1)[k], y[k, k][None], x.conj()


@pytest.mark.parametrize("function", [scaled_row, pivoted, fresh])
def test_a_traced_scalar_picks_a_view_as_an_integer_does(function):
    assert_same_effects(function, np.random.default_rng(0).permutation(48).reshape(8, 6))


def test_part_of_a_read_only_view_is_read_only():
    part = fusec.jit(lambda x: np.broadcast_to(x * 2, (3, 4))[1:])(np.ones(4))
    assert not part.flags.writeable


def test_equal_views_are_distinct_objects():
    first, second = fusec.jit(lambda x: (x[1:], x[1:]))(np.arange(5.0))
    assert first is not second and np.shares_memory(first, second)
