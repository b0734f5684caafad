"""numpy.linalg's solvers under `@fusec.jit`: their backward error, failures and limits."""

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError, cholesky, det, inv, slogdet, solve

import fusec

EPSILON = np.finfo(float).eps


def normal(dtype, *shape, seed=0):
    re, im = np.random.default_rng(seed).normal(size=(2, *shape))
    return (re + 1j * im if np.dtype(dtype).kind == "c" else re).astype(dtype)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def definite(dtype, *shape):
    x = normal(dtype, *shape)
    return x @ adjoint(x) + np.eye(shape[-1], dtype=dtype)


def ill_conditioned(dtype, n, is_definite=False):
    u, v = (np.linalg.qr(normal(dtype, n, n, seed=seed))[0] for seed in (1, 2))
    return (u * np.logspace(0, -10, n)) @ adjoint(u if is_definite else v)


def hard_matrices(dtype, n):
    x, scales = normal(dtype, n, n), np.logspace(-20, 20, n)
    yield ill_conditioned(dtype, n)
    yield x * (1 - np.eye(n))
    yield np.roll(np.eye(n), 1, 0) + 1e-14 * x  # Every step needs an exchange.
    yield scales[:, None] * x
    yield x * scales


def assert_like_numpy(function, *arguments, tolerance=1e-10, **options):
    actual, expected = fusec.jit(function, **options)(*arguments), function(*arguments)
    assert type(actual) is type(expected)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for ours, theirs in pairs:
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize(
    ("dtype", "n", "columns"),
    [(float, 7, 1), (complex, 20, 70), (float, 161, 130), (complex, 96, 33)],
)
def test_solve_has_the_backward_error_of_partial_pivoting(dtype, n, columns):
    jitted, b = fusec.jit(lambda a, b: solve(a, b), strict=True), normal(dtype, n, columns, seed=3)
    for a in hard_matrices(dtype, n):
        x, (p, lower, upper) = jitted(a, b), scipy.linalg.lu(a)
        # The theorem allows 3n/2 epsilon. Errors of random sign add up to about its root.
        bound = (4 + n**0.5) * EPSILON * abs(p @ lower) @ abs(upper) @ abs(x)
        assert (abs(a @ x - b) <= bound).all()


@pytest.mark.parametrize(("dtype", "n"), [(float, 9), (complex, 30), (float, 417), (complex, 200)])
def test_cholesky_has_a_small_backward_error_and_reads_one_triangle(dtype, n):
    jitted, scales = fusec.jit(lambda a: cholesky(a), strict=True), np.logspace(-20, 20, n)
    for a in ill_conditioned(dtype, n, True), scales[:, None] * definite(dtype, n, n) * scales:
        given = np.where(np.tri(n, dtype=bool), a, np.nan)
        lower = jitted(given + 1j * np.eye(n) if dtype is complex else given)
        assert not np.triu(lower, 1).any() and not lower.diagonal().imag.any()
        bound = (4 + n**0.5) * EPSILON * abs(lower) @ abs(lower).T
        assert (np.tril(abs(lower @ adjoint(lower) - a)) <= bound).all()


def test_one_trace_serves_sizes_that_end_anywhere_in_a_block():
    jitted = fusec.jit(lambda a, b: solve(a, b), strict=True)
    for n in 129, 160, 191:
        a, b = normal(float, n, n), normal(float, n, seed=1)
        np.testing.assert_allclose(jitted(a, b), solve(a, b), 1e-8)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda a: (inv(a), det(a)), [normal(float, 1, 1)]),
        (lambda a: inv(a.T)[::-1].ravel(), [normal(np.float32, 5, 5)]),
        (lambda a: (inv(a), det(a)), [np.array([[0, 2], [3, 1]])]),
        (lambda a: slogdet(a), [normal(np.complex64, 6, 6)]),
        (lambda a: slogdet(a), [normal(float, 3, 2, 6, 6)]),
        (lambda a: cholesky(a, upper=True), [np.triu(definite(complex, 3, 5, 5))]),
        (lambda a, b: solve(a, b), [normal(float, 4, 1, 5, 5), normal(complex, 3, 5, 2)]),
        (lambda a, b: solve(a, b), [normal(float, 300, 3, 3), np.arange(3)]),
        (lambda a: (inv(a), det(a)), [normal(float, 300, 2, 2)]),
        (lambda a: cholesky(a), [definite(complex, 300, 2, 2)]),
    ],
)
def test_types_and_stacks_are_numpys(function, arguments):
    is_single = arguments[0].dtype in (np.float32, np.complex64)
    assert_like_numpy(function, *arguments, tolerance=2e-7 if is_single else 1e-10, strict=True)


