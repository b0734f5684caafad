"""A fold makes no overflow that the unfolded graph lacks."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from support import assert_same
from weighted import folded, model, op_names

import fusec
from fusec.api import saved
from fusec.dialects.function import entry_function
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.nn.channels import BatchNorm
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.transforms.reference import evaluate_concrete

TYPES = [np.float16, bfloat16, np.float32, np.float64]


def convolved(kind, x, w):
    w = w.transpose([1, 0]) if kind is Conv else w
    y = x.reshape((*x.shape, 1)).apply(kind, w.reshape((*w.shape, 1)))
    return y.reshape(y.shape[:2])


PRODUCTS = {
    "matmul": lambda x, w: x.apply(MatMul, w),
    "weights first": lambda x, w: (
        w.transpose([1, 0]).apply(MatMul, x.transpose([1, 0])).transpose([1, 0])
    ),
    "conv": lambda x, w: convolved(Conv, x, w),
    "transposed conv": lambda x, w: convolved(ConvTranspose, x, w),
    "contract": lambda x, w: x.reshape((*x.shape, 1)).apply(
        Contract, w.reshape((1, *w.shape)), axes=(1,)
    ),
}
"""Each is x @ w."""
LAYERS = [
    (name, dtype)
    for name in PRODUCTS
    for dtype in TYPES
    if name != "contract" or np.dtype(dtype).itemsize > 2
]


def top(dtype):
    """The largest power of two."""
    return 2.0 ** (finfo(dtype).maxexp - 1)


def near_the_top(dtype, product):
    """Rows whose terms cancel, beside one whose sum a bias cancels."""
    x, w = np.zeros((4, 16)), np.eye(16)
    x[1:, :2], w[1, 0], w[1, 1] = (top(dtype), -top(dtype)), 1, 0
    x[0, 2] = top(dtype) / 64
    x, w = x.astype(dtype), w.astype(dtype)
    return x, lambda build, **weights: model(
        lambda x, w, **rest: build(PRODUCTS[product](x, w), **rest),
        x,
        w=w,
        **{name: np.broadcast_to(each, 16).astype(dtype) for name, each in weights.items()},
    )


@pytest.mark.parametrize(("product", "dtype"), LAYERS)
def test_terms_that_cancel(product, dtype):
    x, make = near_the_top(dtype, product)
    module = make(lambda y, s, t: y * s + t, s=6, t=1)
    assert "graph.mul" not in op_names(folded(module)[0])
    expected = np.ones((4, 16))
    expected[0, 2] += top(dtype) / 64 * 6
    assert_same(fusec.compile(module)(x), expected.astype(dtype))


@pytest.mark.parametrize(("product", "dtype"), LAYERS)
def test_a_bias_that_cancels_the_sum(product, dtype):
    x, make = near_the_top(dtype, product)
    b = -top(dtype) / 64 * 0.75 * (np.arange(16) == 2)
    expected = np.zeros((4, 16)) + b * 128
    expected[0, 2] = top(dtype) / 2
    assert_same(fusec.compile(make(lambda y, b: (y + b) * 128, b=b))(x), expected.astype(dtype))


def test_a_saved_model_keeps_its_headroom_on_any_placement(tmp_path, target):
    x, make = near_the_top(np.float32, "matmul")
    saved.save(entry_function(folded(make(lambda y, s: y * s, s=6))[0]), tmp_path)
    for placement in "native", "library", "unfused":
        y = fusec.compile(tmp_path, placement={"matmul": placement})(x)
        assert_same(y[1:], np.zeros((3, 16), np.float32))


def test_merged_layers_take_the_larger_headroom():
    x = np.float32([[2.0**127, -(2.0**127)]] * 4)

    def build(x, v, w):
        return x.apply(MatMul, v) * 0.5, x.apply(MatMul, w) * 40

    module = model(build, x, v=np.ones((2, 8), np.float32), w=np.ones((2, 8), np.float32))
    assert op_names(folded(module)[0]).count("graph.matmul") == 1
    assert_same(fusec.compile(module)(x), (np.zeros((4, 8), np.float32),) * 2)


def test_the_rounding_of_large_f16_weights_does_not_overflow():
    x, w = np.float16([[49152, -16384]]), np.float16([[4000] * 8, [12000] * 8])
    module = model(lambda x, w, s: x.apply(MatMul, w) * s, x, w=w, s=np.full(8, 1.3, np.float16))
    assert_same(fusec.compile(module)(x), np.zeros((1, 8), np.float16))


def test_a_shift_that_absorbs_the_sum_is_not_folded_away():
    x, w = np.float16([[10]]), np.ones((1, 8), np.float16)
    module = model(lambda x, w: (x.apply(MatMul, w) + 60000 - 60000) * 10000, x, w=w)
    assert_same(fusec.compile(module)(x), np.zeros((1, 8), np.float16))


def test_a_headroom_that_is_no_power_of_two_is_an_error():
    text = """
    func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
      %y = graph.matmul %x, %x attributes {headroom = 3}
      func.return %y : tensor<2x2xf32>
    }"""
    with pytest.raises(fusec.FusecError, match="'headroom' must be a power of two"):
        fusec.compile(text)(np.ones((2, 2), np.float32))


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_at_the_edge_of_the_range(seed):
    """What the unfolded graph keeps a factor of two within the range stays finite."""
    rng = np.random.default_rng(seed)
    product, dtype = LAYERS[rng.integers(len(LAYERS))]
    x = rng.integers(-2, 3, (64, 4)) * top(dtype) / 2.0 ** rng.integers(2, 12, (64, 1))
    x = x.astype(dtype)
    vectors = {
        "before": 2.0 ** rng.integers(-3, 1, 4),
        "w": rng.integers(-1, 2, (4, 8)),
        "b": rng.integers(-2, 3, 8) * top(dtype) / 2.0 ** rng.choice([8, 40]),
        "gamma": rng.choice([-12, -1, 0.5, 3, 48], 8),
        "variance": 4.0 ** rng.integers(0, 2, 8),
    }

    def build(x, before, w, b, gamma, variance):
        y, one = PRODUCTS[product](x * before, w) + b, variance / variance
        return y.builder.results(BatchNorm, y, gamma, one, b, variance, training=False)[0]

    module = model(build, x, **{name: each.astype(dtype) for name, each in vectors.items()})
    with np.errstate(all="ignore"):
        (unfolded,) = evaluate_concrete(entry_function(module), [x], False)
    fits = np.abs(unfolded.astype(float)) <= top(dtype)
    assert fits.any() and np.isfinite(fusec.compile(module)(x).astype(float))[fits].all()
