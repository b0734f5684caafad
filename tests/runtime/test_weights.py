"""Weights are folded and packed once, and the originals are released."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, assert_same
from weighted import model

import fusec
from fusec import recycling
from fusec.api import saved
from fusec.dialects.dtypes import F32
from fusec.dialects.function import entry_function
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.parameters import store_of
from fusec.dialects.index import variable
from fusec.dialects.nn.activations import Relu
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.tensors import Spec

WIDTH, LAYERS = 512, 8
BYTES = LAYERS * WIDTH * WIDTH * 4
ROWS = Spec((variable("N"), WIDTH), F32)


def layers(x, **weights):
    for w in weights.values():
        x = (x.apply(MatMul, w) * 0.06).apply(Relu)
    return x


def expected(x, weights):
    for w in weights.values():
        x = np.maximum(x.astype(float) @ w * np.float32(0.06), 0)
    return x


@pytest.fixture
def weights(normal):
    return {f"w{number}": normal(WIDTH, WIDTH) for number in range(LAYERS)}


@pytest.fixture
def no_collector():
    """Release must not wait for it."""
    gc.disable()
    yield
    gc.enable()


def held(compiled):
    executable = compiled.executable
    programs = [each.function for known in executable.programs.values() for each in known]
    stores = map(store_of, [executable.weights.prepared, *programs])
    return sum({x.ctypes.data: x.nbytes for store in stores for x in store.values()}.values())


def test_originals_are_released_and_layouts_share_the_packed_weights(weights, normal, no_collector):
    text, x = str(model(layers, ROWS, **weights)), normal(5, WIDTH)
    given = {key: array.copy() for key, array in weights.items()}
    compiled, originals = fusec.compile(text, parameters=given), [*map(weakref.ref, given.values())]
    del given
    assert [each() for each in originals] == [None] * LAYERS
    for rows in x, np.asfortranarray(x), x[:0]:
        assert_close(compiled(rows), expected(rows, weights), 1e-5)
    assert len(compiled.executable.programs) == 3
    assert BYTES <= held(compiled) < 1.05 * BYTES
    assert_close(compiled.reference(x), expected(x, weights), 1e-5)
    kernel = compiled.explain(x).kernels[0]
    assert {"graph.matmul", "nn.relu"} <= set(kernel.ops) and kernel.lines


def test_loading_takes_little_more_than_the_weights(weights, tmp_path, no_collector, monkeypatch):
    saved.save(entry_function(model(layers, ROWS, **weights)), tmp_path)
    fusec.compile(tmp_path)  # What is imported on first use does not count.
    monkeypatch.setattr(recycling, "SMALLEST_RECYCLED", 1 << 62)  # The heap is not traced.
    tracemalloc.start()
    try:
        compiled = fusec.compile(tmp_path)
        steady, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held(compiled) <= steady < 1.25 * BYTES and peak < 1.4 * BYTES


def test_the_reference_uses_the_originals_while_they_can_be_had(weights, normal, tmp_path):
    module, x = model(layers, ROWS, **weights), normal(1, WIDTH)
    saved.save(entry_function(module), folder := tmp_path / "saved")
    from_memory, from_file = fusec.compile(str(module), parameters=weights), fusec.compile(folder)
    unfolded = x
    for w in weights.values():
        unfolded = np.maximum((unfolded.astype(float) @ w).astype(np.float32) * np.float32(0.06), 0)
    assert_same(from_memory.reference(x), unfolded)
    assert_same(from_file.reference(x), unfolded)
    (weights_file,) = folder.glob("*.safetensors")
    weights_file.write_bytes(b"")
    gc.collect()  # The last reference may still hold what it read.
    assert not np.array_equal(from_file.reference(x), unfolded)
    assert_close(from_file.reference(x), unfolded, 1e-5)


def test_a_weight_that_layers_share_is_packed_once(normal):
    w = normal(WIDTH, WIDTH)
    compiled = fusec.compile(model(lambda x, w: layers(x, a=w, b=w, c=w), ROWS, w=w))
    assert held(compiled) < 1.05 * w.nbytes


def test_models_with_the_same_keys_do_not_share(normal):
    x, text = normal(2, WIDTH), str(model(layers, ROWS, w=normal(WIDTH, WIDTH)))
    stores = [{"w": normal(WIDTH, WIDTH)} for _ in range(2)]
    for compiled, store in [(fusec.compile(text, parameters=store), store) for store in stores]:
        assert_close(compiled(x), expected(x, store))


def test_a_size_that_does_not_fit_is_blamed_on_the_op_as_written(normal):
    image = Spec((1, 2, variable("W")), F32)
    compiled = fusec.compile(model(lambda x, w: x.apply(Conv, w), image, w=normal(8, 2, 3)))
    with pytest.raises(fusec.FusecError, match=r"nn\.conv: a window of \[3\] does not fit"):
        compiled(normal(1, 2, 2))


def test_a_session_s_variants_share_weights_and_check_against_the_file(weights, normal, tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["product"]),
        helper.make_node("Mul", ["product", "scale"], ["scaled"]),
        helper.make_node("Reshape", ["scaled", "shape"], ["y"]),
    ]
    stored = {"w0": weights["w0"], "scale": abs(normal(WIDTH))}
    x_port, shape_port, y_port = (
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, WIDTH]),
        helper.make_tensor_value_info("shape", TensorProto.INT64, [2]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, None),
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "reshaped", [x_port, shape_port], [y_port], initializers)
    (path := tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    session, x = fusec.onnx.InferenceSession(path), normal(1, WIDTH)
    unfolded = (x.astype(float) @ stored["w0"]).astype(np.float32) * stored["scale"]
    addresses = set()
    for shape in (2, -1), (4, -1):
        compiled, arguments = session.compiled_for({"x": x, "shape": np.array(shape)})
        (packed,) = store_of(compiled.executable.weights.prepared).values()
        addresses.add(packed.ctypes.data)
        assert_same(compiled.reference(*arguments), unfolded.reshape(shape))
    assert len(addresses) == 1
