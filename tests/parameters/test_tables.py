"""A table that is both gathered from and multiplied by is held once."""

import numpy as np
import pytest
from support import assert_close, assert_same
from weighted import model

import fusec
from fusec.dialects.dtypes import F32, I64
from fusec.dialects.graph.composites import MatMul, Pack, Unpack
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.parameters import store_of
from fusec.dialects.index import variable
from fusec.dialects.nn.quantization import Dequantize, rounded_in_blocks
from fusec.dialects.tensors import Spec

ROWS, WIDTH = 5003, 128


@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "int4", "int4 by int8"])
def test_a_tied_table_is_held_once(normal, kind):
    stored = np.random.default_rng(0).integers(0, 256, (ROWS, WIDTH // 2), np.uint8)
    if kind.startswith("float"):
        weights = {"w": (table := normal(ROWS, WIDTH).astype(kind))}
    elif kind == "int8":
        weights = {"w": np.tile(stored.view(np.int8), 2), "scale": normal(ROWS, 1)}
        table = weights["w"] * weights["scale"]
    else:
        weights = {"w": stored, "scale": normal(ROWS, 4), "zero": np.uint8(8)}
        q = np.stack([stored & 15, stored >> 4], -1).reshape(ROWS, WIDTH).astype(np.int8)
        table = (q - 8) * np.repeat(weights["scale"], 32, 1)

    def build(ids, x, w, **factors):
        if "zero" in factors:
            w = w.apply(Unpack).apply(Dequantize, *factors.values(), axis=1, block_size=32)
        w = w.apply(Dequantize, factors["scale"]) if kind == "int8" else w.cast(F32)
        x = rounded_in_blocks(x, 32) if "by" in kind else x
        return w.apply(Gather, ids), x.apply(MatMul, w.transpose((1, 0))) * 0.3

    ids, x = np.array([0, ROWS - 1, 77, -2]), np.sign(normal(2, WIDTH))
    compiled = fusec.compile(model(build, Spec((variable("N"),), I64), x, **weights))
    held = sum(each.nbytes for each in store_of(compiled.executable.weights.prepared).values())
    assert held < 1.05 * sum(each.nbytes for each in weights.values())
    rows, logits = compiled(ids, x)
    assert_same(rows, table[ids].astype(np.float32))
    assert_close(logits, x @ table.astype(float).T * 0.3)
    assert max(kernel.bytes_written for kernel in compiled.explain(ids, x).kernels) < ROWS * 16
    with pytest.raises(IndexError):
        compiled(np.array([ROWS]), x)  # The last panel is padded beyond it.


@pytest.mark.parametrize(("bits", "expected"), [(4, [0x1F, 0x72]), (2, [0b11100111])])
def test_pack_takes_the_low_bits(bits, expected):
    x = np.int8([-1, 1, 18, 7])
    assert fusec.compile(model(lambda x: x.apply(Pack, bits=bits), x))(x).tolist() == expected
