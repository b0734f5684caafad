"""Rewrites of graphs whose activations are quantised and dequantised around each op (QDQ)."""
