"""Sorts, medians and quantiles, against NumPy."""

import warnings

import numpy as np
import pytest
from support import as_tuple

import fusec
from fusec.dialects.graph.ordering import merge_exchange

METHODS = (
    "linear lower higher midpoint nearest inverted_cdf averaged_inverted_cdf closest_observation"
    " interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased"
)


def drawn(shape, dtype="f8", nans=0.0):
    """Returns an array with ties and extreme values, and with NaN in some of its rows."""
    random, kind = np.random.default_rng(0), np.dtype(dtype).kind
    if kind != "f":
        top = 2 if kind == "b" else 256
        pool = random.integers(0, top, 50 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
        return random.choice(pool, shape)
    x = (random.normal(size=shape).round(1) + 0).astype(dtype)
    x[random.random(shape) < nans] = random.choice([np.nan, -np.nan])
    return np.where(abs(x) > 2.5, x * np.inf, x) if nans else x


def check(function, *arguments, **options):
    jitted = fusec.jit(function, strict=True, **options)
    with warnings.catch_warnings(action="ignore"):
        expected = as_tuple(function(*arguments))
    for got, wanted in zip(as_tuple(jitted(*arguments)), expected, strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_array_equal(got, wanted, strict=True)
    return jitted


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "u8", "i4", "u4", "i1", "u2", "?"])
def test_every_type(dtype):
    def f(x):
        return np.sort(x), x.argsort(kind="stable"), np.median(x, 1), np.median(x[:, :6], 1)

    check(f, drawn((9, 150), dtype, nans=0.005))


def test_axes_and_sorting_in_place():
    def f(x):
        y = x * 2
        y[1:, ::2].sort(axis=0)
        return (
            y,
            np.sort(x, None),
            np.argsort(x, 1, stable=True),
            np.median(x, (2, 0), keepdims=True),
        )

    check(f, drawn((5, 4, 7), "f4", nans=0.02))


def test_short_rows_on_the_numba_target():
    check(lambda x: np.sort(x), drawn((3, 21), "f4", nans=0.1), target="numba")


def test_zeros_keep_their_signs():
    x = np.array([0.0, -0.0, 1, -0.0, 0.0, -0.0])
    assert np.signbit(fusec.jit(np.sort, strict=True)(x)).sum() == 3


def test_one_trace_serves_any_length():
    jitted = fusec.jit(lambda x, q: (np.sort(x), np.median(x), np.percentile(x, q)), strict=True)
    for length, q in (2, 10.0), (3, 99.5), (16, 100.0), (17, 0.0), (1001, 33.0):
        x = drawn(length)
        np.testing.assert_equal(jitted(x, q), (np.sort(x), np.median(x), np.percentile(x, q)))


def test_the_unrolled_networks_sort():
    for length in range(1, 33):
        wires = np.random.default_rng(length).random((length, 4000))
        for i, j in merge_exchange(length):
            wires[[i, j]] = np.sort(wires[[i, j]], 0)
        assert (np.diff(wires, axis=0) >= 0).all()


@pytest.mark.parametrize("method", METHODS.split())
def test_the_methods_of_quantiles(method):
    def f(x, q):
        return np.quantile(x, q, 1, method=method), np.percentile(x[0], 37.5, method=method)

    check(f, drawn((6, 40), "f4", nans=0.01), np.array([0, 0.01, 0.25, 0.3125, 0.5, 0.99, 1]))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_the_types_of_quantiles(dtype):
    def f(x):
        shares = (1, 0.5, np.float32(0.3), [0.1, 0.7], [0, 1])
        return tuple(np.quantile(x, q, 0, keepdims=True) for q in shares)

    check(f, drawn((5, 20), dtype) // 4)


@pytest.mark.parametrize("length", [5, 50])
def test_nan_is_skipped(length):
    x = drawn((12, length))
    x[drawn(x.shape) > 0.3], x[3] = np.nan, np.nan
    check(lambda x: (np.nanmedian(x, 1), np.nanmedian(x), np.nanpercentile(x, [20, 85], 1)), x)


def test_empty_arrays():
    check(lambda x: (np.sort(x), np.argsort(x), np.median(x, 1), np.median(x, 0)), np.ones((3, 0)))
    with pytest.raises(IndexError):
        fusec.jit(lambda x: np.quantile(x, 0.5))(np.ones(0))


@pytest.mark.parametrize("q", [-1.0, 100.5, np.nan])
def test_a_percentile_out_of_range(q):
    jitted = check(np.percentile, drawn(9), 50.0)
    with pytest.raises(ValueError):
        jitted(drawn(9), q)


def test_short_rows_are_partitioned():
    x = drawn((30, 11))
    values, at = fusec.jit(lambda x: (np.partition(x, 4), x.argpartition([4])), strict=True)(x)
    for y in values, np.take_along_axis(x, at, 1):
        np.testing.assert_array_equal(np.sort(y), np.sort(x))
        assert (y[:, :4] <= y[:, 4:5]).all() and (y[:, 4:] >= y[:, 4:5]).all()


@pytest.mark.parametrize(
    ("shape", "target"), [((300_001,), "cpu"), ((2, 300_000), "cpu"), ((700, 40), "numba")]
)
def test_rows_that_numpy_may_be_handed(shape, target):
    def f(x):
        return np.sort(x), np.nanmedian(x, -1), np.quantile(x, np.linspace(0, 1, 12), -1)

    x = drawn(shape)
    x.reshape(-1)[-9 if x.ndim > 1 else len(x) :] = np.nan
    check(f, x, target=target)


@pytest.mark.parametrize("types", ["i8 i8", "u1 i4", "f8 f4", "i4 f8", "u8 i8"])
def test_isin_of_a_long_table(types):
    random = np.random.default_rng(0)
    x, table = (random.integers(0, 250, 200).astype(each) for each in types.split())
    if x.dtype.kind == "f":
        x[:3], table[:3] = [np.nan, -0.0, np.inf], [0.0, np.nan, np.inf]
    found = fusec.jit(lambda x, table: np.isin(x.reshape(10, 20), table), strict=True)(x, table)
    np.testing.assert_array_equal(found, np.isin(x.reshape(10, 20), table), strict=True)
