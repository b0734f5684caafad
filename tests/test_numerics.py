"""The rules of docs/numerics.md, each with a case that some compiler has got wrong."""

import math
import mmap

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, assert_same, check_exact

import fusec
from fusec import nn

pytestmark = pytest.mark.usefixtures("target")

EDGES = np.float32([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, -1e-40, 3e38, 89, 1 / 7, 300])
EXACT = {
    "no fast math": lambda x: np.isnan(x / x),
    "times zero": lambda x: x * 0,
    "plus zero": lambda x: x + 0,
    "minus itself": lambda x: x - x,
    "relu keeps NaN": lambda x: np.isnan(np.maximum(x, 0)) & np.isnan(np.minimum(0, x)),
    "times a fill": lambda x: x * np.full_like(x, 3),
    "hidden overflow": lambda x: np.isinf(x.astype(np.float16) * x.astype(np.float16)),
    "select beside a zero": lambda x: (np.where(x < 0, x, 0), np.where(x > -0.0, x, -0.0)),
    "lossy casts": lambda x: x.astype(np.float16).astype(np.float32),
    "dropped broadcast": lambda x: x * np.ones((2, len(x)), np.float32),
    "no contraction": lambda x: x * x - np.float32(1 / 49),
    "float64 relu and clip": lambda x: np.clip(np.maximum(x.astype(np.float64), 0.5), 1, 6),
    "reversed and strided": lambda x: x[::-3] - 2,
    "floored division": lambda x: (x // 0.3, x % -0.3, np.fmod(x, 0.3), 1 // x),
    "rounding": lambda x: (np.rint(x), np.floor(x), np.ceil(x), np.trunc(x), np.sign(x)),
}


@pytest.mark.parametrize("name", EXACT)
def test_ieee_values_stay(name):
    check_exact(EXACT[name], np.tile(EDGES, 7))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    generator = np.random.default_rng(0)
    a, b = (
        generator.standard_normal((2, 50_000)) * 10.0 ** generator.integers(-9, 9, (2, 50_000))
    ).astype(dtype)
    near_multiples = np.nextafter(b * generator.integers(1, 1000, len(b)).astype(dtype), 0)
    edges = EDGES.astype(dtype)
    for x, y in ((a, b), (near_multiples, b), (edges[:, None], edges)):
        check_exact(lambda x, y: (np.fmod(x, y), x % y, x // y), x, y)


def test_log_of_exp_overflows():
    assert fusec.jit(lambda x: np.log(np.exp(x)))(np.float32([89]))[0] == np.inf


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_at_every_op(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for got, wanted in zip(*(f(x, x[::-1]) for f in (fusec.jit(_narrow), _narrow)), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


def _narrow(a, b):
    scaled = (a.astype(np.float32) * np.float32(1.001)).astype(a.dtype)
    return (
        a * a + b,
        np.sqrt(a) / b,
        scaled,
        np.maximum(-a, abs(b)),
        a * a.dtype.type(4),
        a * a.dtype.type(0.25),
    )


def test_a_nan_with_a_long_payload_stays_nan_in_bfloat16():
    def narrowed(a, x):
        wide = a.astype(np.float32)
        return (wide + x).astype(a.dtype), np.where(a > 0, x, wide).astype(a.dtype)

    x = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]).view(np.float32)
    assert np.isnan(np.float32(fusec.jit(narrowed)(np.ones(3, ml_dtypes.bfloat16), x))).all()


def test_float64_rounds_to_float16_once():
    halves = np.arange(1 << 15, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[:-1] + halves[1:]) / 2
    check_exact(
        lambda x: x.astype(np.float16),
        np.concatenate([ties, ties * (1 + 2**-40), ties * (1 - 2**-40)]),
    )


def test_clipping_bfloat16_gives_numpy_s_type():
    x = np.arange(-3, 4).astype(ml_dtypes.bfloat16)
    assert fusec.jit(lambda x: np.clip(x, -2, 2))(x).dtype == np.clip(x, -2, 2).dtype


def test_narrow_sums_accumulate_wide():
    assert fusec.jit(np.sum)(np.ones(10_000, np.float16)) == 10_000


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_does_not_cancel(axis):
    x = np.moveaxis(np.tile(np.float32([40000, 40001, 40002, 40003]), (300, 1)), 1, axis).copy()
    assert_same(fusec.jit(lambda x: x.var(axis))(x), np.full(300, 1.25, np.float32))


def test_layer_norm_does_not_cancel():
    result = fusec.jit(nn.layer_norm)(np.float32([40000, 40001, 40002, 40003]))
    assert_close(result, np.array([-1.5, -0.5, 0.5, 1.5]) / math.sqrt(1.25 + 1e-5))


def test_variance_survives_an_outlier_in_the_first_row(normal):
    x = normal(100_000, 3)
    x[0] = 1e8
    assert_close(fusec.jit(lambda x: x.var(0))(x), x.astype(np.float64).var(0), 2e-7)


@pytest.mark.huge
def test_long_means():
    mean = fusec.jit(lambda x, axis: x.mean(axis))
    assert mean(np.ones(10**8, np.float32), None) == 1
    assert_same(mean(np.ones((2 * 10**7, 2), np.float32), 0), np.float32([1, 1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 3_000_001), 1), ((9, 200_003), 1), ((200_003, 19), 0), ((64, 999), 1)]
)
def test_sums_are_as_accurate_as_pairwise(dtype, shape, axis):
    total = fusec.jit(lambda x: x.sum(axis))
    for x in (np.full(shape, 0.1, dtype), np.random.default_rng(0).random(shape, dtype)):
        rows = np.moveaxis(x, axis, -1).copy()
        exact = np.array([math.fsum(row) for row in rows.astype(np.float64)])
        allowed = max(2 * np.abs(rows.sum(-1) - exact).max(), np.spacing(dtype(exact.max())))
        assert np.abs(total(x) - exact).max() <= allowed


def test_sums_keep_infinities_and_nan():
    x = np.ones((4, 100_000))
    x[1, 5], x[2, 7], x[3, [1, -1]] = np.inf, np.nan, [np.inf, -np.inf]
    check_exact(lambda x, y: (x.sum(1), y.sum(0), x.max(1), y.min(0)), x, x.T.copy())


def test_logsumexp_of_minus_infinity():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 0], [1000, 1000]])
    assert_close(fusec.jit(lambda x: nn.logsumexp(x, -1))(x), [-np.inf, np.inf, 1000 + math.log(2)])


