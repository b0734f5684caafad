"""Products of narrow operands on each kind of processor, against NumPy in 64 bits."""

import ml_dtypes
import numpy as np
import pytest
import random_products
import torch
from support import assert_same
from weighted import model

import fusec
from fusec.dialects import dtypes
from fusec.dialects.dtypes import BY_NUMPY_NAME, F32, I32
from fusec.dialects.graph.composites import MatMul, Unpack
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.moves import swapped
from fusec.dialects.index import variable
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.quantization import Dequantize, rounded_in_blocks
from fusec.dialects.tensors import Spec
from fusec.targets.cpu import processors
from fusec.transforms.reference import evaluate_concrete

BF16 = np.dtype(ml_dtypes.bfloat16)
PROCESSORS = ("sse", "zen3", "zen5", "neoverse-v2")
ROWS = (1, 2, 7, 31)


@pytest.fixture(params=PROCESSORS)
def processor(request, schedule_for):
    schedule_for(processors.CPUS[request.param])
    return request.param


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def any_rows(terms, dtype):
    return Spec((variable("M"), terms), BY_NUMPY_NAME[np.dtype(dtype).name])


def compiled(build, *examples, **weights):
    return fusec.compile(model(build, *examples, **weights))


def contraction_in(function):
    (op,) = (x for x in function.executable.weights.prepared.walk() if isinstance(x, Contract))
    return op


def stored_bytes(function):
    ops = function.executable.weights.prepared.walk()
    return sum(op.array.nbytes for op in ops if op.name == "graph.parameter")


