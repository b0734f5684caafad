"""The front ends, which turn NumPy functions, PyTorch graphs and ONNX models into graph IR."""
