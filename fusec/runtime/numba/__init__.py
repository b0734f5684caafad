"""Runs programs of the numba target, from Python."""
