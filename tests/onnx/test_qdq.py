"""Graphs in the QDQ form run on their integers, and give what the unoptimised graph does."""

import numpy as np
import pytest
from onnx_models import check, model

import fusec
from fusec.targets.cpu import processors

U8, I8 = np.uint8, np.int8
NAMES = {U8: "uint8", I8: "int8"}


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.01, 0.02, shape).astype(np.float32)


def refusals(session, feeds):
    return [line for line in str(session.explain(feeds)).splitlines() if "FormInteger" in line]


@pytest.mark.parametrize(
    ("dtype", "zero", "channels", "filters", "geometry"),
    [
        (U8, 0, 8, (20, 8, 1, 1), "strides = [2, 1]"),
        (I8, -128, 12, (70, 12, 3, 3), "pads = [1, 1, 1, 1]"),
        (U8, 131, 3, (16, 3, 7, 7), "pads = [3, 3, 2, 3], strides = [2, 2]"),
        (I8, 5, 1, (9, 1, 3, 2), "pads = [0, 1, 2, 0], dilations = [2, 3]"),
        (U8, 77, 13, (3, 13, 3, 3), "pads = [1, 1, 1, 1]"),
        (U8, 255, 40, (40, 1, 3, 3), "pads = [1, 1, 1, 1], group = 40"),
        (I8, -3, 24, (24, 1, 5, 5), "pads = [2, 2, 2, 2], strides = [2, 2], group = 24"),
        (U8, 9, 8, (16, 1, 3, 3), "pads = [1, 0, 0, 1], group = 8"),
        (I8, 100, 32, (32, 4, 3, 3), "pads = [1, 1, 1, 1], group = 8"),
        (U8, 6, 15, (10, 3, 1, 3), "pads = [0, 1, 0, 1], group = 5"),
        (U8, 1, 12, (64, 6, 3, 3), "pads = [1, 1, 1, 1], group = 2"),
    ],
)
def test_convolutions(dtype, zero, channels, filters, geometry):
    text = f"""m ({NAMES[dtype]}[n, {channels}, 11, 13] q) => (float[n, c, h, w] y) {{
        x = DequantizeLinear(q, s, z)
        weight = DequantizeLinear<axis = 0>(w, ws, wz)
        bias = DequantizeLinear<axis = 0>(b, ws)
        y = Conv<{geometry}>(x, weight, bias)
    }}"""
    outputs = filters[0]
    # Weights that are unsigned have zero points too.
    w = integers(kind := U8 if zero % 2 else I8, *filters)
    zeros = integers(U8, outputs) if kind is U8 else np.zeros(outputs, I8)
    weights = {"w": w, "ws": scales(outputs), "wz": zeros, "b": np.arange(outputs, dtype=np.int32)}
    calls = [{"q": integers(dtype, n, channels, 11, 13)} for n in (2, 1)]
    session = check(model(text, s=scales(), z=dtype(zero), **weights), *calls)
    assert not refusals(session, calls[0])


def test_a_requantised_result_is_the_nearest_level_to_the_exact_one():
    text = """m (uint8[n, 16] q) => (int8[n, 40] y) {
        x = DequantizeLinear(q, s, z)
        weight = DequantizeLinear(w, ws)
        real = Gemm<alpha = 2.0>(x, weight, b)
        y = QuantizeLinear(real, s, yz)
    }"""
    s, q, w, ws = scales(), integers(U8, 99, 16), integers(I8, 16, 40), scales(40) / 9
    weights = {"s": s, "z": U8(120), "w": w, "ws": ws, "b": scales(40) * 30, "yz": I8(-5)}
    (y,) = fusec.onnx.InferenceSession(model(text, **weights)).run(None, {"q": q})
    exact = np.clip(2 * (q - 120.0) @ w * ws + weights["b"] / s - 5, -128, 127)
    assert abs(y - exact).max() < 0.5001
    assert (y.min(), y.max()) == (-128, 127)


def test_a_depthwise_convolution_may_scale_each_channel_of_its_image():
    text = """m (uint8[2, 6, 5, 5] q) => (float[2, 12, 3, 3] y) {
        x = DequantizeLinear(q, s, z)
        weight = DequantizeLinear(w, ws)
        y = Conv<group = 6>(x, weight)
    }"""
    weights = {"s": scales(6), "z": integers(U8, 6), "w": integers(I8, 12, 1, 3, 3), "ws": scales()}
    feeds = {"q": integers(U8, 2, 6, 5, 5)}
    assert not refusals(check(model(text, **weights), feeds), feeds)


def test_products_of_weights_and_of_two_activations_through_views():
    text = """m (int8[n, 24] q) => (float[n, 10] y, float[2, n, n] scores) {
        x = DequantizeLinear(q, s, z)
        weight = DequantizeLinear<axis = 0>(w, ws)
        y = Gemm<transB = 1, alpha = 0.5>(x, weight, ws)
        heads = Reshape(x, shape)
        left = Transpose<perm = [1, 0, 2]>(heads)
        right = Transpose<perm = [1, 2, 0]>(heads)
        scores = MatMul(left, right)
    }"""
    weights = {"w": integers(I8, 10, 24), "ws": scales(10), "shape": np.int64([-1, 2, 12])}
    calls = [{"q": integers(I8, n, 24)} for n in (37, 1)]
    session = check(model(text, s=scales(), z=I8(-7), **weights), *calls)
    assert not refusals(session, calls[0])


