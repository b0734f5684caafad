"""A compiled function keeps the weights that it was given, whatever happens to their arrays."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from support import assert_same
from weighted import model

import fusec
from fusec.dialects.graph.composites import MatMul

WIDTHS = [16, 528]
"""Weights of the first width are kept for the reference, and those of the second are too large."""


def layer(x, w, b):
    return x.apply(MatMul, w) + b, b


def given(width):
    return {"w": np.eye(width, dtype=np.float32), "b": np.ones(width, np.float32)}


def assert_first_model(compiled, x):
    expected = x + 1, x[0]
    for run in compiled, compiled.reference, pickle.loads(pickle.dumps(compiled)):
        assert_same(run(x), expected)


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r+")


HOLDERS = {
    "array": lambda array, path: array,
    "view": lambda array, path: np.stack([array, array])[1],
    "strided": lambda array, path: np.stack([array, array], -1)[..., 0],
    "tensor": lambda array, path: torch.from_numpy(array),
    "file": mapped,
}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_later_changes_have_no_effect(width, holder, tmp_path):
    x, arrays = np.ones((4, width), np.float32), given(width)
    text = str(model(layer, x, **arrays))
    store = {key: HOLDERS[holder](each, tmp_path / f"{key}.npy") for key, each in arrays.items()}
    compiled = fusec.compile(text, parameters=store)
    for _ in range(2):  # Before the first call, and after it.
        for each in store.values():
            each *= 10
        assert_first_model(compiled, x)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_module_is_compiled_with_the_values_that_it_has_then(width):
    x, arrays = np.ones((4, width), np.float32), given(width)
    module = model(layer, x, **arrays)
    first, session = fusec.compile(module), fusec.onnx.InferenceSession(module)
    arrays["w"] *= 10
    arrays["b"] *= 100
    assert_same(fusec.compile(module)(x), (x * 110, x[0] * 100))
    assert_first_model(first, x)
    assert_same(session.run(None, {session.get_inputs()[0].name: x})[0], x + 1)


def test_writing_to_a_result_leaves_the_weights_alone():
    x = np.ones((4, 16), np.float32)
    compiled = fusec.compile(model(layer, x, **given(16)))
    for run in compiled, compiled.reference:
        run(x)[1][...] = 7
    assert_first_model(compiled, x)


def test_a_session_keeps_the_weights_of_a_proto_or_a_buffer():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N, 32] x, int64[1] shape) => (float[M] y) {
            product = MatMul(x, w)  biased = Add(product, b)  y = Reshape(biased, shape) }""")
    tensors = (onnx.numpy_helper.from_array(each, key) for key, each in given(32).items())
    proto.graph.initializer.extend(tensors)
    buffer = bytearray(proto.SerializeToString())
    sessions = [fusec.onnx.InferenceSession(each) for each in (proto, buffer)]
    for tensor in proto.graph.initializer:
        tensor.raw_data = bytes(len(tensor.raw_data))
    buffer[:] = bytes(len(buffer))
    for session in sessions:
        (y,) = session.run(None, {"x": np.ones((2, 32), np.float32), "shape": np.array([-1])})
        assert_same(y, np.full(64, 2, np.float32))
