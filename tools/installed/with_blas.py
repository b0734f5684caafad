"""The `blas` extra on its own."""

import numpy as np

import fusec

product = fusec.jit(lambda a: a @ a.T, placement={"matmul": "library"})
a = np.ones((40, 30), np.float32)
assert (product(a) == 30).all() and product.explain(a).kernels[0].placement == "library"
