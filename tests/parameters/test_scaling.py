"""Scales and shifts that are folded into layers, against torch and NumPy in float64."""

import numpy as np
import pytest
import torch.nn.functional as F
from ml_dtypes import bfloat16
from support import assert_close, assert_same, tensors
from weighted import folded, model, op_names

import fusec
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.parameters import store_of
from fusec.dialects.nn.channels import BatchNorm
from fusec.dialects.nn.convolution import Conv, ConvTranspose


def norm(x, gamma, beta, mean, variance):
    return x.builder.results(BatchNorm, x, gamma, beta, mean, variance, training=False)[0]


def statistics(normal, count):
    gamma, beta, mean, variance = normal(4, count)
    return {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance**2 + 0.5}


def torch_norm(x, gamma, beta, mean, variance):
    return F.batch_norm(x, *tensors(mean, variance, gamma, beta)).numpy()


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_between_a_scale_and_a_batch_norm(normal, groups, transposed):
    x, s, b, added, stats = (
        normal(2, 4, 5, 5),
        normal(4, 1, 1),
        normal(8),
        normal(8, 1, 1),
        statistics(normal, 8),
    )
    w = normal(4, 8 // groups, 3, 3) if transposed else normal(8, 4 // groups, 3, 3)
    kind, reference = (ConvTranspose, F.conv_transpose2d) if transposed else (Conv, F.conv2d)

    def build(x, s, w, b, added, **stats):
        y = (x * s).apply(kind, w, b, groups=groups, stride=(2, 2), before=(1, 1), after=(1, 1))
        return norm(y + added, **stats)

    module, _ = folded(model(build, x, s=s, w=w, b=b, added=added, **stats))
    assert op_names(module) == [kind.name]
    y = reference(*tensors(x * s.astype(float), w, b), stride=2, padding=1, groups=groups)
    assert_close(fusec.compile(module).reference(x), torch_norm(y + tensors(added)[0], **stats))


def test_a_shared_filter_is_unchanged(normal, target):
    x, w, stats = normal(1, 8, 4, 4), normal(8, 8, 1, 1), statistics(normal, 8)
    before = w.copy()

    def build(x, w, **stats):
        return norm(x.apply(Conv, w), **stats), (-x).apply(Conv, w)

    module, y = model(build, x, w=w, **stats), F.conv2d(*tensors(x, w))
    assert "nn.batch_norm" not in op_names(folded(module)[0])
    assert_close(fusec.compile(module)(x), (torch_norm(y, **stats), -y.numpy()))
    assert_same(w, before)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_weights_are_rounded_once(normal, dtype):
    x, w, s, t = (normal(*shape, dtype=dtype) for shape in [(2, 64), (64, 32), (32,), (32,)])
    s, t = abs(s) + dtype(1), abs(t) + dtype(1)
    module, _ = folded(model(lambda x, w, s, t: x.apply(MatMul, w) * s * t, x, w=w, s=s, t=t))
    (stored,) = store_of(module).values()
    wide_w, wide_s, wide_t = (each.astype(np.float32) for each in (w, s, t))
    np.testing.assert_array_equal(stored, (wide_w * (wide_s * wide_t)).astype(dtype), strict=True)


def test_fully_connected_layer_with_batch_norm(normal):
    x, w, b, stats = normal(5, 12), normal(9, 12), normal(9), statistics(normal, 9)

    def build(x, w, b, **stats):
        return norm(x.apply(MatMul, w.transpose([1, 0])) + b, **stats)

    module = model(build, x, w=w, b=b, **stats)
    assert op_names(folded(module)[0]) == ["graph.matmul", "graph.add"]
    assert_close(fusec.compile(module)(x), torch_norm(F.linear(*tensors(x, w, b)), **stats))


def matmul(a, b):
    return a @ b if isinstance(a, np.ndarray) else a.apply(MatMul, b)


def contract(a, b):
    return (a * b).sum(1) if isinstance(a, np.ndarray) else a.apply(Contract, b, axes=(1,))


# Square shapes, so that a scale on the wrong axis would still fit.
@pytest.mark.parametrize(
    ("build", "shapes", "multiplications"),
    [
        (lambda x, w, s: matmul(x * s, w) * s, [(4, 4), (4, 4), (4,)], 0),
        (lambda x, w, s: matmul(w, x * s) * s, [(4, 4), (4, 4), (4, 1)], 0),
        (lambda x, w, s: matmul(w, x * s) * s, [(4, 4), (4, 4), (4,)], 2),
        (lambda x, w, s: matmul(x * s, w) * s, [(4, 4, 4), (4, 4, 4), (4, 1, 4)], 0),
        (lambda x, w, s: matmul(x * s, w) * s, [(4, 4, 4), (4, 4), (4, 1, 1)], 2),
        (lambda x, w, s: s - matmul(x, w) / s, [(4, 4), (4, 4), (4,)], 0),
        (lambda x, w, s: matmul((x * s).transpose([1, 0]), w), [(4, 4), (4, 4), (4, 1)], 0),
        (lambda x, w, s: matmul((x * s).reshape((4, 4)), w), [(4, 2, 2), (4, 4), (2, 1)], 0),
        (lambda x, w, s: matmul(x, w).reshape((4, 2, 2)) * s, [(4, 4), (4, 4), (2,)], 0),
        (lambda x, w, s: matmul(x, w).reshape((2, 8)) * s, [(4, 4), (4, 4), (8,)], 1),
        (lambda x, w, s: matmul(x, w).transpose([2, 0, 1]) * s, [(4, 4, 4), (4, 4), (4, 1, 1)], 0),
        (lambda x, w, s: contract(x, w) * s + s, [(4, 4, 1), (1, 4, 4), (4,)], 0),
        (lambda x, w, s: contract(x, w) * s, [(4, 4, 1), (1, 4, 4), (4, 1)], 1),
    ],
)
def test_scales_reach_the_right_axis(normal, build, shapes, multiplications):
    x, w, s = (normal(*shape) for shape in shapes)
    s = abs(s) + 0.5
    module, _ = folded(model(build, x, w=w, s=s))
    assert sum(name in ("graph.mul", "graph.div") for name in op_names(module)) == multiplications
    expected = build(*(each.astype(float) for each in (x, w, s)))
    assert_close(fusec.compile(module).reference(x), expected)


@pytest.mark.parametrize(
    ("dtype", "weight", "scale", "given", "reason"),
    [
        (np.float32, 2, 0, 3e38, "zero"),
        (np.float32, 0, np.inf, 1, "infinite"),
        (np.float32, 1, np.nan, 1, "NaN"),
        (np.float32, 1e30, 1e10, 1e-30, "overflow"),
        (np.float32, 1e-30, 1e-30, np.inf, "underflow"),
        (np.float32, 1e-30, 1e-13, 1e30, "underflow"),
        (np.float32, -1, -2, 1, "-0.0"),
        (np.float16, 300, 300, 1e-3, "overflow"),
        (np.float16, 1e-4, 1e-2, 1e4, "underflow"),
    ],
)
def test_only_rounding_may_change(dtype, weight, scale, given, reason):
    x, w, s = (
        np.array([[given, 1]], dtype),
        np.array([[weight], [1]], dtype),
        np.array([scale], dtype),
    )
    compiled = fusec.compile(model(lambda x, w, s: matmul(x, w) * s, x, w=w, s=s))
    assert_same(compiled(x), (x @ w) * s)
    (refusal,) = compiled.explain(x).refusals
    assert reason in refusal


def test_infinite_weights_and_inputs_survive_a_fold():
    x, w = np.float32([[1, 0], [np.inf, 1]]), np.float32([[np.inf, 1], [1, 1]])
    s = np.float32([2, -4])
    module = model(lambda x, w, s: matmul(x, w) * s + s, x, w=w, s=s)
    assert "graph.mul" not in op_names(folded(module)[0])
    assert_same(fusec.compile(module)(x), np.float32([[np.inf, -8], [np.inf, -np.inf]]))


def test_a_graph_without_parameters_keeps_its_rounding(normal):
    text = """
    func.func @main(%x: tensor<50x1xf16>) -> tensor<50x2xf16> {
      %w = graph.constant {values = [0.3, 0.7]} : tensor<1x2xf16>
      %product = graph.matmul %x, %w
      %y = graph.mul %product, %w
      func.return %y : tensor<50x2xf16>
    }"""
    x, w = normal(50, 1, dtype=np.float16), np.float16([[0.3, 0.7]])
    assert_same(fusec.compile(text)(x), x * w * w)
