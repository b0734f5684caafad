"""From the code of one thread to a numba CUDA kernel, and on to machine code."""
