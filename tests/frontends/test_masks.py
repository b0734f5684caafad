"""Masks of unknown count, and the functions whose result's length depends on values."""

import numpy as np
import pytest
from support import as_tuple

import fusec
from fusec.api import variants

RANDOM = np.random.default_rng(0)
STATEMENTS = """
a[a > t], a.T[a.T > t], a[a[:, 0] > t], a[1:, a[0] > t], a[::-1, 0][v > t]
*np.nonzero(a > t), *np.where(v > t), np.flatnonzero(a > t), np.argwhere(a > t), *(a > t).nonzero()
np.compress(v > t, a, 0), a.compress(v[:4] > t), np.extract(a > t, a * 2), np.argwhere(v[0] > t)
s = v[v > t]; s[:2], s[::-1], s[1:] - s[:-1], np.cumsum(i[v > t]), np.sort(s), np.argsort(s)
s = v[v > t]; np.concatenate([s, -s, v]), np.zeros(len(s)) + s, np.arange(s.size), s[:, None] * s
a[i[v > t]], v[v > t] + a[v > t, 0] * i[v > t], a[v > t, i[v > t]], v[v > t][v[v > t] < 1]
y = v * 0; y[v > t] = np.sort(v[v > t]); z = a.copy(); z[a > t] = a[a > t][::-1]; y, z
v[i[v > t]] = v[v > t]; a[:, a[0] > t] = a[::-1, a[0] > t][:, ::-1]; v, a
s = v[v > t]; s[1:] = 7; w = s[::2]; w += 1; np.add.at(a[:, 0], i[v > t], s); s, a
np.unique(i[v > t]), *np.unique(np.round(a[a > t]) + 0, True, True, True), np.bincount(i[v > t])
np.median(v[v > t]), np.median(a[v > t], 0), 1.0 * np.bincount(i[v > t], (i * 0.5)[v > t])
(a + 1j)[a > t], (v > 0)[v > t]
"""


def function_of(statements):
    *steps, result = statements.split("; ")
    lines = "".join(f" {line}\n" for line in [*steps, f"return {result}"])
    exec(f"def f(a, v, i, t):\n{lines}", scope := {"np": np})
    return scope["f"]


def arrays(rows, seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 5)), random.normal(size=rows), random.integers(0, 5, rows)


@pytest.fixture
def no_plain_calls(monkeypatch):
    """Fails a call that a check of sizes hands to the plain function."""

    def fail(*arguments):
        raise AssertionError from arguments[-1]

    monkeypatch.setattr(variants, "_rerun_after", fail)


