"""Loops whose steps are batched or threaded, against the same steps taken in order."""

import numpy as np
import pytest
from random_loops import Nest
from support import assert_close, assert_same

import fusec


@pytest.mark.parametrize("seed", range(300, 360))
def test_random_nest_in_the_evaluator(seed):
    nest = Nest(seed)
    nest.check(fusec.compile(nest.batched()[0]).reference)


@pytest.mark.parametrize("seed", range(400, 408))
def test_random_nest(seed):
    nest = Nest(seed)
    nest.check(fusec.compile(nest.module()))


def check(function, *arguments, says, compare=assert_same):
    """Compares with the plain function, and finds a phrase in what explain says of the loops."""
    jitted = fusec.jit(function, strict=True)
    with np.errstate(all="ignore"):
        compare(jitted(*arguments), function(*arguments))
    assert any(says in line for line in jitted.explain(*arguments).loops)
    return jitted


def drawn(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def test_edges_that_wrap_or_are_guarded(target):
    def blur(a):
        n, m = a.shape
        out = np.zeros_like(a)
        for i in range(n):
            for j in range(m):
                total = a[i - 1, j] + a[i, (j + 2) % m]
                if j > 0:
                    total += a[i, j - 1]
                out[i, j] = total
        return out

    jitted = check(blur, drawn(23, 140), says="is batched")
    assert not any(launch.within for launch in jitted.explain(drawn(23, 140)).launches)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_inner_sum_keeps_its_bits(is_transposed, target):
    def weighted(a, x):
        y = np.empty(a.shape[1 - is_transposed])
        for j in range(len(y)):
            s = 0.0
            for k in range(len(x)):
                s += (a[j, k] if is_transposed else a[k, j]) * x[k]
            y[j] = s
        return y

    a = drawn(531, 19) if is_transposed else drawn(19, 531)
    check(weighted, a, drawn(19), says="is batched")


def test_a_search_takes_the_first_of_equals_and_no_nan():
    def greatest(x, start):
        best, at = start[0], -1
        for i in range(len(x)):
            if x[i] > best:
                best, at = x[i], i
        return best, at

    x = -np.abs(drawn(300))
    x[[0, 7, 90, 200]] = np.nan, -0.0, 0.0, np.nan
    jitted = check(greatest, x, np.array([-np.inf]), says="is batched")
    for values, start in ((x, np.nan), (x, 0.0), (x * np.nan, -np.inf), (np.round(x + 2), -1.0)):
        assert_same(jitted(values, np.array([start])), greatest(values, np.array([start])))


def test_a_count_of_steps_may_be_zero_or_negative():
    def shifted(x, n):
        out, total = np.zeros_like(x), x[0]
        for i in range(n - 20):
            out[i] = x[i + 20]
            total = max(total, x[i])
        return out, total

    x = (drawn(200) * 99).astype(np.int64)
    jitted = check(shifted, x, 200, says="is batched")
    for n in (150, 21, 20, 3):
        assert_same(jitted(x, n), shifted(x, n))
    with pytest.raises(IndexError):
        fusec.jit(shifted)(x, 201)


def test_an_index_is_checked_only_where_its_branch_is_taken():
    def looked_up(table, at):
        out = np.zeros(len(at))
        for i in range(len(at)):
            if at[i] < 1000:
                out[i] = table[at[i]]
        return out

    table, at = drawn(150), np.arange(200) % 150 + 1000 * (np.arange(200) % 3)
    jitted = check(looked_up, table, at, says="is batched")
    at[0] = 150
    with pytest.raises(IndexError):
        jitted(table, at)


def test_what_lies_outside_a_triangle_changes_nothing():
    def triangles(w, v):
        causal, gram = np.empty_like(v), np.full(w.shape, 7.0)
        for i in range(len(w)):
            causal[i] = w[i, : i + 1] @ v[: i + 1]
        for i in range(len(w)):
            gram[i, i:] = v[i] @ v[i:].T
        return causal, gram

    w, v = drawn(140, 140), drawn(140, 150)
    w[3, 4] = np.nan
    jitted = check(triangles, w, v, says="under a mask", compare=assert_close)
    v[100, 5] = np.inf
    with np.errstate(all="ignore"):
        assert_close(jitted(w, v), triangles(w, v))


def test_sums_over_moving_windows_are_one_product():
    def filtered(x, w):
        out = np.empty((len(x) - 4, w.shape[2]))
        for i in range(len(out)):
            out[i] = np.sum(x[i : i + 5, :, None] * w, axis=(0, 1))
        return out

    arguments = drawn(90, 6), drawn(5, 6, 16)
    jitted = check(filtered, *arguments, says="is batched", compare=assert_close)
    assert any(kernel.multiply_adds for kernel in jitted.explain(*arguments).kernels)


def test_a_recurrence_on_the_counter_alone_is_batched_in_strips():
    def series(n):
        total = 0.0
        for i in range(n):
            total += 1 / (i + 0.5) / (i + 2.5) / (i + 4.5)
        return total

    check(series, 200_001, says="but for its recurrence")


def test_the_step_that_changes_a_pivot_is_taken_in_its_turn():
    def eliminated(a):
        a = a.copy()
        for i in range(len(a)):
            for j in range(len(a)):
                a[i, j] = a[i, j] / a[i, i] - 3
        return a

    check(eliminated, drawn(131, 131), says="is split")


def test_explain_names_the_lines_of_a_dependence():
    def smoothed(x):
        x = x.copy()
        for i in range(1, len(x)):
            before = x[i - 1] * 0.5
            x[i] = x[i] + before
        return x

    line = smoothed.__code__.co_firstlineno + 3
    check(smoothed, drawn(200), says=f"in order: the read at {__file__}:{line}")
