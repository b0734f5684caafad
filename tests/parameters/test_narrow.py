"""Narrow weights stay narrow through the parameter passes, and mean what they did."""

import numpy as np
import pytest
from support import assert_close
from weighted import folded, model, op_names

import fusec
from fusec.dialects.graph.composites import MatMul, Unpack
from fusec.dialects.graph.parameters import store_of
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.quantization import Dequantize


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def test_int4_siblings_merge_through_their_views(normal):
    """The terms end within a block, and only one layer has zero points."""
    x, weights = normal(3, 40), {"zero": octets(5, 2)}
    for name, columns in (("a", 5), ("b", 9)):
        weights |= {name: octets(columns, 3, 8), f"s{name}": normal(columns, 3)}

    def product(x, packed, *factors):
        columns = packed.shape[0]
        q = packed.apply(Unpack).reshape((columns, 48))
        w = q.apply(Dequantize, *factors, axis=1, block_size=16)
        return x.apply(MatMul, w.slice((0, 0), (columns, 40)).transpose((1, 0)))

    def build(x, a, sa, zero, b, sb):
        return product(x, a, sa, zero.apply(Unpack).slice((0, 0), (5, 3))), product(x, b, sb)

    module, _ = folded(model(build, x, **weights))
    assert op_names(module).count("graph.matmul") == 1
    assert sum(each.nbytes for each in store_of(module).values()) == 14 * (24 + 3 * 4 + 3)
    zeros = {"a": nibbles(weights["zero"])[:, :3, None], "b": 0}
    wide = [(nibbles(weights[n]) - 1.0 * zeros[n]) * weights[f"s{n}"][..., None] for n in "ab"]
    expected = tuple(x @ w.reshape(-1, 48)[:, :40].T for w in wide)
    assert_close(fusec.compile(module)(x), expected)


@pytest.mark.parametrize("shapes", [((), ()), ((), (7,)), ((4,), (7,))])
def test_quantized_convolutions_merge_with_a_scale_for_each_channel(normal, shapes):
    x, weights = normal(1, 6, 1, 1), {}
    for name, outputs, shape in zip("ab", (4, 7), shapes, strict=True):
        scale = normal(7)[outputs - 1].reshape(()) if shape == () else normal(*shape)
        weights |= {name: octets(outputs, 6, 1, 1), f"s{name}": scale, f"z{name}": octets(*shape)}

    def build(x, **w):
        wide = (w[n].apply(Dequantize, w[f"s{n}"], w[f"z{n}"], axis=0) for n in "ab")
        return tuple(x.apply(Conv, each) for each in wide)

    module, _ = folded(model(build, x, **weights))
    assert op_names(module) == ["nn.dequantize", "nn.conv", "graph.slice", "graph.slice"]
    wide = [(weights[n][..., 0, 0].T - 1.0 * weights[f"z{n}"]) * weights[f"s{n}"] for n in "ab"]
    expected = tuple((x[..., 0, 0] @ w)[..., None, None] for w in wide)
    assert_close(fusec.compile(module).reference(x), expected)
