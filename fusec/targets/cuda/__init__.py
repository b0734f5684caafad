"""The CUDA target: maps loop nests to threads, and compiles them with numba-cuda."""
