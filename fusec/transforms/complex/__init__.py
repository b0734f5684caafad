"""Rewrites ops on complex numbers as ops on floats."""
