"""What onnxruntime's converter, optimisers and quantiser write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import check, check_import, model
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

NETWORK = """g (float[n, 3, 6, 6] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
    b = Clip(a, low, high)
    c = Conv(b, filters)
    d = HardSigmoid<alpha = 0.1, beta = 0.4>(c)
    rows = Flatten(d)
    e = Gemm<transB = 1>(rows, dense)
    y = LeakyRelu<alpha = 0.3>(e)
}"""


@pytest.fixture
def network(normal):
    weights = {"filters": normal(3, 3, 3, 3), "bias": normal(3), "dense": normal(5, 48)}
    return model(NETWORK, low=np.float32(-0.5), high=np.float32(1), **weights)


def ops_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_the_float16_converter(network, normal):
    proto = convert_float_to_float16(onnx.load_from_string(network), keep_io_types=True)
    assert "x" not in proto.graph.node[0].input  # Its cast comes after its reader.
    check(proto.SerializeToString(), {"x": normal(2, 3, 6, 6)}, tolerance=1e-2)


def test_the_graph_optimiser(network, normal, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "m.onnx")
    onnxruntime.InferenceSession(network, options)
    assert ops_of(path) == {"FusedConv", "Flatten", "FusedGemm"}
    check(path, {"x": normal(2, 3, 6, 6)})


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm(normal, tmp_path, per_channel):
    text = """g (float[t, 2, 6] x) => (float[t, 2, 2, 4] y) {
        [layer] y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
    }"""
    proto = onnx.load_from_string(
        model(text, w=normal(2, 16, 6), r=normal(2, 16, 4), b=normal(2, 32))
    )
    del proto.opset_import[1:]
    # At 8 bits, onnxruntime's products saturate on some processors.
    quantization.quantize_dynamic(
        proto, path := tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True
    )
    assert ops_of(path) == {"DynamicQuantizeLSTM"}
    check(path, {"x": normal(5, 2, 6)}, tolerance=1e-4)


@pytest.mark.parametrize(
    ("node", "mask"),
    [
        ("y = Attention<num_heads = 2>(x, w, b)", [0]),
        ("y = Attention<num_heads = 2, scale = 0.1>(x, w, b, mask)", [3, 2]),
        ("y = Attention<num_heads = 2>(x, w, b, mask)", [3, 2, 1, 0]),
        (
            "y = Attention<num_heads = 2, mask_filter_value = -2.0>(x, w, b, mask)",
            [[1, 0, 1], [0, 1, 1]],
        ),
        ("y = Attention<num_heads = 2>(x, w, b, mask, , extra)", np.tri(3)[None].repeat(2, 0)),
        ("y = Attention<num_heads = 2, qkv_hidden_sizes = [10, 10, 4]>(x, w, b)", [0]),
        ("y, z = Attention<num_heads = 2, unidirectional = 1>(x, w, b, mask, past)", [5, 4]),
        ("y = QAttention<num_heads = 2>(u, q, b, scale, scale, mask, zero)", [3, 2]),
        ("y = QLinearWhere(flags, u, scale, zero, u, other, zero, scale, zero)", [0]),
        ("y, , , z = SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x, v, v)", [0]),
        (
            "y, z = EmbedLayerNormalization(mask, mask, table, table, table, v, v, mask)",
            [[1, 1, 0], [1, 0, 0]],
        ),
        (
            "y, z = EmbedLayerNormalization(mask, , table, table, , v, v, , mask)",
            [[4, 1, 0], [1, 2, 3]],
        ),
    ],
)
def test_the_ops_of_transformers(node, mask, normal):
    shapes = {
        "w": (8, 24),
        "b": [24],
        "v": [8],
        "extra": (1, 2, 3, 3),
        "past": (2, 2, 2, 2, 4),
        "table": (5, 8),
    }
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    weights |= {
        "q": np.int8(normal(8, 24) * 9),
        "u": np.uint8(abs(normal(2, 3, 8)) * 30),
        "flags": normal(8) > 0,
    }
    weights |= {"scale": np.float32(0.03), "other": np.float32(0.02), "zero": np.uint8(20)}
    body = node.replace(" = ", " = com.microsoft.", 1)
    proto = onnx.load_from_string(
        model(f"g (float[n, t, 8] x) => () {{ {body} }}", mask=np.int32(mask), **weights)
    )
    proto.graph.output.extend(onnx.ValueInfoProto(name=x) for x in proto.graph.node[0].output if x)
    check_import(proto.SerializeToString(), {"x": normal(2, 3, 8)}, 1e-4)
