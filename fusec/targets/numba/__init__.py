"""The numba target: scalar loop nests as readable Python, compiled by `numba.njit`."""
