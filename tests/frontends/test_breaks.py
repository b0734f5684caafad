"""Functions whose traces cannot be reused still do just what the plain ones do."""

import array
import concurrent.futures
import contextlib
import functools
import gc
import io
import itertools
import logging
import queue
import random
import signal
import threading
import time
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import scipy.interpolate
import scipy.optimize
import scipy.sparse
import scipy.special
import scipy.stats
from support import assert_close, assert_same

import fusec
from fusec.api import breaks
from fusec.frontends.numpy import tracer
from fusec.targets.cpu import engine

X = np.arange(4.0)


@pytest.fixture(autouse=True)
def _trace_small_arrays_too(monkeypatch):
    monkeypatch.setattr(tracer, "BYTES_TO_REPAY_TRACING", 0)


def random_numbers(jit):
    class Jitter:
        def __call__(self, x):
            return x + random.random() + np.random.rand(4)

    noise, generator = scipy.stats.norm(), np.random.default_rng(1)
    noise.random_state = np.random.default_rng(0)
    random.seed(0), np.random.seed(0)
    f = jit(lambda x: Jitter()(x) + noise.rvs(size=x.shape) + generator.normal(x))
    return f(X), f(X), random.random()


def unseeded_generators(jit):
    makers = np.random.default_rng, lambda: np.random.Generator(np.random.SFC64())
    functions = [jit(lambda x, make=make: x + make().random(4)) for make in makers]
    return [(f(X) != f(X)).all() for f in functions]


def iterator_that_reuses_its_buffer(jit):
    def batches(buffer):
        while True:
            buffer += 1
            yield buffer

    stream = batches(np.zeros(4))
    f = jit(lambda x: next(stream) * x - next(stream))
    return f(X), f(X)


def text(jit):
    f = jit(lambda x: (f"loss {x.sum():.2f}", str(x * 2), repr([x[0]]), f"{float(x.max())}"))
    return f(X), f(X + 1)


def objects_that_outside_code_keeps(jit):
    def f(x):
        y, items = x * 2, []
        mailbox.put((y, items))
        y += 1
        items.append(y[1:])
        return y

    mailbox, f = queue.Queue(), jit(f)
    results = [(f(x), *mailbox.get()) for x in (X, X + 1)]
    return results, [(a is b, np.shares_memory(a, c[0])) for a, b, c in results]


def outside_code_changes_what_it_is_given(jit):
    def f(x, generator):
        y, order, before = x + 1, [0, 1, 2, 3], x * 3
        generator.shuffle(y), generator.shuffle(x), generator.shuffle(order)
        return y * x, y[order], before

    return jit(f)(x := X + 0, np.random.default_rng(0)), x


def callbacks(jit):
    def f(x):
        calls, centre = 0, x * 2

        def loss(k):
            nonlocal calls
            calls += 1
            return ((centre - k) ** 2).sum()

        best = scipy.optimize.minimize_scalar(loss).x
        return x - best, calls, list(pool.map(loss, [1.0, 2.0]))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return jit(f)(X)


def a_librarys_functions_and_objects(jit):
    spline = scipy.interpolate.CubicSpline([0, 1, 2], [1, 2, 5])
    matrix = scipy.sparse.csr_array(np.eye(4)[::-1])
    f = jit(lambda x: spline(x * 2) + scipy.special.softmax(x) + matrix @ x + x @ matrix)
    first, spline.c = f(X), spline.c * 2
    return first, f(X)


def things_that_numpy_converts(jit):
    samples = array.array("f", [1, 2, 3, 4])
    f = jit(lambda x: (x.astype("f") * samples, np.asarray(samples) * 2, np.sum(samples)))
    first, samples[0] = f(X), 9
    return [(x, x.dtype) for x in (*first, *f(X))]


def files(jit, tmp_path):
    def f(x):
        table = np.load(tmp_path / "table.npy")
        np.save(tmp_path / "table.npy", table + x)
        return np.sort(table)[::-1] * 2 if table[1] > 2 else table.tolist()

    np.save(tmp_path / "table.npy", X)
    f = jit(f)
    return [f(X) for _ in range(3)]


def overlapping_arrays(jit):
    def f(a, b):
        time.time()
        old = b * 1
        a += 1
        b *= a
        a -= old
        return a + b, old

    flat = np.arange(6.0)
    return jit(f)(flat[:4], flat[2:]), flat


def a_lock(jit):
    def f(x):
        with lock:
            total[...] += x
            held = lock.locked()
        return held, lock.locked()

    lock, total = threading.Lock(), np.zeros(4)
    return jit(f)(X), total


