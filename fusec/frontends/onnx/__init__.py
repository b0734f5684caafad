"""The ONNX front end. Only `reader` imports the onnx package as it loads."""
