"""Constant folding, dequantisation, dropout, equal weights and merged layers."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, assert_same, record, tensors
from weighted import folded, model, op_names

import fusec
from fusec.dialects.dtypes import F32, I32, I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.parameters import store_of
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.nn.masks import Dropout
from fusec.transforms.parameters.sharing import ShareEqualParameters


def integers(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def stored_bytes(module):
    return sum(array.nbytes for array in store_of(module).values())


@pytest.mark.parametrize("shape", [(), (300,), (300, 1)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_dequantized_weights_are_exact(normal, shape, dtype):
    q, zero, scale = integers(300, 300, dtype=dtype), integers(*shape, dtype=dtype), normal(*shape)

    def build(x, q, zero, scale):
        return x.apply(MatMul, (q.cast(I32) - zero.cast(I32)).cast(F32) * scale)

    module, said = folded(model(build, normal(2, 300), q=q, zero=zero, scale=scale))
    (weight,) = store_of(module).values()
    assert_same(weight, (q.astype(np.float32) - zero) * scale)
    assert said.fired["FoldDequantizedWeights"] == 1


def test_activations_keep_their_rounding(normal):
    x, q, step = normal(4, 16), integers(16, 16), np.float32(0.75)

    def build(x, q, step):
        coarse = (x / step).apply(ew.Round).cast(I32).cast(F32) * step
        return coarse.apply(MatMul, q.cast(F32) * step)

    actual = fusec.compile(model(build, x, q=q, step=step))(x)
    assert_same(actual, (np.round(x / step) * step) @ (q * step))


def test_a_quantized_table_is_not_expanded(normal):
    ids, q, scale = np.array([3, 999, 0]), integers(1000, 16), normal(1000, 1)
    module = model(lambda i, q, s: ((q.cast(F32) - 2) * s).apply(Gather, i), ids, q=q, s=scale)
    assert stored_bytes(folded(module)[0]) == q.nbytes + scale.nbytes
    assert_same(fusec.compile(module)(ids), ((q.astype(np.float32) - 2) * scale)[ids])


def test_expressions_of_weights_fold_unless_they_grow(normal):
    x, w, a, b = normal(600, 600), normal(600, 600), normal(600, 2), normal(2, 600)

    def build(x, w, a, b):
        return x * (w + a.apply(MatMul, b)), x * a.apply(MatMul, abs(b))

    module, _ = folded(model(build, x, w=w, a=a, b=b))
    assert op_names(module) == ["graph.mul", "graph.matmul", "graph.mul"]
    assert stored_bytes(module) == w.nbytes + a.nbytes + b.nbytes
    a = a.astype(float)
    assert_close(fusec.compile(module).reference(x), (x * (w + a @ b), x * (a @ abs(b))))


def test_a_vast_intermediate_is_not_computed(normal):
    module = model(lambda w: w.broadcast_to((1 << 40, 4)).sum([0]), w=normal(4))
    assert op_names(folded(module)[0]) == ["graph.broadcast", "graph.sum"]


def test_a_bad_constant_index_is_still_an_error(normal):
    x = normal(2, 8)

    def build(x, w, table, i):
        return x.apply(MatMul, w) * table.apply(Gather, i)

    compiled = fusec.compile(model(build, x, w=normal(8, 8), table=normal(4), i=np.array([4])))
    with pytest.raises(fusec.FusecError, match="out of bounds"):
        compiled(x)


def test_a_scale_folds_across_inference_dropout(normal):
    x, w = normal(3, 8), normal(8, 8)

    def build(x, w):
        y, seed = x.apply(MatMul, w), x.builder.fill(0, I64)
        return x.builder.results(Dropout, y, seed, rate=0.25, training=False)[0] * 0.75

    assert op_names(folded(model(build, x, w=w))[0]) == ["graph.matmul"]
    assert_close(fusec.compile(model(build, x, w=w))(x), x.astype(float) @ w * 0.75)


def test_equal_weights_are_stored_once_and_others_are_not_read(normal, monkeypatch):
    digested = record(monkeypatch, ShareEqualParameters, "_digest")
    a, other = normal(2, 1000)
    nearly = a.copy()
    nearly[1] += 1
    weights = {"a": a, "copy": a.copy(), "nearly": nearly, "other": other}
    module, _ = folded(model(lambda **given: tuple(given.values()), **weights))
    assert list(store_of(module)) == ["a", "nearly", "other"]
    assert "other" not in {op.key for _, op in digested}
    assert_same(fusec.compile(module)(), tuple(weights.values()))


@pytest.mark.parametrize("on_left", [False, True])
def test_matmuls_of_one_input_merge(normal, on_left):
    def turned(array):
        return array.swapaxes(-1, -2) if on_left else array

    shapes = {"q": (8, 8), "k": (8, 3), "v": (8, 5), "bq": (1, 8), "bv": (1, 1)}
    x, weights = turned(normal(2, 6, 8)), {n: turned(normal(*s)) for n, s in shapes.items()}

    def build(x, q, k, v, bq, bv, times=lambda a, b: a.apply(MatMul, b)):
        xq, xk, xv = (times(w, x) if on_left else times(x, w) for w in (q, k, v))
        return xq + bq, xk, xv - bv

    module = model(build, x, **weights)
    assert op_names(folded(module)[0]) == ["graph.matmul", "graph.add", *["graph.slice"] * 3]
    assert_close(fusec.compile(module)(x), build(x.astype(float), **weights, times=np.matmul))


@pytest.mark.parametrize(
    ("kind", "reference"), [(Conv, F.conv2d), (ConvTranspose, F.conv_transpose2d)]
)
def test_convolutions_of_one_input_merge(normal, kind, reference):
    x, v, w, b = normal(1, 4, 5, 5), normal(4, 4, 3, 3), normal(4, 4, 3, 3), normal(4)
    module, _ = folded(
        model(lambda x, v, w, b: (x.apply(kind, v), x.apply(kind, w, b)), x, v=v, w=w, b=b)
    )
    assert op_names(module) == [kind.name, "graph.slice", "graph.slice"]
    expected = reference(*tensors(x, v)).numpy(), reference(*tensors(x, w, b)).numpy()
    assert_close(fusec.compile(module).reference(x), expected)


def test_merged_integer_weights_stay_narrow():
    x, v, w, zero = integers(3, 16).astype(np.int32), integers(16, 8), integers(16, 9), integers(9)

    def build(x, v, w, zero):
        return x.apply(MatMul, v.cast(I32) - 5), x.apply(MatMul, w.cast(I32) - zero.cast(I32))

    module, _ = folded(model(build, x, v=v, w=w, zero=zero))
    assert op_names(module).count("graph.matmul") == 1
    assert stored_bytes(module) == 17 * (16 + 4)
    expected = x @ (v.astype(np.int32) - 5), x @ (w.astype(np.int32) - zero)
    assert_same(fusec.compile(module)(x), expected)


def test_a_scale_that_merged_layers_share_is_folded(normal):
    x, v, w, s = normal(3, 8), normal(8, 8), normal(8, 8), normal(8)

    def build(x, v, w, s):
        scaled = x * s
        return scaled.apply(MatMul, v), scaled.apply(MatMul, w)

    module, _ = folded(model(build, x, v=v, w=w, s=s))
    assert op_names(module) == ["graph.matmul", "graph.slice", "graph.slice"]
    scaled = x.astype(float) * s
    assert_close(fusec.compile(module).reference(x), (scaled @ v, scaled @ w))
