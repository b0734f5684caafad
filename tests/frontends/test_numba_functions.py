"""A user's own `numba.njit` and `numba.vectorize` functions, against numba."""

import math

import numba
import numpy as np
import pytest
from support import as_tuple, run_python

import fusec

TABLE = np.arange(7.0) ** 2
RANDOM = np.random.default_rng(0)


@numba.vectorize
def steps_to_one(n):
    """It never returns for 0, which is what a masked load gives."""
    count = 0
    while n != 1:
        n, count = n // 2 if n % 2 == 0 else 3 * n + 1, count + 1
    return count


@numba.njit
def jitted_steps(n):
    return steps_to_one(n)


@numba.njit
def ratio(a, b, scale=1.0):
    return scale * a / b, a > b


def check(function, *arguments, calls=0, tolerance=0, **options):
    jitted = fusec.jit(function, strict=True, **options)
    pairs = zip(as_tuple(jitted(*arguments)), as_tuple(function(*arguments)), strict=True)
    for got, wanted in pairs:
        assert type(got) is type(wanted)
        np.testing.assert_allclose(got, wanted, tolerance, strict=True)
    assert jitted.ir(*arguments).count("graph.call_scalar") == calls
    return jitted


def on_floats(x, y):
    if x != x or not y < 3:
        return -1.0
    if x > y:
        return math.exp(-x) * math.erfc(y) + x**3 + math.hypot(x, y)
    return max(x, 0.5) * math.tanh(y) + math.floor(x) + abs(y) % 0.75 + math.atan2(y, 2.0)


def on_integers(a, b):
    if a == 3 or a == 5 or a == 11:
        return a << 2
    if a == -4:
        return ~b
    return a // b + a % 7 - (b >> 1) + min(a, b) + abs(a) * (a < b) + (a ^ b)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_branches_on_floats_become_selections(dtype):
    function = numba.vectorize([f"{dtype}({dtype}, {dtype})"])(on_floats)
    x, y = RANDOM.normal(size=(2, 101)).astype(dtype) * 2
    x[:3], y[2:5] = np.nan, np.nan
    with np.errstate(invalid="ignore"):
        jitted = check(
            lambda x, y: abs(function(x, y[:, None])) + 9, x, y, tolerance=16 * np.finfo(dtype).eps
        )
    assert len(jitted.explain(x, y).kernels) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "u8"])
def test_integers_follow_numba(dtype):
    function = numba.vectorize(on_integers if dtype != "u8" else lambda a, b: a // b + (a > b))
    values = np.arange(-13, 14).astype(dtype)
    check(lambda a: function(a[:, None], a), values)


@pytest.mark.parametrize("target", ["cpu", "numba"])
def test_a_loop_runs_only_on_the_elements_that_are_wanted(target):
    def f(n):
        return np.pad(steps_to_one(n + 20), 3), steps_to_one(n[n > 0]).sum()

    check(f, np.arange(-9, 28), calls=2, target=target)


def test_a_branch_keeps_a_loop_from_its_other_elements():
    def f(n):
        found = np.zeros(len(n))
        for i in range(len(n)):
            if n[i] > 0:
                found[i] = jitted_steps(n[i])
        return found

    check(f, np.arange(-20, 80), calls=1)


def test_tables_are_frozen_as_numba_froze_them(monkeypatch):
    function = numba.vectorize(lambda x, flag: np.float32(TABLE[int(x) % 7] if flag else x))
    x = RANDOM.uniform(0, 50, 21).astype(np.float32)
    before = function(x, x > 9)
    monkeypatch.setitem(globals(), "TABLE", -TABLE)
    np.testing.assert_array_equal(check(lambda x: function(x, x > 9), x, calls=1)(x), before)


def test_scalars_give_pythons_numbers():
    check(
        lambda x, k: (*ratio(x[0], k, scale=x[1]), jitted_steps(k)), np.float32([3, 5]), 27, calls=1
    )


def test_out_and_python_operands():
    function = numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])(lambda a, b: a * b + 1)

    def f(x):
        y = np.zeros(x.shape)
        function(x, 2, out=y)
        return y, function(x, 0.5), function(x[0], x.astype(np.float64))

    check(f, np.arange(9, dtype=np.float32))


@numba.njit
def root_by_halving(x):
    if x < 0:
        raise ArithmeticError("negative")
    while x > 2:
        x /= 2
    return x


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: ratio(1.0, x[0] + 1)[0], ZeroDivisionError),
        (lambda x: root_by_halving(x[0]), ArithmeticError),
    ],
)
def test_errors_are_numbas(function, error):
    jitted = fusec.jit(function, strict=True)
    assert jitted(np.array([9.0])) == function(np.array([9.0]))
    with pytest.raises(error) as caught:
        jitted(np.array([-1.0]))
    assert type(caught.value) is error


def test_other_calls_are_left_to_numba():
    seed, draw = numba.njit(lambda n: np.random.seed(n)), numba.njit(lambda x: x + np.random.rand())
    whole = numba.njit(lambda x: x[::-1] * 2)

    def f(x):
        seed(3)
        return draw(x[0]), draw(x[0]), whole(x)

    jitted = fusec.jit(f)
    for _ in range(2):
        np.testing.assert_equal(jitted(np.arange(4.0)), f(np.arange(4.0)))
    with pytest.raises(numba.TypingError):
        fusec.jit(lambda x: numba.njit(lambda t: t.missing)(x[0]))(np.ones(2))


def test_the_kernel_cache_is_keyed_by_the_code(tmp_path):
    program = """
import os, numba, numpy as np, fusec
from fusec.targets.cpu import engine
BASE = int(os.environ["BASE"])
for _ in range(int(os.environ["OTHERS"])):
    numba.njit(lambda: 0)()
@numba.vectorize
def digits(n):
    count = 0
    while n:
        n, count = n // BASE, count + 1
    return count
print(fusec.jit(lambda n: digits(n))(np.array([255, 9]))[0], engine.compiled_count > 0)
"""
    runs = [("10", "0"), ("10", "1"), ("2", "0")]
    found = [run_python(program, BASE=a, OTHERS=b, FUSEC_CACHE_DIR=str(tmp_path)) for a, b in runs]
    assert [x.split() for x in found] == [["3", "True"], ["3", "False"], ["8", "True"]]


def test_code_without_loops_runs_on_each_target(target):
    function = numba.vectorize(lambda x: x * x if x < 1 else x / 2)
    check(lambda x: function(x), RANDOM.normal(size=70))
