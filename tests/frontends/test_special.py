"""SciPy's special functions, against SciPy. tests/lowering/test_math.py measures their errors."""

import math

import numpy as np
import pytest
from scipy import special
from support import as_tuple

import fusec

EDGES = [0, -0.0, 1, 2, -1, -2.5, 0.3, 7.9, 100, -45, 1e30, -1e30, np.inf, -np.inf, np.nan]
ROWS = np.array([[0, -40, -50], [800, 801, 801], [-np.inf] * 3, [1, np.inf, 2], [np.nan, 0, 1]])


def check(function, *arguments, **options):
    with np.errstate(all="ignore"):
        expected = as_tuple(function(*arguments))
    found = as_tuple(fusec.jit(function, strict=True, **options)(*arguments))
    for got, wanted in zip(found, expected, strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_allclose(got, wanted, 32 * np.finfo(wanted.dtype).eps, strict=True)


def elementwise(x):
    return special.erfc(x), special.ndtr(x), special.log_ndtr(x), special.gammaln(x)


@pytest.mark.parametrize(("dtype", "target"), [("f4", "cpu"), ("f8", "cpu"), ("f8", "numba")])
def test_elementwise_functions(dtype, target):
    check(elementwise, np.array(EDGES, dtype), target=target)


def test_math_on_traced_scalars():
    jitted = fusec.jit(lambda x: math.erfc(x[0]) + math.lgamma(x[1]), strict=True)
    assert jitted(np.array([0.7, -2.5])) == pytest.approx(math.erfc(0.7) + math.lgamma(-2.5), 1e-14)
    with pytest.raises(ValueError, match="domain"):
        jitted(np.array([0.7, -2.0]))


def test_the_reference_evaluator_agrees():
    x = np.array(EDGES)
    found = fusec.compile(fusec.jit(elementwise).ir(x)).reference(x)
    np.testing.assert_allclose(found, elementwise(x), 1e-13)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_logsumexp_and_softmax(dtype):
    def f(x):
        totals = special.logsumexp(x, 1), special.logsumexp(x[:2]), special.logsumexp(x[0, 0])
        return *totals, special.softmax(x, 1), special.log_softmax(x[1:], axis=-1)

    check(f, ROWS.astype(dtype))


def test_logsumexp_with_weights():
    def f(x, b):
        signed = special.logsumexp(x, 1, b, keepdims=True, return_sign=True)
        return *signed, special.logsumexp(x, b=b, axis=1), special.logsumexp(x[1], b=0.5)

    check(f, ROWS, np.array([[1, 2, -3], [1, -2, 0.5], [1, 1, 1], [2, 0, 1], [0, 3, -1]]))


def test_logsumexp_of_a_selection():
    for x in np.array([1.0, -2, 3]), np.array([-1.0, -2, -3]):
        check(lambda x: special.logsumexp(x[x > 0], return_sign=True), x)


def test_logsumexp_of_integers_and_of_nothing():
    check(lambda x: (special.logsumexp(x, 0), special.logsumexp(x[:0], 0)), np.eye(3, dtype=int))
