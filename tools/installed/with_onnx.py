"""The `onnx` extra on its own."""

import numpy as np

import fusec

backend = fusec.onnx.Backend  # Before onnx is imported, so that its absence is fusec's error.

import onnx  # noqa: E402

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20]>
    rectify (float[n] x) => (float[n] y) { y = Relu(x) }
""")
x = np.array([-1, 2], np.float32)
assert fusec.onnx.InferenceSession(model).run(None, {"x": x})[0].tolist() == [0, 2]
assert backend.prepare(model).run([x])[0].tolist() == [0, 2]