def check(jitted, function, make):
    for got, wanted in zip(as_tuple(jitted(*make())), as_tuple(function(*make())), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("no_plain_calls")
@pytest.mark.parametrize("statements", STATEMENTS.strip().splitlines())
def test_any_count(statements):
    function = function_of(statements)
    jitted = fusec.jit(function, strict=True)
    for rows, threshold in (40, 0.0), (40, 9.0), (40, -9.0), (41, 1.9), (2100, 0.5):
        check(jitted, function, lambda: (*arrays(rows, rows), threshold))  # noqa: B023


@pytest.mark.parametrize("rows", [0, 1])
def test_short_arrays(rows):
    function = function_of(
        "a[a > t], *np.nonzero(v > t), *np.unique(i, True, True, True), np.bincount(i)"
    )
    check(fusec.jit(function, strict=True), function, lambda: (*arrays(rows, 0), -1.0))


@pytest.mark.parametrize("target", ["cpu", "numba"])
@pytest.mark.parametrize("dtype", ["f4", "i8", "i2", "?"])
def test_every_density(dtype, target):
    jitted = fusec.jit(lambda x, m: (x[m], np.flatnonzero(m)), strict=True, target=target)
    x = RANDOM.integers(0, 99, 70001).astype(dtype)
    for share in 0, 0.001, 0.5, 0.999, 1:
        mask = RANDOM.random(len(x)) < share
        np.testing.assert_equal(jitted(x, mask), (x[mask], np.flatnonzero(mask)))


@pytest.mark.parametrize("equal_nan", [True, False])
def test_unique_with_nan(equal_nan):
    def f(x):
        return np.unique(x, equal_nan=equal_nan), *np.unique(
            x, True, True, True, equal_nan=equal_nan
        )

    check(fusec.jit(f, strict=True), f, lambda: [np.array([2, np.nan, -1, 2, np.inf, np.nan, 0])])


def test_only_what_needs_it_is_compacted():
    def lazy(x):
        y, s = x.copy(), x[x > 0]
        y[x > 0] = np.sqrt(s)
        return y, s.sum() / len(s), s.shape[0]

    def mixed(x):
        return x[x > 0], (x * 2)[x > 0], x[x < 0].max()

    x = RANDOM.normal(size=30)
    np.testing.assert_allclose(fusec.jit(lazy)(x)[1:], lazy(x)[1:])
    assert [fusec.jit(f).ir(x).count("graph.bind ") for f in (lazy, mixed)] == [0, 1]


@pytest.mark.usefixtures("no_plain_calls")
def test_a_loop_carries_what_is_left():
    def sieve(n, steps):
        found, left = np.zeros(steps, np.int64), np.arange(2, n)
        for step in range(steps):
            if not len(left):
                break
            found[step] = left[0]
            left = left[left % left[0] != 0]
        return found, left

    jitted = fusec.jit(sieve, strict=True)
    for steps in 20, 90:
        check(jitted, sieve, lambda: (300, steps))  # noqa: B023
    assert "scf.while" in jitted.ir(300, 20)


@pytest.mark.usefixtures("no_plain_calls")
def test_a_loop_writes_to_the_arrays_that_it_shrinks():
    def orbits(n, steps):
        rows, columns = np.mgrid[0:n, 0:n]
        rows, columns = rows.ravel(), columns.ravel()
        z, lives = (rows + 1j * columns) / n, np.zeros((n, n), np.int64)
        first = z
        for step in range(steps):
            z *= 1.25
            stays = z.real < 2
            lives[rows[stays], columns[stays]] = step
            z, rows, columns = z[stays], rows[stays], columns[stays]
        return lives, z, first

    check(fusec.jit(orbits, strict=True), orbits, lambda: (12, 30))


@pytest.mark.parametrize(
    ("statements", "error"),
    [
        ("v[v > t][30]", IndexError),
        ("v[v > t] + v[v < t]", ValueError),
        ("v[v > t] = a[0]; v", ValueError),
        ("np.bincount(i - 1)", ValueError),
        ("np.compress(v > t, a[0])", IndexError),
        ("a[v[1:] > t, 0]", IndexError),
    ],
)
def test_errors_are_numpys(statements, error):
    with pytest.raises(error):
        fusec.jit(function_of(statements))(*arrays(41, 0), 0.0)


def test_a_host_call_takes_a_selection(capsys):
    def f(x):
        print(x[x > 1], f"{x[x < 1]}")
        return np.linalg.pinv(x[x > 0][:, None])

    jitted, x = fusec.jit(f), np.array([0.5, 2, -1])
    np.testing.assert_array_equal(jitted(x), f(x))
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    assert not any("every call" in line for line in jitted.explain(x).breaks)


@pytest.mark.usefixtures("no_plain_calls")
def test_a_selection_is_searched_and_binned():
    def f(x):
        return np.searchsorted(np.sort(x[x > 0]), x), np.histogram(x[x > 0], 12)[0]

    jitted = fusec.jit(f, strict=True)
    for length in 9, 3000:
        check(jitted, f, lambda: [np.random.default_rng(0).normal(size=length)])  # noqa: B023


def test_a_minlength_may_be_outgrown():
    jitted = fusec.jit(lambda i: np.bincount(i, minlength=4))
    assert [jitted(np.array(i)).tolist() for i in ([1, 2], [5, 0])] == [
        [0, 1, 1, 0],
        [1, 0, 0, 0, 0, 1],
    ]


def test_on_each_target(target):
    def f(x):
        kept = x[x > 0]
        return kept, np.flatnonzero(x < 0), np.sort(kept), np.median(x), np.histogram(x, 7)[0]

    check(fusec.jit(f, strict=True), f, lambda: [np.random.default_rng(0).normal(size=300)])
