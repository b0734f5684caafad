"""Whatever the plain function can do, the jitted one does too, and `explain` says how."""

import math
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fusec
from fusec.api import breaks
from fusec.frontends.numpy import tracer

X = np.array([3.0, -1.0, 4.0, 1.5])
SCOPE = {"np": np, "math": math, "time": time, "pd": pd, "xr": xr}


@pytest.fixture(params=["traced", "unjitted"])
def either_way(request, monkeypatch):
    """Runs a test with single-use traces, which small arrays would not get, and without."""
    if request.param == "traced":
        monkeypatch.setattr(tracer, "BYTES_TO_REPAY_TRACING", 0)


def function_of(statements, parameters="x"):
    *steps, result = statements.split("; ")
    lines = "".join(f" {line}\n" for line in [*steps, f"return {result}"])
    exec(f"def f({parameters}):\n{lines}", scope := dict(SCOPE))
    return scope["f"]


NOT_COMPILED = """
math.gamma(x[0]) | 1 / float(x[0]) | x + int(x[0]) | x.tolist() | x.strides | x.view(np.int64)
x.ravel("K") | x[True] | np.array(x, order="A") | np.pad(x, 1, "median") | x.astype(str)
x[x > 0][1] | np.bincount(x.argsort()) | np.ma.masked_less(x, 0).mean() | x.astype(np.longdouble)
y = x * 2; y.sort(); y | y = np.empty(2, object); y[0] = x.sum(); y | np.add.reduceat(x, [0, 2])
y = np.logspace(0, 1, 4); y[0] = x[1]; y | y = np.geomspace(1, 2, 4); y += x; y
y = np.ndarray(4, buffer=x); y[0] = 7; x | np.vectorize(lambda t: t + 1)(x)
np.apply_along_axis(lambda t: t.max(), 0, x) | np.fromiter(iter(x), float)
time.sleep(0); x += 1; x[x > 0] + x[x > 0][::-1] | sorted(x) | x.tobytes() | list(x.flat)
np.datetime64("2020-01-01") + x.astype(int) | np.rec.fromarrays([x, x]).f1 | hash(x[0])
bytes(x.astype(int)) | memoryview(x)[0] = 5.0; x + 1 | np.frombuffer(x, "u1") | np.from_dlpack(x)
"""


@pytest.mark.parametrize("statements", NOT_COMPILED.strip().replace("\n", " | ").split(" | "))
def test_nothing_is_refused(statements, either_way):
    plain = function_of(statements)
    jitted = fusec.jit(plain)
    for x in (X, X + 1):
        ours, theirs = x.copy(), x.copy()
        actual, expected = jitted(ours), plain(theirs)
        assert type(actual) is type(expected)
        np.testing.assert_equal((actual, ours), (expected, theirs))
    assert not any("tracing raised" in line for line in jitted.explain(X.copy()).breaks)


LABELLED = """
s * 2 + x | x * s | np.exp(s) | np.where(s > 0, s, x) | s - s[::-1] | np.sum(s) | s.mean() * x
np.tanh(s.to_numpy()) + x | frame["a"] * x + frame.b | frame @ x[:2] | x @ frame | frame.values * 2
frame["c"] = x * 2; frame | s += x; s | x += s; x | pd.Series(x * 2).cumsum() | s[x > 0] | x[s > 0]
frame.groupby(x > 2).sum() | np.asarray(frame).sum(0) | np.dot(s, x) | len(frame) * x | x < s
np.mean(field) | s.index[x.argmax()] | frame.iloc[1:] * x[1]
field * x | x - field | np.sqrt(abs(field)).mean("t") | field.values[0] = x[1]; field
xr.DataArray(x + 1, dims="t") * field | np.concatenate([s, x]) | x[0] * s | float(x[0]) + field
"""


@pytest.mark.parametrize("statements", LABELLED.strip().replace("\n", " | ").split(" | "))
def test_pandas_and_xarray(statements, either_way):
    def outcome(function):
        s, frame = pd.Series(X + 1, list("abcd")), pd.DataFrame({"a": X, "b": -X})
        given = X.copy(), s, frame, xr.DataArray(X * 3, {"t": [1, 2, 3, 4]})
        return [(type(x), repr(x)) for x in (function(*given), function(*given), *given)]

    plain = function_of(statements, "x, s, frame, field")
    assert outcome(fusec.jit(plain)) == outcome(plain)


def test_explain_lists_every_break():
    f = function_of("time.sleep(0); y = (x * 2).tolist(); z = x + 1; z.tobytes(), y")
    lines = [line.split(":")[1] for line in fusec.jit(f).explain(X).breaks]
    assert lines == ["2", "3", "5"]


def test_only_large_arrays_get_single_use_traces(monkeypatch):
    def by_elements(x):
        time.sleep(0)
        return sum(x[n].tobytes()[0] for n in range(20))

    traced, run = [], breaks.Breaks.commit
    monkeypatch.setattr(breaks.Breaks, "commit", lambda *a, **k: traced.append(1) or run(*a, **k))

    def is_traced(function, x):
        traced.clear()
        np.testing.assert_equal(function(x), function.__wrapped__(x))
        return bool(traced)

    whole, large = fusec.jit(function_of("time.sleep(0); x * 2 + 1")), np.ones(1 << 20)
    assert [is_traced(whole, x) for x in (X, large, X, large)] == [False, True, False, True]
    assert "small" in whole.explain(X).breaks[0]
    by_elements = fusec.jit(by_elements)
    assert [is_traced(by_elements, large) for _ in range(2)] == [True, False]


def test_a_break_is_not_looked_for_at_every_new_shape():
    jitted = fusec.jit(function_of("(x * 2).tobytes()"))
    for x in map(np.ones, range(2, 200)):
        assert jitted(x) == (x * 2).tobytes()
    assert len(jitted._variants) == tracer.MOST_BROKEN_SHAPES + 1
