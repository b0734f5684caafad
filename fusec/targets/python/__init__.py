"""Writes kernels as Python for numba. The CUDA target and the numba target share it."""
