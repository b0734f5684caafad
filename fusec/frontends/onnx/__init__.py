"""The ONNX front end. Only `reader` and `backend` need the onnx package."""
