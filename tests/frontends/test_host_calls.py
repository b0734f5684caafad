"""Calls that fusec does not compile run between the kernels of a trace that is reused."""

import pickle
import random
import re
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.fft
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
import scipy.stats

import fusec
from fusec.api import jit
from fusec.frontends.numpy.host import probes

SPARSE = scipy.sparse.diags_array([1.0, 4.0, 2.0], offsets=[-1, 0, 1], shape=(140, 140)).tocsc()
SCOPE = {"np": np, "scipy": scipy, "random": random, "sys": sys, "sparse": SPARSE}
SCOPE["factors"] = scipy.sparse.linalg.splu(SPARSE)
SCOPE["spline"] = scipy.interpolate.CubicSpline([0, 1, 2], [1, 2, 5])


def function_of(statements, parameters="a, v"):
    *steps, result = statements.split("; ")
    lines = "".join(f" {line}\n" for line in [*steps, f"return {result}"])
    exec(f"def f({parameters}):\n{lines}", scope := dict(SCOPE))
    return scope["f"]


def arguments(size, seed=0):
    generator = np.random.default_rng(seed)
    a = generator.random((size, size))
    return a + a.T + size * np.eye(size), generator.random(size)


@pytest.fixture
def traces(monkeypatch):
    """Counts traces of any kind, and calls of the plain function."""
    counts = {"traces": 0, "others": 0}

    def count(name, key):
        real = getattr(jit.JitFunction, name)

        def counted(*args):
            counts[key] += 1
            return real(*args)

        monkeypatch.setattr(jit.JitFunction, name, counted)

    count("_trace", "traces"), count("_run_fallback", "others"), count("_run_unjitted", "others")
    return counts


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list | dict):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(actual[key], expected[key])
    elif expected is not None:
        np.testing.assert_allclose(actual, expected, 1e-11, 1e-12, strict=True)


def check(plain, calls, **options):
    jitted = fusec.jit(plain, **options)
    for given in calls:
        ours, theirs = pickle.loads(pickle.dumps(given)), pickle.loads(pickle.dumps(given))
        assert_alike((jitted(*ours), ours), (plain(*theirs), theirs))
    return jitted


ANY_SIZE = """
np.linalg.solve(a.T, v * 2) + v | a[:] = np.linalg.cholesky(a) + np.triu(a, 1); None
np.linalg.slogdet(a) | w, q = np.linalg.eigh(a); (q * w) @ q.T | np.linalg.svdvals(a[2:]) * v[2:]
scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), v) | scipy.linalg.inv(a).T.ravel()
np.fft.irfft(np.fft.rfft(v) * 2, len(v)) + v | scipy.fft.dct(a, axis=0, norm="ortho")
scipy.signal.fftconvolve(v, v[:9])[8:] + v | scipy.signal.find_peaks(v, height=0.5)
scipy.ndimage.label(v > 0.5) | y = v * 2; scipy.ndimage.median_filter(v, 3, output=y) is y, y
scipy.special.j0(v, out=v) + 1 | scipy.special.airy(v[0]) | scipy.stats.norm.ppf(v) * 2
spline(v * 2) + v | np.polyfit(v, v * v, 2) | np.put(v, [1], v[0]); v * 2 | np.frexp(v)
scipy.signal.find_peaks(v * 0)[0] + 1
"""
FIXED_SIZE = """
sparse @ (v * 2) + v | v @ sparse | factors.solve(v) + scipy.sparse.linalg.spsolve(sparse, v)
"""


def cases(text):
    return text.strip().replace("\n", " | ").split(" | ")


@pytest.mark.parametrize("statements", cases(ANY_SIZE))
def test_one_trace_serves_every_size(statements, traces):
    jitted = check(function_of(statements), [arguments(140), arguments(151, 1)])
    assert traces == {"traces": 1, "others": 0}
    assert all("runs between kernels" in x for x in jitted.explain(*arguments(140)).breaks)


@pytest.mark.parametrize("statements", cases(FIXED_SIZE))
def test_scipys_objects(statements, traces):
    check(function_of(statements), [arguments(140), arguments(140, 1)])
    assert traces == {"traces": 1, "others": 0}


