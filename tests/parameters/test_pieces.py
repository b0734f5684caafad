"""Constants that are evaluated in pieces have the values that they have whole."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same
from weighted import model

from fusec import recycling
from fusec.dialects.dtypes import F16, I32
from fusec.dialects.function import entry_function, return_op
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.nn.quantization import Dequantize
from fusec.transforms import pieces
from fusec.transforms.constants import folded, value_of


def random_op(x, generator):
    def number(low, high):
        return int(generator.integers(low, high))

    axis, shape = number(0, x.rank), list(x.shape)
    match number(0, 9):
        case 0:
            return x.transpose(generator.permutation(x.rank).tolist())
        case 1:
            size = x.spec.size
            first = int(generator.choice([n for n in range(1, size + 1) if size % n == 0]))
            return x.reshape((first, 1, size // first))
        case 2:
            steps = [int(generator.choice([1, 1, 2, -1, -2])) for _ in shape]
            sizes = [max((n - 1) // abs(step), 1) for n, step in zip(shape, steps, strict=True)]
            return x.slice(
                [n - 1 if s < 0 else 0 for n, s in zip(shape, steps, strict=True)], sizes, steps
            )
        case 3:
            before, after = (tuple(number(0, 3) for _ in shape) for _ in range(2))
            return x.apply(Pad, 7, before=before, after=after)
        case 4:
            return x.apply(Concat, x * 3, axis=axis)
        case 5:
            return x - x.sum([axis], keepdims=True)
        case 6:
            return x.broadcast_to((2, *shape)).sum([axis + 1])
        case 7:
            return x.apply(CumSum, axis=axis)
    return x + x.positions(axis, I32)


def result_of(module):
    return Tensor(GraphBuilder(id), return_op(entry_function(module)).operands[0])


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed, monkeypatch):
    generator = np.random.default_rng(seed)

    def build(w):
        x = w.apply(Unpack, signed=bool(seed % 2)).cast(I32)
        for _ in range(4):
            x = random_op(x, generator)
        return x

    for _ in range(60):
        monkeypatch.setattr(pieces, "PIECE_BYTES", int(generator.choice([1, 300, 1000])))
        x = result_of(model(build, w=generator.integers(0, 256, (6, 4, 3), np.uint8)))
        assert_same(folded(x).value.owner.array, value_of(x.value))


def test_no_wide_value_is_ever_whole(normal, monkeypatch):
    def build(w, scale):
        wide = w.apply(Unpack).apply(Dequantize, scale, axis=1, block_size=32)
        return wide.reshape((64, 64, 1024)).transpose((0, 2, 1)).cast(F16)

    w = np.random.default_rng(0).integers(0, 256, (4096, 512), np.uint8)
    x = result_of(model(build, w=w, scale=normal(4096, 32)))
    monkeypatch.setattr(recycling, "SMALLEST_RECYCLED", 1 << 62)  # The heap is not traced.
    tracemalloc.start()
    try:
        array, (_, peak) = folded(x).value.owner.array, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(array, value_of(x.value))
    assert peak < 1.5 * array.nbytes