def work_before_an_error(jit):
    def f(x, state, has_break):
        x += 1
        state["n"] += 1
        if has_break:
            time.time()
        raise KeyError(x * 2, state["n"])

    x, state, f, raised = X + 0, {"n": 0}, jit(f), []
    for has_break in (False, True, False):
        with pytest.raises(KeyError) as caught:
            f(x, state, has_break)
        raised.append(caught.value.args)
    return x, state, raised


def handlers(jit):
    def typed(x):
        try:
            return np.sort(-x)
        except Exception:
            return x

    def bare(x):
        try:
            return x + len(np.zeros(len(x) // 2 * 2).tolist()) + time.time() * 0
        except:  # noqa: E722
            return x

    def suppressed(x, at):
        with contextlib.suppress(IndexError):
            return x[at]
        return x

    suppressed = jit(suppressed)
    return jit(typed)(X), jit(bare)(X), [suppressed(X, np.array([k])) for k in (1, 9)]


def introspection(jit):
    def defines(x):
        class Local:
            k = X.sum()

        return x * Local.k

    def generates(x):
        yield x * 2

    return jit(defines)(X), jit(lambda x: eval("x * X"))(X), list(jit(generates)(X))


def dispatch_on_types(jit):
    rate = {"k": 1.0}
    scale = functools.singledispatch(lambda x: x * rate["k"])
    f = jit(lambda x: scale(x) + 1)
    first, rate["k"] = f(X), 3.0
    return first, f(X)


def redirected_output(jit):
    def f(x):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            print(x)
        return text.getvalue()

    return jit(f)(X)


def a_set_that_changes(jit):
    def f(x):
        mine = alias = {0}
        members.add(len(members))
        mine |= members
        return x * members.pop(), sorted(alias), list(members)

    members, f = {1, 2, 3, 8, 9}, jit(f)
    return f(X), f(X)


def a_cache_that_evicts(jit):
    generator = np.random.default_rng(0)
    noise = functools.lru_cache(1)(lambda key: generator.random())
    f = jit(lambda x: x * noise(1) + noise(2))
    return f(X), f(X)


def a_dict_that_is_its_own_attributes(jit):
    class Bunch(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    return jit(lambda x: Bunch(a=x * 2).a)(X)


def what_follows_a_break(jit):
    def f(x, at):
        chosen = x[x > 1]
        time.time()
        x += 1
        try:
            picked = x[at]
        except IndexError:
            picked = None
        return zip(x, "abcd", strict=True), x.item(1), picked, chosen.sum(), curve(2.0)

    curve, f = np.polynomial.Polynomial([1.0, 2.0]), jit(f)
    return [(list(pairs), *rest) for pairs, *rest in (f(X + 0, np.array([k])) for k in (1, 9))]


def iterators_that_leave_the_trace(jit):
    def f(x, file):
        y, table = x * 2, {"a": x + 1}
        file.writelines(f"{y[k]}," for k in range(3))
        file.writelines(itertools.chain(table.keys(), "bc"))
        mailbox.put(bytearray(2))
        return table.items(), (y * k + x for k in itertools.count())

    mailbox, x, file = queue.Queue(), X + 0, io.StringIO()
    items, endless = jit(f)(x, file)
    first, x[0] = next(endless), 9
    return list(items), first, next(endless), file.getvalue(), mailbox.get()


def deep_tuples(jit):
    nested = X
    for _ in range(3000):
        nested = (nested,)
    return jit(lambda x, nested: x * len(nested))(X, nested)


def errors_that_numpy_is_asked_for(jit):
    def f(x):
        with np.errstate(divide="raise"):
            return 1 / x

    with pytest.raises(FloatingPointError):
        jit(f)(X)
    return jit(f)(X + 1)


@pytest.mark.parametrize(
    "history",
    [
        *(random_numbers, unseeded_generators, iterator_that_reuses_its_buffer, text, callbacks),
        *(objects_that_outside_code_keeps, outside_code_changes_what_it_is_given, a_lock, handlers),
        *(a_librarys_functions_and_objects, things_that_numpy_converts, overlapping_arrays),
        *(dispatch_on_types, redirected_output, a_set_that_changes, a_cache_that_evicts),
        *(a_dict_that_is_its_own_attributes, what_follows_a_break, iterators_that_leave_the_trace),
        *(work_before_an_error, introspection, deep_tuples, errors_that_numpy_is_asked_for),
    ],
)
def test_history(history):
    np.testing.assert_equal(history(fusec.jit), history(lambda function: function))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.frombuffer(memoryview(x)),
        lambda x: np.lib.stride_tricks.as_strided(x, (3,), (16,)),
        lambda x: np.from_dlpack(x)[::-1],
        lambda x: np.ctypeslib.as_array(np.ctypeslib.as_ctypes(x))[3:],
    ],
    ids=["frombuffer", "as_strided", "dlpack", "ctypes"],
)
def test_a_view_through_a_foreign_buffer_overlaps_its_array(view):
    def f(left, right, whole, foreign):
        time.time()
        left += 1
        right += 2
        seen = foreign * 1
        foreign *= 3
        return seen, whole * 1, left + right

    def history(function):
        x = np.arange(6.0)
        return function(x[:2], x[4:], x, view(x)), x

    np.testing.assert_equal(history(fusec.jit(f)), history(f))


def test_files_are_read_and_written_by_every_call(tmp_path):
    np.testing.assert_equal(files(fusec.jit, tmp_path), files(lambda f: f, tmp_path))


def noisy(x, generator, state):
    time.sleep(0)
    y = np.tanh(x * 2)
    noise = generator.standard_normal(x.shape)
    x += 1
    state["calls"] += 1
    return y + noise * generator.random()


NOISY_LINE = f"{__file__}:{noisy.__code__.co_firstlineno + 1}:"


def test_kernels_are_reused(target):
    jitted, ours, theirs = fusec.jit(noisy), np.random.default_rng(0), np.random.default_rng(0)
    counts = set()
    for _ in range(3):
        assert_close(jitted(X + 0, ours, {"calls": 0}), noisy(X + 0, theirs, {"calls": 0}))
        counts.add((engine.compiled_count, len(jitted._graph_cache), len(jitted._variants)))
    assert counts == {(engine.compiled_count, 1, 1)}


def test_explain_names_the_line_and_makes_no_store():
    x, state = X + 0, {"calls": 0}
    report = fusec.jit(noisy).explain(x, np.random.default_rng(0), state)
    reason, _, _ = report.breaks
    assert reason.startswith(NOISY_LINE) and "sleep" in reason
    assert reason in str(report) and len(report.kernels) == 1
    np.testing.assert_equal((x, state), (X, {"calls": 0}))
    assert not fusec.jit(lambda x: x * 2).explain(X).breaks


def test_strict_refuses_before_any_effect():
    x, generator, state = X + 0, np.random.default_rng(0), {"calls": 0}
    for _ in range(2):
        with pytest.raises(fusec.FusecError, match="traced on every call") as caught:
            fusec.jit(strict=True)(noisy)(x, generator, state)
        assert caught.value.place.startswith(NOISY_LINE)
    np.testing.assert_equal((x, state), (X, {"calls": 0}))
    assert generator.random() == np.random.default_rng(0).random()
    with pytest.raises(fusec.FusecError, match="runs unjitted"):
        fusec.jit(lambda x: (y for y in x), strict=True)(X)
    with pytest.raises(fusec.FusecError, match="overlaps"):
        fusec.jit(lambda a, b: np.add(a, b, out=a), strict=True)(x[1:], x[:-1])


def test_only_the_calls_that_reach_a_break_are_traced_again(monkeypatch):
    jitted = fusec.jit(lambda x, is_timed: x + (time.time() > 0 if is_timed else 1))
    for is_timed in (True, False):
        assert_same(jitted(X, is_timed), X + 1)
    monkeypatch.setattr(breaks.Breaks, "commit", None)
    assert_same(jitted(X, False), X + 1)


def test_a_signal_handlers_error_ends_a_trace():
    def time_out(*_):
        raise TimeoutError

    def f(x):
        for _ in [None] * 100_000:
            x = x + 1
        calls.append(None)

    calls, before = [], signal.signal(signal.SIGVTALRM, time_out)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            fusec.jit(f)(X)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert not calls


def test_logs_and_warnings_name_the_users_line(caplog):
    def f(x):
        logging.getLogger("user").warning("sum %s", x.sum())
        warnings.warn("careful", stacklevel=1)

    with pytest.warns(UserWarning) as warned:
        fusec.jit(f)(X)
    (record,), line = caplog.records, f.__code__.co_firstlineno
    assert (record.getMessage(), record.funcName, record.lineno) == ("sum 6.0", "f", line + 1)
    assert (warned[0].filename, warned[0].lineno) == (__file__, line + 2)


def test_a_long_loop_of_breaks_frees_what_it_has_finished_with(monkeypatch):
    def f(x, generator):
        time.sleep(0)
        for _ in range(40):
            x = x * 0.5 + generator.random(len(x))
        for _ in range(40):
            x = x * 0.5 + 1
            earlier.append(weakref.ref(x))
        return x, sum(reference() is not None for reference in earlier)

    monkeypatch.setattr(breaks, "MOST_DRAWN_BYTES", 1 << 20)
    jitted, x, earlier = fusec.jit(f), np.ones(1 << 16), []
    jitted(x, np.random.default_rng(0))
    earlier.clear(), gc.collect(), tracemalloc.start()
    try:
        _, alive = jitted(x, np.random.default_rng(0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert alive == 1 and peak < 16 * x.nbytes
