"""ONNX sessions, and the back end that the onnx package calls."""