@pytest.mark.parametrize("target", ["numba", "cuda"])
def test_the_other_targets(target, request, traces):
    if target == "cuda":
        request.getfixturevalue("gpu")
    f = function_of("np.linalg.solve(a, v * 2) + 1, np.linalg.det(a[:2, :2])")
    check(f, [arguments(5)], target=target)
    assert traces == {"traces": 1, "others": 0}


def test_explain_names_each_call_and_strict_refuses_it():
    f = function_of("y = np.linalg.eigvalsh(a); z = np.tanh(y) + 1; scipy.special.j0(z) * y")
    report = fusec.jit(f).explain(*arguments(5))
    assert [line.split(":")[1] for line in report.breaks] == ["2", "4"]
    assert "numpy.linalg.eigvalsh" in report.breaks[0] and report.breaks[0] in str(report)
    assert len(report.kernels) == 2  # The arguments are not copied.
    with pytest.raises(fusec.FusecError, match=r":2:.*numpy\.linalg\.eigvalsh is not compiled"):
        fusec.jit(f, strict=True)(*arguments(5))


def test_the_graph_runs_by_itself():
    plain, given = function_of("scipy.linalg.solve(a, v) * 2"), arguments(5)
    compiled = fusec.compile(fusec.jit(plain).ir(*given))
    for run in (compiled, compiled.reference):
        assert_alike(run(*given), plain(*given))


def test_a_callees_error_is_the_plain_functions():
    def f(a, v):
        v += 1
        try:
            return scipy.linalg.solve(a, v)
        except np.linalg.LinAlgError:
            return v

    a, v = arguments(4)
    check(f, [(a, v), (a * 0, v), (a, v)])
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        fusec.jit(function_of("v += 1; scipy.linalg.cholesky(a)"))(-a, ours := v.copy())
    assert (ours == v + 1).all()


def test_a_wrong_size_is_left_open_from_then_on(traces, monkeypatch):
    monkeypatch.setattr(probes, "MOST_ELEMENTS", 200)
    f = function_of("scipy.signal.welch(v * 2)[1] + 1", "v")  # Its segments stop growing at 256.
    check(f, [(np.arange(size) % 7.0,) for size in (900, 900, 1000)])
    assert traces == {"traces": 2, "others": 1}


def test_a_result_whose_type_depends_on_values():
    turn, stretch = np.array([[0.0, 1], [-1, 0]]), np.array([[2.0, 1], [1, 2]])
    check(lambda a: np.linalg.eigvals(a) * 2, [(stretch,), (turn,), (turn,), (stretch,)])


def test_a_result_that_is_a_view_of_its_operand():
    def f(v):
        np.trim_zeros(v)[0] = 7
        np.lib.stride_tricks.as_strided(v, (2,), (16,))[1] += 1
        np.require(v[::2], requirements="C")[0] = 5
        return v * 1, np.shares_memory(v, v[1:])

    check(f, [(np.arange(4.0),)] * 2)


def test_an_object_that_changes():
    def scales(matrix, v):
        matrix.data *= 2
        return matrix @ v

    def writes(matrix, data, v):
        data *= 2
        return matrix @ v

    v, writes = np.ones(140), fusec.jit(writes)
    assert_alike(fusec.jit(scales)(SPARSE.copy(), v), 2 * SPARSE @ v)
    assert_alike(writes(matrix := SPARSE.copy(), matrix.data.copy(), v), SPARSE @ v)
    assert_alike(writes(matrix, matrix.data, v), 2 * SPARSE @ v)
    assert_alike(writes(matrix[1:], matrix.data.copy(), v), 2 * SPARSE[1:] @ v)


def test_a_callback_is_called_only_as_the_plain_function_calls_it():
    def history(decorate):
        calls = []
        operator = scipy.sparse.linalg.LinearOperator(
            (3, 3), lambda x: calls.append(1) or x * 2, dtype=float
        )
        f = decorate(lambda v: scipy.sparse.linalg.cg(operator, v + 1)[0] + operator @ v)
        return f(np.ones(3)), len(calls)

    assert_alike(history(fusec.jit), history(lambda f: f))


DRAWS = """
v + rng.standard_normal(v.shape) * rng.random() | rng.normal(v, 2)[rng.integers(0, len(v), 3)]
rng.shuffle(v); v * 2 | rng.choice(len(v), 5, p=v / v.sum()) | v * np.random.rand(len(v))
np.random.seed(3); v + np.random.normal() | v * random.random() + random.gauss(0, 1)
own = np.random.default_rng(5); own.random(2), own.normal(v), own.random(2)
"""


