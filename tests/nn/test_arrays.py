"""Top-k, gathers and segment sums, ops with hundreds of operands, and ordering."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, check_jitted_and_plain, gradients, lowered

import fusec
from fusec import nn
from fusec.dialects.nn import labels as labelled

pytestmark = pytest.mark.usefixtures("target")


@pytest.mark.parametrize(
    ("shape", "k", "axis"),
    [
        ((301, 8), 2, -1),
        ((33, 1000), 5, -1),
        ((5, 10_007), 50, -1),
        ((70, 9), 70, 0),
        ((2, 8400), 1030, -1),
        ((2049, 3), 1025, 0),
        ((4099,), 1, 0),
    ],
)
def test_top_k_is_a_stable_sort_s_start(normal, shape, k, axis):
    x = np.rint(normal(*shape) * 20)
    x.flat[[3, 50, 51, -1]] = np.inf, np.nan, -np.inf, np.nan
    # NaN is the greatest, so it goes first.
    order = np.argsort(
        np.nan_to_num(-x.astype(np.float64), nan=-np.inf, neginf=-1e99), axis, "stable"
    )
    indices = order.take(range(k), axis)
    assert_same(fusec.jit(nn.top_k)(x, k, axis), (np.take_along_axis(x, indices, axis), indices))


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, np.int8, np.uint32])
def test_the_least_k_of_any_type(normal, dtype):
    x = np.abs(normal(3, 77) * 9).astype(dtype)
    indices = np.argsort(x.astype(np.float64), -1, "stable")[:, :4]
    assert_same(fusec.jit(lambda x: nn.top_k(x, 4, largest=False)[1])(x), indices)


def test_top_k_of_no_rows(normal):
    expected = np.empty((0, 3), np.float32), np.empty((0, 3), np.int64)
    for top_k in (nn.top_k, jitted := fusec.jit(nn.top_k)):
        jitted(normal(4, 20), 3)
        assert_same(top_k(normal(0, 20), 3), expected)


@pytest.mark.parametrize(
    ("shape", "row"), [((7, 43), (300,)), ((1001,), ()), ((500,), (3,)), ((1,), (5, 4))]
)
def test_a_segment_sum_is_the_gradient_of_a_gather(normal, shape, row):
    labels, table = np.random.default_rng(0).integers(19, size=shape), normal(20, *row)
    dy = normal(*shape, *row)
    assert_same(fusec.jit(lambda table, labels: table[labels])(table, labels), table[labels])
    expected = gradients(lambda table: table[labels], dy, table)
    check_jitted_and_plain(
        lambda dy, labels: nn.segment_sum(dy, labels, 20), [dy, labels], expected, None
    )


def test_segment_sums_of_integers_columns_and_nothing(normal):
    total = fusec.jit(lambda x, labels: nn.segment_sum(x, labels, 3))
    x, labels = np.arange(400, dtype=np.int16).reshape(20, 20).T, np.arange(20) % 2
    assert_same(total(x, labels), np.int16([x[::2].sum(0), x[1::2].sum(0), np.zeros(20)]))
    assert_same(total(x[:0], labels[:0]), np.zeros((3, 20), np.int16))
    for label in (-1, 3):
        with pytest.raises(fusec.FusecError, match="out of bounds"):
            total(x, np.where(labels, label, 0))


@pytest.mark.parametrize(
    ("dtype", "segments"), [("f4", 40), ("f8", 40), ("f4", 100), ("f8", 100)], ids=str
)
def test_long_segments_stay_accurate(monkeypatch, tmp_path, dtype, segments):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))  # Stored programs have the usual limit.
    monkeypatch.setattr(labelled, "MOST_WIDE_ACCUMULATORS", 100)
    lengths = [0, 20_000, 1, 16, 17, 0, 9000, 18, 3]
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(9) * 4, lengths))
    x = np.tile(np.array([0.1, -0.7], dtype), (len(labels), 1))
    x[labels == 28, 1], x[labels == 32, 1] = np.inf, np.nan
    expected = [[math.fsum(column) for column in x[labels == n].T] for n in range(segments)]
    found = fusec.jit(nn.segment_sum)(x, labels, segments)
    np.testing.assert_allclose(found, expected, 2 * np.finfo(dtype).eps)


def test_add_n_of_hundreds(normal):
    arrays, jitted = [normal(9000) for _ in range(200)], fusec.jit(nn.add_n)
    assert_same(jitted(arrays), sum(arrays))
    assert lowered(jitted, arrays) == (1, 0)


def test_concat_and_split_of_hundreds(normal):
    arrays = [normal(3, 1 + n % 50 * 5 + 130) for n in range(200)]
    join = fusec.jit(lambda arrays: np.concatenate(arrays, 1))
    assert_same(whole := join(arrays), np.concatenate(arrays, 1))
    assert lowered(join, arrays) == (1, 0)
    cut = fusec.jit(lambda x: tuple(part * 2 for part in np.split(x, 200)))
    assert_same(
        cut(flat := whole.ravel()[:100_000]), tuple(part * 2 for part in np.split(flat, 200))
    )
    assert lowered(cut, flat) == (1, 0)


def test_after_keeps_what_it_waits_for_and_runs_later(normal):
    @fusec.jit
    def update(x, table, rows):
        x[...] = nn.after(x + 1, table[rows])

    x, table = normal(50_000), normal(4, 50_000)
    expected = x + 1
    update(x, table, np.array([0, 3]))
    with pytest.raises(fusec.FusecError, match="out of bounds"):
        update(x, table, np.array([0, 4]))
    assert_same(x, expected)
    ordered = fusec.jit(lambda a, b: ((first := a * 2), nn.after(b, first) * 3))
    assert_same(ordered(x, table), (x * 2, table * 3))
    assert lowered(ordered, x, table)[0] == 2


def test_a_sum_along_the_rows_that_are_scattered(target):
    compiled = fusec.compile("""
    !t = tensor<3x1xi32>
    func.func @main(%x: tensor<1x1xi32>, %k: !t, %at: tensor<3xi64>) -> (tensor<1xi32>, !t) {
      %c = graph.concat %x, %x, %x
      %y = graph.maximum %c, %k
      %total = graph.sum %y {axes = [0]}
      %sums = graph.scatter_add %y, %at {length = 3}
      %z = graph.sub %y, %sums
      func.return %total, %z : tensor<1xi32>, !t
    }""")
    total, rest = compiled(np.int32([[4]]), np.int32([[5], [6], [7]]), np.int64([0, 0, 1]))
    assert_same(total, np.int32([18]))
    assert_same(rest, np.int32([[-6], [-1], [7]]))
