"""What onnx's own cases leave out, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx_models import check, model
from onnxruntime import quantization

import fusec


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, full, bias)",
        'Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 4>(x, single)',
        "ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1]>(x, full, bias)",
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2], group = 4>(x, single)',
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        'AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER", count_include_pad = 1>(x)',
        'Pad<mode = "reflect">(x, widths)',
        'Resize<mode = "nearest">(x, , scales)',
        'Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, , scales)',
        'Conv<auto_pad = "", pads = [1, 0, 2, 1]>(x, full)',
        'MaxPool<auto_pad = "", kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)',
        "InstanceNormalization(x, bias, bias)",
        "com.microsoft.FastGelu(x)",
    ],
)
def test_images_of_any_size(node, normal):
    weights = {"full": normal(4, 4, 3, 3), "single": normal(4, 1, 3, 3), "bias": normal(4)}
    weights |= {"widths": [0, 0, 2, 1, 0, 0, 0, 3], "scales": np.float32([1, 1, 2, 1.5])}
    source = model(f"g (float[n, 4, h, w] x) => (float[] y) {{ y = {node} }}", **weights)
    session = check(source, {"x": normal(2, 4, 7, 8)}, {"x": normal(1, 4, 6, 11)})
    assert session.general is not None


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_stop_at_each_length(op, gates, normal):
    options = ", linear_before_reset = 1" if op == "GRU" else ""
    text = f"""g (float[4, n, 3] x, int32[n] lengths, float[2, n, 5] h) => (float[] y, float[] last) {{
        y, last = {op}<hidden_size = 5, direction = "bidirectional"{options}>(x, w, r, b, lengths, h)
    }}"""
    size = 5 * gates
    source = model(text, w=normal(2, size, 3), r=normal(2, size, 5), b=normal(2, 2 * size))
    check(source, {"x": normal(4, 3, 3), "lengths": np.int32([4, 1, 3]), "h": normal(2, 3, 5)})


def test_the_last_of_several_writes_to_one_place_stays(normal):
    text = "g (float[n, 2] x, int64[m, 1] at, float[m, 2] u) => (float[] y) { y = ScatterND(x, at, u) }"
    feeds = {"x": normal(5, 2), "at": np.array([[1], [-1], [1], [0]]), "u": normal(4, 2)}
    check(model(text), feeds)


def test_noise_is_normal_and_new_for_each_node_and_call():
    text = """g (float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
    }"""
    session, feeds = fusec.onnx.InferenceSession(model(text)), {"x": np.zeros(100_000, np.float32)}
    draws = (np.array([*session.run(None, feeds), *session.run(None, feeds)]) - 3) / 2
    # Each bound is more than six standard errors.
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.03)
    np.testing.assert_allclose((draws < 1).mean(1), 0.8413, atol=0.008)


def test_noise_with_a_seed_is_the_same_in_every_session():
    text = """g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[n] d) {
        a = RandomNormalLike<seed = 0.0>(x)
        b = RandomNormalLike<seed = 0.0>(x)
        c = RandomNormalLike<seed = 0.5>(x)
        d = RandomNormalLike(x)
    }"""
    sessions = [fusec.onnx.InferenceSession(model(text)) for _ in range(2)]
    sessions[0].explain(feeds := {"x": np.zeros(100_000, np.float32)})
    first, second = (np.array([each.run(None, feeds) for _ in range(2)]) for each in sessions)
    np.testing.assert_array_equal(first[:, :3], second[:, :3])
    np.testing.assert_array_equal(first[:, 0], first[:, 1])
    independent = [*first[0, 1:], *first[1, 1:], second[0, 3]]
    np.testing.assert_allclose(np.cov(independent), np.eye(7), atol=0.03)


@pytest.mark.parametrize(
    "node",
    ["Squeeze(x, none)", "Slice(x, one, endless, one, back)", "Slice(x, back, large, one, back)"],
)
def test_empty_axes_and_endless_bounds(node, normal):
    bounds = {"one": [1], "back": [-1], "endless": [2**63 - 1], "large": [2**31 - 1]}
    source = model(
        f"g (float[1, n] x) => (float[] y) {{ y = {node} }}", none=np.int64([]), **bounds
    )
    check(source, {"x": normal(1, 5)})


def test_a_clip_with_one_bound_has_the_largest_number_for_the_other():
    source = "g (float[3] x) => (float[3] y) <float low = {0}> { y = Clip(x, low) }"
    (y,) = fusec.onnx.InferenceSession(model(source)).run(None, {"x": np.float32([-1, 2, np.inf])})
    assert y.tolist() == [0, 2, np.finfo(np.float32).max]


def test_integers_divide_towards_zero():
    text = "g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }"
    check(model(text), {"a": np.int32([7, -7, 7, -7, -6]), "b": np.int32([2, 2, -2, -2, 3])})


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13])
def test_softmax_and_older_opsets(opset, normal):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { s = Softmax<axis = 1>(x) y = Mul(s, w) }"
    check(model(text, opset, w=normal(4)), {"x": normal(2, 3, 4)})


def test_functions_of_the_model_take_attributes(normal):
    text = """g (float[n] x) => (float[n] y) {
        once = own.Leak<slope = 0.5>(x)
        y = own.Leak<slope = 3.0>(once)
    }
    <domain: "own", opset_import: ["" : 20]>
    Leak<slope>(a) => (b) {
        leaked = LeakyRelu<alpha: float = @slope>(a)
        b = Celu<alpha: float = @slope>(leaked)
    }"""
    check(model(text), {"x": normal(9)})


def test_sequences_inside_a_model(normal):
    text = """g (float[n, 5] x) => (float[] y) {
        parts = SplitToSequence<axis = 1>(x, two)
        last = SequenceAt(parts, minus)
        fewer = SequenceErase(parts)
        more = SequenceInsert(fewer, last, zero)
        y = ConcatFromSequence<axis = 1>(more)
    }"""
    check(model(text, two=2, minus=-1, zero=0), {"x": normal(3, 5)})


NETWORK = """g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    first = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
    gate = Sigmoid(first)
    gated = Mul(first, gate)
    sum = Add(gated, first)
    both = Concat<axis = 1>(sum, gated)
    pooled = GlobalAveragePool(both)
    rows = Flatten(pooled)
    hidden = MatMul(rows, dense)
    y = Gemm<transB = 1>(hidden, head, offset)
}"""


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *calls):
        self.calls = iter(calls)

    def get_next(self):
        return next(self.calls, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_what_onnxruntime_quantises(form, normal, tmp_path):
    shapes = {"filters": (4, 3, 3, 3), "bias": [4], "dense": (8, 6), "head": (5, 6), "offset": [5]}
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    original, path = onnx.load_from_string(model(NETWORK, **weights)), tmp_path / "q.onnx"
    del original.opset_import[1:]
    feeds, unsigned = {"x": normal(4, 3, 8, 8)}, quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, weight_type=unsigned)
    else:
        types = {"activation_type": unsigned, "weight_type": unsigned, "per_channel": form == "QDQ"}
        quantization.quantize_static(
            original, path, Samples(feeds), quantization.QuantFormat[form], **types
        )
    check(path, feeds, {"x": normal(1, 3, 8, 8)})