def assert_product(actual, a, b):
    """Allows the error of a sum in f32, and one rounding to the result's type."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    exact, rounding = a @ b, float(ml_dtypes.finfo(actual.dtype).eps) / 2
    bound = 1e-6 * (abs(a) @ abs(b)) + rounding * abs(exact) + 2.0**-25
    assert actual.shape == exact.shape
    assert (abs(actual.astype(np.float64) - exact) <= bound).all()


def centred(q, zero):
    return q.cast(I32) - zero.cast(I32)


@pytest.mark.parametrize(
    ("first", "second", "terms", "columns"),
    [(np.uint8, np.int8, 1100, 77), (np.int8, np.uint8, 70, 24)],
)
def test_bytes_are_multiplied_exactly(processor, first, second, terms, columns):
    w, zeros = integers(second, terms, columns), integers(second, columns)
    w[:, 0], w[:, 1] = np.iinfo(second).min, np.iinfo(second).max
    function = compiled(
        lambda x, zero, w, zeros: centred(x, zero).apply(MatMul, centred(w, zeros)),
        any_rows(terms, first),
        first(0),
        w=w,
        zeros=zeros,
    )
    kinds = {"zen5": "ui8_i8", "neoverse-v2": "i8"}
    assert contraction_in(function).dot == kinds.get(processor, "i16")
    assert contraction_in(function).operand_specs[1].dtype.bits == 8
    for rows in (0, *ROWS):
        x, zero = integers(first, rows, terms), integers(first, rows + 1)[0]
        x[:1] = np.iinfo(first).max  # Pairs of these products overflow 16 bits.
        expected = (x.astype(np.int32) - zero) @ (w.astype(np.int32) - zeros)
        assert_same(function(x, zero), expected)


@pytest.mark.parametrize(
    ("weights", "zero", "dot"),
    [
        (np.int16, np.uint8(3), "i16"),
        (np.uint16, np.uint8(3), None),
        (np.int8, np.int16(-32768), ""),
    ],
)
@pytest.mark.usefixtures("vector_bits")
def test_only_integers_that_fit_an_instruction_take_it(weights, zero, dot):
    w, x = integers(weights, 70, 40), integers(np.uint8, 23, 70)
    function = compiled(
        lambda x, zero, w: centred(x, zero).apply(MatMul, w.cast(I32)), x, zero, w=w
    )
    assert contraction_in(function).dot in ((None, "ui8_i8") if dot == "" else (dot,))
    assert_same(function(x, zero), (x.astype(np.int32) - zero) @ w.astype(np.int32))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.usefixtures("processor")
def test_bytes_that_are_both_arguments(is_transposed):
    a, b = integers(np.int8, 2, 19, 72), integers(np.uint8, 2, *(72, 83)[:: 1 - 2 * is_transposed])
    rows, zero = integers(np.int8, 2, 19, 1), np.uint8(201)

    def build(a, b, rows, zero):
        return centred(a, rows).apply(MatMul, centred(swapped(b) if is_transposed else b, zero))

    wide = b.astype(np.int32) - zero
    expected = (a.astype(np.int32) - rows) @ (wide.swapaxes(1, 2) if is_transposed else wide)
    assert_same(compiled(build, a, b, rows, zero)(a, b, rows, zero), expected)


@pytest.mark.parametrize(("channels", "dtype"), [(4, np.uint8), (6, np.int8), (24, np.int8)])
@pytest.mark.usefixtures("processor")
def test_an_integer_convolution_pads_with_the_zero_point(channels, dtype):
    x, w = integers(dtype, 2, channels, 9, 8), integers(np.int8, 40, channels, 3, 3)

    def build(x, zero, w):
        return centred(x, zero).apply(Conv, w.cast(I32), before=(1, 2), after=(1, 0), stride=(2, 1))

    padded = np.pad(x.astype(np.float64) - 101, [(0, 0), (0, 0), (1, 1), (2, 0)])
    expected = torch.conv2d(torch.tensor(padded), torch.tensor(w).double(), stride=(2, 1))
    assert_same(compiled(build, x, dtype(0), w=w)(x, dtype(101)), expected.int().numpy())


@pytest.mark.parametrize(("dtype", "terms"), [(BF16, 900), (BF16, 77), (np.float16, 100)])
def test_sixteen_bit_weights_stay_narrow(processor, dtype, terms):
    w, x = normal(dtype, terms, 88), normal(dtype, max(ROWS), terms)
    function = compiled(lambda x, w: x.apply(MatMul, w), any_rows(terms, dtype), w=w)
    has_dot = dtype is BF16 and processor in ("zen5", "neoverse-v2")
    assert contraction_in(function).dot == ("bf16" if has_dot else None)
    assert stored_bytes(function) < 1.2 * w.nbytes
    assert_product(whole := function(x), x, w)
    for rows in ROWS:
        assert_same(function(x[:rows]), whole[:rows])


@pytest.mark.parametrize("layouts", ["CC", "CF", "FC"])
@pytest.mark.parametrize("shape", [(1, 522, 130), (3, 522, 70), (41, 301, 150), (150, 600, 3)])
@pytest.mark.parametrize("name", ["zen3", "zen5"])
def test_bf16_arguments_in_any_layout(schedule_for, name, shape, layouts):
    schedule_for(processors.CPUS[name])
    sides = zip((shape[:2], shape[1:]), layouts, strict=True)
    a, b = (np.asarray(normal(BF16, *side), order=order) for side, order in sides)
    assert_product(compiled(lambda a, b: a.apply(MatMul, b), a, b)(a, b), a, b)


def test_a_symbolic_number_of_bf16_terms(schedule_for):
    schedule_for(processors.ZEN5)
    sides = [Spec((variable("K"), n), dtypes.BF16) for n in (40, 70)]
    function = compiled(lambda a, b: swapped(a).apply(MatMul, b), *sides)
    for terms in (1, 2, 33, 800):
        a, b = normal(BF16, terms, 40), normal(BF16, terms, 70)
        assert_product(function(a, b), a.T, b)


def test_bf16_that_is_cast_to_f32_keeps_its_subnormals(schedule_for):
    schedule_for(processors.ZEN5)
    x, w = np.full((7, 32), 2.0**-130, BF16), np.full((32, 16), 2.0**100, BF16)
    function = compiled(lambda x, w: x.cast(F32).apply(MatMul, w.cast(F32)), x, w=w)
    assert_same(function(x), np.full((7, 16), 2.0**-25, np.float32))


def quantized(bits, is_signed, zero, block, terms=200, columns=121, scale_type=np.float32):
    """Returns weights by name, a function that dequantises them, and the floats that it gives."""
    dtype = np.int8 if is_signed else np.uint8
    q, count = integers(dtype, columns, terms) >> 8 - bits, -(-terms // block) if block else 1
    weights = {"q": q, "scale": (normal(np.float32, columns, count) / 64).astype(scale_type)}
    if bits == 4:
        weights["q"] = (q[:, ::2] & 15 | q[:, 1::2] << 4).astype(np.uint8)
    if zero is not None:
        varied = integers(dtype, columns, count) >> 8 - bits
        weights["zero"] = varied if zero == "varied" else np.full_like(varied, zero)

    def build(q, scale, zero=None):
        q = q.apply(Unpack, signed=is_signed) if bits == 4 else q
        given = [scale] if zero is None else [scale, zero]
        return swapped(q.apply(Dequantize, *given, axis=1, block_size=block))

    def spread(x):
        return np.repeat(x.astype(np.float32), block or terms, 1)[:, :terms]

    centred = q.astype(np.float32) - (0 if zero is None else spread(weights["zero"]))
    return weights, build, (centred * spread(weights["scale"])).T


FORMATS = [
    (8, True, None, 0),
    (8, False, "varied", 64),
    (8, False, 128, 40),
    (4, False, 8, 32),
    (4, False, "varied", 40),
    (4, True, "varied", 16),
]


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.usefixtures("vector_bits")
def test_quantised_weights_are_widened_to_the_same_floats(form):
    weights, build, floats = quantized(*form)
    function = compiled(
        lambda x, **w: x.apply(MatMul, build(**w)), any_rows(200, np.float32), **weights
    )
    assert stored_bytes(function) < 1.5 * sum(x.nbytes for x in weights.values())
    assert_same(function(np.eye(200, dtype=np.float32)), floats + 0)
    x = normal(np.float32, max(ROWS), 200)
    assert_product(whole := function(x), x, floats)
    for rows in ROWS:
        assert_same(function(x[:rows]), whole[:rows])


def test_weights_with_f16_scales_round_to_f16():
    weights, build, floats = quantized(4, False, "varied", 40, scale_type=np.float16)
    x = np.eye(200, dtype=np.float16)
    function = compiled(lambda x, **w: x.apply(MatMul, build(**w).cast(x.dtype)), x, **weights)
    assert contraction_in(function).nibbles
    assert_same(function(x), floats.astype(np.float16) + 0)


@pytest.mark.parametrize("form", FORMATS[1:], ids=str)
@pytest.mark.usefixtures("processor")
def test_blocks_of_both_operands_are_multiplied_as_integers(form):
    (weights, build, floats), block = quantized(*form), form[-1]
    function = compiled(
        lambda x, **w: rounded_in_blocks(x, block).apply(MatMul, build(**w)),
        any_rows(200, np.float32),
        **weights,
    )
    assert "row_scale" in contraction_in(function).roles
    # Each block's largest is 127 times its scale, so rounding changes nothing.
    x = np.maximum(integers(np.int8, max(ROWS), 200), -127).astype(np.float32)
    x[:, ::block], x[2] = 127, 0
    x *= np.repeat(2.0 ** (integers(np.int8, max(ROWS), 200) % 5), block, 1)[:, :200]
    assert_product(whole := function(x), x, floats)
    assert not whole[2].any()
    for rows in ROWS:
        assert_same(function(x[:rows]), whole[:rows])


@pytest.mark.parametrize("rounds", [False, True])
def test_the_reference_evaluates_a_packed_product(rounds):
    weights, build, floats = quantized(4, False, "varied", 40)
    x = np.full((3, 200), 127, np.float32)
    function = compiled(
        lambda x, **w: (rounded_in_blocks(x, 40) if rounds else x).apply(MatMul, build(**w)),
        x,
        **weights,
    )
    assert_product(evaluate_concrete(function.executable.weights.prepared, [x])[0], x, floats)


@pytest.mark.parametrize("seed", range(24))
def test_random_products(seed):
    random_products.check(seed)


@pytest.mark.parametrize("order", "CF")
def test_an_argument_with_any_number_of_bf16_terms_is_not_copied(schedule_for, order):
    schedule_for(processors.ZEN5)
    sides = (variable("M"), variable("K")), (variable("K"), 70)
    function = compiled(lambda a, b: a.apply(MatMul, b), *(Spec(x, dtypes.BF16) for x in sides))
    for rows, terms in ((2, 2), (3, 1), (5, 33), (40, 801), (2, 5003)):
        a, b = normal(BF16, rows, terms), np.asarray(normal(BF16, terms, 70), order=order)
        assert_product(function(a, b), a, b)
    assert "graph.pad" not in str(function.explain(a, b))
