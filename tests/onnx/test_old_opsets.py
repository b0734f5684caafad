"""The versions of ops from before opset 11."""

import numpy as np
import pytest
from onnx_models import check, check_import, imported, model
from support import assert_close

import fusec

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}


@pytest.mark.parametrize(
    ("name", "opset", "node"),
    [
        ("float16", 7, "y = Clip<min = -0.3, max = 1.7>(x)"),
        ("float16", 10, "y = Clip<min = 0.0>(x)"),
        ("double", 9, "y = Pad<pads = [0, 1, 2, 0, 3, -1], value = 1.1>(x)"),
        ("float16", 7, 'y = Pad<pads = [0, 1, 2, 0, 2, 1], mode = "reflect">(x)'),
        ("double", 9, "y = Slice<starts = [1, -3], ends = [1000, -1], axes = [0, 2]>(x)"),
        ("float", 7, "y = Slice<starts = [1, 1], ends = [2, 9223372036854775807]>(x)"),
        ("float", 9, "y, at = TopK<k = 2, axis = 1>(x)"),
        ("float", 7, "y = BatchNormalization<spatial = 1>(x, v, v, v, v)"),
        ("float", 7, "y = BatchNormalization<spatial = 0>(x, m, m, m, m)"),
        ("float", 8, "y, mask = Dropout<ratio = 0.3>(x)"),
        ("float", 9, "y = Hardmax(x)"),
        (
            "float",
            8,
            "a = Unsqueeze<axes = [3]>(x) y = ImageScaler<bias = [1.0, 2.0, 3.0], scale = 0.5>(a)",
        ),
    ],
)
def test_as_onnxruntime_runs_them(name, opset, node, normal):
    text = f"g ({name}[n, 3, 4] x) => ({name}[] y) {{ {node} }}"
    source = model(text, opset, v=abs(normal(3)), m=abs(normal(3, 4)))
    check_import(source, {"x": normal(2, 3, 4).astype(TYPES[name])})


def test_a_subgraph_has_the_model_s_opset(normal):
    text = """g (float16[5] x, bool test) => (float16[5] y) {
        y = If(test) <
            then_branch = yes () => (float16[5] t) { t = Clip<min = 0.0>(x) },
            else_branch = no () => (float16[5] e) { e = Neg(x) }
        >
    }"""
    check(model(text, 9), {"x": normal(5).astype(np.float16), "test": np.array(True)})


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (6, "Sub<broadcast = 1, axis = 1>(x, v)", lambda x, v: x - v[:, None]),
        (6, "Mul<broadcast = 1>(x, v)", lambda x, v: x * v),
        (6, "PRelu(x, v)", lambda x, v: np.where(x < 0, x * v[:, None], x)),
        (6, "Dropout<is_test = 1>(x)", lambda x, v: x),
        (
            6,
            "BatchNormalization<is_test = 1, epsilon = 0.0>(x, v, v, v, v)",
            lambda x, v: (x - v[:, None]) * v[:, None] ** 0.5 + v[:, None],
        ),
        (5, "Relu<consumed_inputs = [0]>(x)", lambda x, v: np.maximum(x, 0)),
        (4, "Reshape<shape = [0, -1]>(x)", lambda x, v: x.reshape(2, 9)),
        (3, "Concat(x, x)", lambda x, v: np.concatenate([x, x], 1)),
        (1, "Tile(x, two, two)", lambda x, v: np.tile(x, 2)),
        (1, "Pad<paddings = [1, 1, 1, 1, 1, 1]>(x)", lambda x, v: np.pad(x, 1)),
    ],
)
def test_those_that_onnxruntime_has_dropped(opset, node, expected, normal):
    x, v = normal(2, 3, 3), abs(normal(3))
    source = model(f"g (float[n, 3, 3] x) => (float[] y) {{ y = {node} }}", opset, v=v, two=2)
    assert_close(imported(source, {"x": x}), (expected(x, v),))


def test_scan_with_a_batch_axis_is_refused():
    text = """g (float[1, 3] x) => (float[] y) {
        y = Scan<num_scan_inputs = 1, body = b (float a) => (float c) { c = Neg(a) }>("", x)
    }"""
    with pytest.raises(fusec.FusecError, match="unsupported ops: Scan of opset 8"):
        fusec.onnx.InferenceSession(model(text, 8))