def drawing_history(function, sizes):
    random.seed(0), np.random.seed(0)
    rng = np.random.default_rng(0)
    results = [function(np.arange(1.0, size), rng) for size in sizes]
    return results, rng.random(), np.random.rand(), random.random()


@pytest.mark.parametrize("statements", cases(DRAWS))
def test_draws(statements, traces):
    plain, sizes = function_of(statements, "v, rng"), (200, 200, 230)
    assert_alike(drawing_history(fusec.jit(plain), sizes), drawing_history(plain, sizes))
    assert traces == {"traces": 1, "others": 0}


def test_a_constant_seed_gives_constants_and_one_that_changes_does_not(traces):
    f = function_of("np.random.default_rng(seed).random(3) + v", "v, seed")
    check(f, [(np.ones(3), 1), (np.ones(3), 2)], strict=True)
    check(f, [(np.ones(3), seed) for seed in range(6)])
    assert traces == {"traces": 4, "others": 0}


def test_a_rerun_neither_draws_nor_prints_twice(capsys):
    def f(v, at, rng):
        print("first", v[0])
        noise = rng.random(2) + np.random.rand() + random.random()
        print([v * 2], file=sys.stderr)
        try:
            noise += v[at]
        except IndexError:
            print("outside")
        print({"noise": noise.round(3)})
        return noise

    def history(function):
        random.seed(0), np.random.seed(0)
        rng = np.random.default_rng(0)
        results = [function(np.arange(2.0), np.array([k, 0]), rng).tolist() for k in (1, 9, 0)]
        return results, capsys.readouterr(), print

    assert history(jitted := fusec.jit(f)) == history(f)
    assert (
        len(jitted.explain(np.arange(2.0), np.zeros(2, int), np.random.default_rng()).breaks) == 6
    )


def test_threads_have_their_own_objects():
    f, results = fusec.jit(lambda v, rng: v + rng.random(3) + rng.random(3)), {}

    def work(seed):
        rng = np.random.default_rng(seed)
        results[seed] = [f(np.zeros(3), rng) for _ in range(200)]

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    for seed in range(3):
        assert_alike(
            np.array(results[seed]), np.random.default_rng(seed).random((200, 2, 3)).sum(1)
        )


def implicit_steps(a, v, steps):
    for step in range(steps):
        v = scipy.linalg.solve(a, np.tanh(v) + step)
        if v.sum() > 3:
            v -= scipy.special.j0(v)
    return v


def leading_minors(a, v, steps):
    for k in range(1, len(a)):
        v[k] = np.linalg.solve(a[:k, :k], v[:k]).sum() + np.linalg.slogdet(a[k:, k:])[0]


def until_converged(a, v, steps):
    while np.abs(a @ v - 1).max() > 1e-9:
        v = v + 0.5 * scipy.linalg.solve(a, 1 - a @ v, assume_a="pos")
    return v


def random_walk(a, v, steps):
    rng = np.random.default_rng(7)
    v += rng.random(3).sum()
    for _ in range(steps):
        if rng.random() < 0.5:
            v[rng.integers(len(v))] += rng.normal()
        v += 0.1 * rng.standard_normal(len(v))
    return rng.random()


def leaves_early(a, v, steps):
    rng = np.random.default_rng(3)
    while rng.random() < 0.99:
        if v[0] > 2 and rng.integers(40) == 0:
            print("found", v[0])
            return rng.random()
        if rng.random() < 0.3:
            continue
        v += rng.random() if v[1] < 5 else -1.0
    return rng.random(2)[0].item()


def scalar_draws(a, v, steps):
    rng, total = np.random.default_rng(7), 0.0
    np.random.seed(0)
    for step in range(steps):
        total += rng.normal(v[step], scale=2) * rng.uniform(-1, step) + rng.exponential(step)
        v[step] = np.random.rand() + np.random.uniform(1, 3) + np.random.randn() + rng.random()
    return total


def integer_draws(a, v, steps):
    rng, walk = np.random.default_rng(7), []
    np.random.seed(0)
    for step in range(steps):
        i, j = rng.integers(len(v)), np.random.randint(-step, high=3)
        v[i], v[j] = v[j] + rng.integers(step, step + 1), v[i] + rng.integers(-(2**40), 2**40) % 7
        walk.append((i, j, rng.integers(1, 3, endpoint=True)))
    return walk, rng.random(), np.random.rand()