def test_transposes_of_a_cube(normal):
    check_exact(lambda x: x.transpose(1, 2, 0).transpose(1, 2, 0) + 1, normal(5, 5, 5))


def test_reads_see_old_values_during_a_write(normal):
    def fold(x):
        x += x[::-1]

    x = normal(100_001)
    expected = x + x[::-1]
    fusec.jit(fold)(x)
    assert_same(x, expected)


@pytest.mark.parametrize(
    "function", [lambda x: x * 1, lambda x: x.copy(), lambda x: x.astype("f8").astype("f4")]
)
def test_results_do_not_alias_inputs(normal, function):
    x = normal(10)
    assert not np.shares_memory(fusec.jit(function)(x), x)


@pytest.mark.filterwarnings("ignore:Mean of empty")
def test_empty_and_rank_zero(normal):
    check_exact(lambda x: (x.mean(), x.sum(0), x.prod(0), x + 1, x.max(1)), normal(0, 3))
    check_exact(lambda x: x.sum().max(), np.float32([1, 2]))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint8, np.uint64])
def test_integers_wrap_and_never_trap(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, 0, 1, 2, 7, 65, *([-1, -7] if info.min else [])], dtype)

    def operations(a, b):
        return a // b, a % b, np.fmod(a, b), a * b, a - b, abs(a), a << b, a >> b, a**3, a.sum(0)

    check_exact(operations, values[:, None], values)
    check_exact(lambda a: (a + 1 > a, a * a >= 0, (a * 4) >> 2), values)


@pytest.mark.huge
def test_more_than_two_billion_elements():
    length = (1 << 31) + 1000
    x = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), np.uint8)
    x[-3] = 9
    assert_same(
        fusec.jit(lambda x: (x.argmax(), x[-5:] + 1))(x), (np.int64(length - 3), x[-5:] + 1)
    )


def test_argmax_takes_the_first_of_ties_and_any_nan():
    x = np.zeros((3, 50_000), np.float32)
    x[0, [40_000, 123]], x[1, [7, 900]] = 5, [np.inf, np.nan]
    check_exact(lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), x.argmax()), x)


def test_an_index_outside_the_table_is_an_error_and_writes_nothing(normal):
    @fusec.jit
    def add_rows(total, table, rows):
        total += table[rows]

    total, table = np.zeros((2, 4), np.float32), normal(3, 4)
    for rows in ([0, 3], [-4, 0], [1 << 40, 0]):
        with pytest.raises(
            fusec.FusecError, match=r"test_numerics.py:\d+:\d+: an index is out of bounds"
        ):
            add_rows(total, table, np.array(rows))
        assert not total.any()
    add_rows(total, table, np.array([-3, 2]))
    assert_same(total, table[[0, 2]])


def test_a_value_is_the_same_in_every_lane_and_tail():
    result = fusec.jit(lambda x: np.exp(x) * np.tanh(x) + x)(np.full(100_003, 0.7321, np.float32))
    assert len(set(result.tolist())) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint32])
def test_shifts_by_constants_within_and_past_the_width(dtype):
    x, bits = np.array([-128, -3, 0, 77]).astype(dtype), np.iinfo(dtype).bits
    counts = np.array([0, 3, bits - 1, bits, -1]).astype(dtype).tolist()
    check_exact(lambda x: tuple(y for n in counts for y in (x << int(n), x >> int(n))), x)