def outcome(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except LinAlgError as error:
        return str(error)


@pytest.mark.parametrize("solver", [inv, cholesky, det])
def test_numpy_judges_singular_indefinite_and_infinite_matrices(solver):
    def store(a, count):
        count += 1
        return solver(a)

    cases = [np.zeros((3, 3)), np.ones((3, 3)), np.arange(1.0, 10).reshape(3, 3)]
    cases += [np.outer(v := np.array([0.1, 0.7, 0.3]), v)]
    cases += [-np.eye(3)] if solver is cholesky else []
    for value in np.nan, np.inf, -np.inf:
        for place in (0, 0), (2, 0), (2, 2), *([] if solver is cholesky else [(0, 2)]):
            cases.append(np.eye(3))
            cases[-1][place] = value
    for a in cases:
        np.testing.assert_array_equal(
            outcome(fusec.jit(store), a, count := np.zeros(1)), outcome(solver, a)
        )
        assert count == 1


def test_a_right_side_that_is_not_finite_makes_later_calls_host_calls():
    jitted, a = fusec.jit(lambda a, b: solve(a, b)), np.eye(3)
    assert not jitted.explain(a, np.ones(3)).breaks
    for b in np.array([[1, 2, np.inf], [np.nan, 1, 2]]):
        np.testing.assert_array_equal(jitted(a, b), solve(a, b))
    assert "in an earlier call" in jitted.explain(a, b).breaks[0]


def test_a_loop_with_a_small_inverse_is_one_kernel():
    def riccati(p, steps):
        for _ in range(steps):
            p = inv(inv(p) + np.eye(3)) + 0.1 * np.eye(3)
        return p

    assert_like_numpy(riccati, p := definite(float, 3, 3), 50, strict=True)
    assert not any("by the host" in line for line in fusec.jit(riccati).explain(p, 50).loops)


def test_a_body_that_is_traced_again_counts_its_solvers_once():
    def total(a, steps):
        s = 0.0
        for step in range(steps):
            if a[0, 0] > step:
                s = det(a + step) + det(a - step) + det(a * s + 1 + a)
        return s

    assert not fusec.jit(total).explain(definite(float, 3, 3), 50).breaks


@pytest.mark.parametrize(
    ("function", "a", "options", "cause"),
    [
        (lambda a: inv(a), np.eye(900), {}, "LAPACK is as fast"),
        (lambda a: inv(a), np.eye(3), {"target": "numba"}, "inv is not compiled"),
        (lambda a: inv(inv(inv(a))), 1j * np.eye(3), {}, "too long to compile"),
        (lambda a: inv(a[:, :0, :0]), np.ones((2, 3, 3)), {}, "not empty"),
    ],
)
def test_the_rest_are_host_calls(function, a, options, cause):
    assert_like_numpy(function, a, **options)
    assert cause in fusec.jit(function, **options).explain(a).breaks[0]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda a: inv(a[:2]), LinAlgError),
        (lambda a: cholesky(a[0]), LinAlgError),
        (lambda a: solve(a, a[0, :2]), ValueError),
        (lambda a: solve(np.stack([a] * 2), np.stack([a] * 3)), ValueError),
        (lambda a: det(a.astype(np.float16)), TypeError),
    ],
)
def test_bad_arguments_raise_numpys_errors(function, error):
    with pytest.raises(error):
        fusec.jit(function)(np.eye(3))