def progress(a, v, steps):
    print("start", v[0])
    for step in range(steps):
        v = v * 0.5 + 1
        error = abs(v - 2).max()
        if step % 10 == 0:
            print(f"{step:>3}/{steps} {error:.3e} {step=}", v[:2].round(2), end=f" {v[0]:.2f}\n")
            print("%d: %.2f" % (step, error), "{:5.1f}".format(v[1]), "at " + str(step))  # noqa: UP031, UP032
            print(round(float(error), 4))
    print("end")


@pytest.mark.parametrize(
    "plain",
    [
        implicit_steps,
        leading_minors,
        until_converged,
        random_walk,
        leaves_early,
        scalar_draws,
        integer_draws,
        progress,
    ],
)
def test_a_loop_with_host_calls_stays_a_loop(plain, traces, capsys):
    def history(function):
        given = [(*arguments(size), steps) for size, steps in ((140, 30), (143, 41))]
        return [(function(*x), x) for x in given], capsys.readouterr().out

    jitted = fusec.jit(plain)
    (actual, printed), (expected, wanted) = history(jitted), history(plain)
    assert_alike(actual, expected)
    assert printed == wanted and traces == {"traces": 1, "others": 0}
    assert "scf." in jitted.ir(*arguments(140), 30)


def test_a_kernel_draws_and_an_empty_range_raises_as_in_numpy():
    def f(v, rng, steps):
        for n in range(steps):
            v[rng.integers(n, 30)] += rng.normal() if rng.random() < 0.5 else 1.0
        return v

    jitted, rng = fusec.jit(f), np.random.default_rng
    assert_alike(jitted(np.zeros(30), rng(0), 30), f(np.zeros(30), rng(0), 30))
    assert "runs in one kernel" in str(jitted.explain(np.zeros(30), rng(0), 30))
    with pytest.raises(ValueError, match="low >= high"):
        jitted(np.zeros(30), rng(0), 31)


def test_text_that_is_not_only_printed_is_real(capsys):
    def f(v):
        print(len(f"{v[0]}"), f"{v[0]!r:>30}", f"{v[0]:.1f}".center(9), f"{1:{int(v[1])}}")
        print(text := f"{v[1]}")
        return text

    assert fusec.jit(f)(np.arange(3.0, 5)) == "4.0"
    printed, _ = capsys.readouterr(), f(np.arange(3.0, 5))
    assert printed == capsys.readouterr()


def test_a_loop_that_fails_late_has_printed_each_line_once(capsys):
    def f(v, rng):
        for step in range(100):
            print(f"{step} {rng.random():.3f}")
            v[step] += 1

    def history(function):
        v, rng = np.zeros(40), np.random.default_rng(0)
        with pytest.raises(IndexError):
            function(v, rng)
        return v.tolist(), rng.random(), capsys.readouterr()

    assert history(fusec.jit(f)) == history(f)


@pytest.mark.parametrize("scale", [-1.0, -0.0, np.inf, np.nan])
def test_a_width_that_numpy_may_refuse(scale):
    def f(rng, scale):
        total = 0.0
        for _ in range(30):
            total += rng.normal(0, scale) + rng.uniform(0, scale)
        return total

    rng = np.random.default_rng(0)
    with pytest.raises((ValueError, OverflowError)) as expected:
        f(rng, scale)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        fusec.jit(f)(ours := np.random.default_rng(0), scale)
    assert ours.random() == rng.random()


def test_a_long_loop_frees_the_results_of_its_host_calls():
    def f(v, steps):
        for _ in range(steps):
            v = np.cbrt(np.spacing(v)) + 1
        return v

    jitted, v = fusec.jit(f), np.ones(1 << 14)
    jitted(v, 20), tracemalloc.start()
    try:
        jitted(v, 200)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert v.nbytes < peak < 8 * v.nbytes


def test_a_loop_of_little_but_draws_runs_unjitted():
    def darts(count):
        hits = 0
        for _ in range(count):
            hits += random.random() ** 2 + random.random() ** 2 < 1
        return hits

    def with_other_work(count, v):
        return np.tanh(v * darts(count))

    assert "runs unjitted" in fusec.jit(darts).explain(100).breaks[0]
    assert "between kernels" in fusec.jit(with_other_work).explain(100, np.ones(9)).breaks[0]
