"""Draws products and convolutions of narrow operands, and checks them against 64-bit NumPy.

python tests/random_products.py FIRST_SEED COUNT
"""

import sys

import ml_dtypes
import numpy as np
import torch
from guard_pages import guarded
from weighted import model

import fusec
from fusec.dialects.dtypes import BY_NUMPY_NAME, F32, I32
from fusec.dialects.graph.composites import MatMul, Unpack
from fusec.dialects.graph.moves import swapped
from fusec.dialects.index import variable
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.tensors import Spec
from fusec.targets.cpu import description, processors

BF16 = np.dtype(ml_dtypes.bfloat16)
BYTES = (np.int8, np.uint8)


class Draw:
    """Collects a product's operands. Each is a function of the graph's tensors, and its value."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.arguments, self.specs, self.weights = [], [], {}

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, most):
        size = int(np.exp(self.random.uniform(0, np.log(most))))
        return size * self.choose(1, 1, 2, 4, 16) if size < most // 4 else size

    def array(self, dtype, shape):
        if not np.issubdtype(dtype, np.integer):
            return self.random.standard_normal(shape, np.float32).astype(dtype)
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    def given(self, array, is_weight, sizes=None):
        name = f"x{len(self.arguments) + len(self.weights)}"
        if is_weight:
            self.weights[name] = array
            return lambda _, named: named[name]
        position, order = len(self.arguments), self.random.permutation(array.ndim)
        order = self.choose(order, np.arange(array.ndim))
        stored = guarded(np.array(array.transpose(order), order="C"), at_end=True)
        self.arguments.append(stored.transpose(np.argsort(order)))
        self.specs.append(Spec(sizes or array.shape, BY_NUMPY_NAME[array.dtype.name]))
        return lambda arguments, _: arguments[position]

    def floats(self, dtype, shape, is_weight, sizes=None):
        array = self.array(dtype, shape)
        return self.given(array, is_weight, sizes), array.astype(np.float64)

    def centred(self, shape, is_weight, sizes=None):
        array = self.array(dtype := self.choose(*BYTES), shape)
        q = self.given(array, is_weight, sizes)
        if self.choose(True, False, False):
            return lambda *x: q(*x).cast(I32), array.astype(np.float64)
        kept = [self.choose(1, 1, n) if sizes is None else 1 for n in shape]
        zero = self.given(points := self.array(dtype, kept), is_weight or self.choose(True, False))
        return lambda *x: q(*x).cast(I32) - zero(*x).cast(I32), array - points.astype(np.float64)

    def dequantized(self, shape, axis, block, is_weight, sizes=None):
        dtype, bits = self.choose(*BYTES), self.choose(4, 8) if shape[-1] % 2 == 0 else 8
        dtype, bits = (dtype, bits) if is_weight else (np.int8, 8)
        array = self.array(dtype, shape) >> 8 - bits
        stored = array if bits == 8 else (array[..., ::2] & 15 | array[..., 1::2] << 4)
        q = self.given(stored if bits == 8 else stored.view(np.uint8), is_weight, sizes)
        counts, length = list(shape), block or shape[axis]
        counts[axis] = -(-shape[axis] // length)
        scale = self.array(self.choose(np.float32, np.float16), counts)
        points = self.array(dtype, counts) >> 8 - bits
        points = self.choose(points, np.full_like(points, points.flat[0]), None)
        given = [scale] if points is None or not is_weight else [scale, points]
        others = [self.given(x, is_weight, sizes and (*sizes[:-1], counts[-1])) for x in given]

        def build(*x):
            integers = q(*x) if bits == 8 else q(*x).apply(Unpack, signed=dtype is np.int8)
            return integers.apply(Dequantize, *(f(*x) for f in others), axis=axis, block_size=block)

        scale, *zero = (x.repeat(length, axis).take(range(shape[axis]), axis) for x in given)
        return build, ((array.astype(np.float32) - sum(zero)) * scale).astype(np.float64)


def _operands(draw, first, second, sizes, axis):
    """Returns two operands of one kind of product. The second's terms are along `axis`."""
    kind, is_weight = draw.choose("bf16", "cast", "bytes", "weights", "blocks"), draw.choose(1, 0)
    if kind == "bytes":
        return draw.centred(first, False, sizes), draw.centred(second, is_weight)
    if kind == "bf16":
        dtype = draw.choose(BF16, BF16, np.float16)
        return draw.floats(dtype, first, False, sizes), draw.floats(dtype, second, is_weight)
    if kind == "cast":
        b, value = draw.floats(draw.choose(BF16, np.float16, *BYTES), second, is_weight)
        return draw.floats(np.float32, first, False, sizes), (lambda *x: b(*x).cast(F32), value)
    block = draw.choose(0, 6, 16, 32, 128, 256)
    b = draw.dequantized(second, axis, block, True)
    if kind == "blocks" and len(first) < 4:
        return draw.dequantized(first, len(first) - 1, draw.choose(block, 32), False, sizes), b
    return draw.floats(np.float32, first, False, sizes), b


def _matrix_product(draw):
    rows, columns = draw.size(150), draw.size(draw.choose(300, 2500))
    terms, batch = draw.size(draw.choose(400, 7000)), draw.choose((), (), (3,))
    sizes, is_swapped = draw.choose(None, (*batch, variable("M"), terms)), draw.choose(True, False)
    second = (columns, terms) if is_swapped else (terms, columns)
    (a, x), (b, w) = _operands(draw, (*batch, rows, terms), second, sizes, int(is_swapped))
    w = w.T if is_swapped else w

    def build(*given):
        return a(*given).apply(MatMul, swapped(b(*given)) if is_swapped else b(*given))

    return build, x @ w, abs(x) @ abs(w)


def _convolution(draw):
    groups, window, stride = draw.choose(1, 1, 1, 2, 16), draw.choose(1, 3, 5), draw.choose(1, 2)
    each, outputs = (draw.size(80 // groups) for _ in range(2))
    image = (draw.size(3), groups * each, window + draw.size(12), window + draw.size(12))
    sizes = draw.choose(None, (variable("N"), *image[1:]))
    (a, x), (b, w) = _operands(draw, image, (groups * outputs, each, window, window), sizes, 1)
    pad = draw.choose(0, window // 2)
    stated = {"before": (pad, pad), "after": (pad, pad), "stride": (stride, stride)}

    def reference(*pair):
        return torch.conv2d(*map(torch.tensor, pair), None, stride, pad, 1, groups).numpy()

    def build(*given):
        return a(*given).apply(Conv, b(*given), groups=groups, **stated)

    return build, reference(x, w), reference(abs(x), abs(w))


def check(seed):
    draw = Draw(seed)
    processor = draw.choose("sse", "zen3", "avx512", "zen5", "zen5", "neoverse-v2")
    build, exact, magnitude = draw.choose(_matrix_product, _matrix_product, _convolution)(draw)
    with description.scheduling_for(processors.CPUS[processor]):
        module = model(lambda *given, **named: build(given, named), *draw.specs, **draw.weights)
        actual = fusec.compile(module)(*draw.arguments)
    bound = 0
    if actual.dtype != np.int32:
        info = ml_dtypes.finfo(actual.dtype)
        bound = 2e-6 * magnitude + float(info.eps) / 2 * abs(exact) + float(info.smallest_subnormal)
    assert actual.shape == exact.shape
    assert (abs(actual.astype(np.float64) - exact) <= bound).all(), f"seed {seed}"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, end="\r", flush=True)
        check(seed)