@pytest.mark.parametrize(("terms", "is_refused"), [(33025, False), (33026, True)])
def test_the_longest_sum_does_not_overflow(terms, is_refused):
    text = f"""m (uint8[2, {terms}] q) => (float[2, 8] y) {{
        x = DequantizeLinear(q, s)
        weight = DequantizeLinear(w, s)
        y = MatMul(x, weight)
    }}"""
    session = fusec.onnx.InferenceSession(
        model(text, s=np.float32(1), w=np.full((terms, 8), 255, U8))
    )
    feeds = {"q": np.full((2, terms), 255, U8)}
    np.testing.assert_allclose(session.run(None, feeds)[0], terms * 255.0**2, 1e-5)
    assert bool(refusals(session, feeds)) == is_refused


@pytest.mark.parametrize(
    ("zero", "axis", "is_refused"), [(-128, 1, False), (0, 1, True), (-128, 0, True)]
)
def test_probabilities_bound_a_sum_of_any_length(zero, axis, is_refused):
    text = f"""m (float[3, n] scores, int8[n, 20] q) => (float[3, 20] y) {{
        shares = Softmax<axis = {axis}>(scores)
        rounded = QuantizeLinear(shares, s, z)
        x = DequantizeLinear(rounded, s, z)
        values = DequantizeLinear(q, scales)
        y = MatMul(x, values)
    }}"""
    source = model(text, s=np.float32(1 / 255), z=I8(zero), scales=scales(20))
    feeds = {"scores": scales(3, 45) * 300, "q": integers(I8, 45, 20)}
    assert bool(refusals(check(source, feeds), feeds)) == is_refused


def test_a_residual_block_stores_only_bytes(schedule_for):
    schedule_for(processors.ZEN5)  # Without a dot instruction for bytes, products read 16 bits.
    text = """m (uint8[1, 64, 9, 9] q) => (uint8[1, 64, 9, 9] y) {
        x = DequantizeLinear(q, s, z)
        weight = DequantizeLinear(w, ws)
        first = Conv<pads = [1, 1, 1, 1]>(x, weight)
        a = QuantizeLinear(first, s, signed)
        middle = DequantizeLinear(a, s, signed)
        second = Conv<pads = [1, 1, 1, 1]>(middle, weight)
        b = QuantizeLinear(second, s, signed)
        branch = DequantizeLinear(b, s, signed)
        total = Add(branch, x)
        y = QuantizeLinear(total, s, z)
    }"""
    # With scales that are powers of two, both forms are exact.
    weights = {"s": np.float32(0.5), "ws": np.float32(2**-12), "w": integers(I8, 64, 64, 3, 3)}
    feeds = {"q": integers(U8, 1, 64, 9, 9)}
    session = check(model(text, z=U8(130), signed=I8(-3), **weights), feeds)
    with fusec.profile() as profile:
        session.run(None, feeds)
    assert all(str(x).endswith("ui8") for kernel in profile.kernels for x in kernel.writes)


def test_a_dynamic_range_is_taken_in_the_epilogue():
    text = """m (uint8[n, 64] q) => (uint8[n, 900] y, float s, uint8 z) {
        sums = MatMulInteger(q, w)
        real = Cast<to = 1>(sums)
        scaled = Mul(real, ws)
        y, s, z = DynamicQuantizeLinear(scaled)
    }"""
    calls = [{"q": integers(U8, n, 64)} for n in (300, 1)]
    session = check(model(text, w=integers(I8, 64, 900), ws=scales(900)), *calls)
    assert {"graph.matmul", "graph.min", "graph.max"} <= set(
        session.explain(calls[0]).kernels[0].ops
    )


def test_moves_between_equal_scales_are_exact():
    text = """m (uint8[n, 4, 6, 6] q, float[n, 2, 5, 5] other) => (uint8[n, 6, 5, 5] y) {
        x = DequantizeLinear(q, s, z)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
        padded = Pad(pooled, widths, filler)
        joined = Concat<axis = 1>(padded, other)
        turned = Transpose<perm = [0, 1, 3, 2]>(joined)
        y = QuantizeLinear(turned, s, z)
    }"""
    weights = {"widths": np.int64([0, 0, 1, 1] * 2), "filler": np.float32(0.3), "unused": scales(2)}
    feeds = {"q": integers(U8, 3, 4, 6, 6), "other": scales(3, 2, 5, 5) * 300 - 4}
    check(model(text, s=scales(), z=U8(99), **weights), feeds)


@pytest.mark.parametrize(
    ("real", "name"), [("f32", "ui8"), ("f16", "i8"), ("f64", "i8"), ("f32", "i16"), ("f32", "i32")]
)
def test_quantising_rounds_ties_to_even_and_saturates_for_any_zero_point(real, name, target):
    x_type, q_type = f"tensor<4x?x{real}, #graph.dims<N>>", f"tensor<4x?x{name}, #graph.dims<N>>"
    function = fusec.compile(f"""
        func.func @main(%x: {x_type}, %s: tensor<{real}>, %z: tensor<4x{name}>) -> {q_type} {{
          %q = nn.quantize %x, %s, %z {{axis = 0}} : {q_type}
          func.return %q : {q_type}
        }}""")
    dtype = np.dtype(name.replace("ui", "uint") if "u" in name else name.replace("i", "int"))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    special = [np.nan, np.inf, -np.inf, -0.0, 1e30, -1e30, 2.0**22, -(2.0**23), 60000, -60000]
    x = np.tile([*special, *np.arange(-150, 150, 0.125)], (4, 1)).astype(f"float{real[1:]}")
    zero, scale = np.array([low, high, 3, 4], dtype), x.dtype.type(0.5)
    exact = np.rint((x / scale).astype(np.float64)) + zero[:, None]
    expected = np.where(np.isnan(x), low, np.clip(exact, low, high)).astype(dtype)
    np.testing.assert_array_equal(function(x, np.asarray(scale), zero), expected)
