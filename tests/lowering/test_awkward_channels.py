"""Convolutions and products whose channels or columns fill no whole number of registers."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, gradients, tensors

import fusec
from fusec import nn

CASES = {
    "stem": ((2, 3, 9, 71), (24, 3, 3, 3), {"padding": 1, "stride": 2}),
    "line longer than a task": ((1, 3, 3, 301), (20, 3, 2, 3), {"padding": (1, 2)}),
    "volume": ((1, 5, 3, 4, 21), (35, 5, 2, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_convolution_and_weight_gradient(normal, case):
    shape, filters, options = CASES[case]

    def forward(x, weight):
        return getattr(F, f"conv{x.ndim - 2}d")(x, weight, **options)

    @fusec.jit
    def both(dy, x, weight):
        return nn.conv(x, weight, **options), nn.conv_grad(dy, x, weight, **options)[1]

    x, weight = np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1), normal(*filters)
    y = forward(*tensors(x, weight)).detach().numpy()
    dy = normal(*y.shape)
    assert_close(both(dy, x, weight), (y, gradients(forward, dy, x, weight)[1]), 4e-6)


@pytest.mark.parametrize(("rows", "terms", "dtype"), [(45, 5200, "f4"), (5, 70, "f8")])
def test_rows_that_share_a_register_stay_apart(normal, rows, terms, dtype):
    columns = 20 if dtype == "f4" else 10
    a, b = normal(rows, terms).astype(dtype), normal(terms, columns).astype(dtype)
    a[2, 7], b[:, -1] = np.nan, b[:, 0]
    result = fusec.jit(lambda a, b: a @ b)(a, b)
    np.testing.assert_allclose(result, a.astype("f8") @ b, atol=2e-6 * terms**0.5 * 4)
    np.testing.assert_array_equal(result[:, -1], result[:, 0])


def test_a_mean_s_gradient_that_is_divided_before_its_broadcast(normal):
    def share(dy):
        return np.broadcast_to(dy, (2, 19, 3, 5)) / np.float32(15)

    dy = normal(2, 19, 1, 1)
    np.testing.assert_array_equal(fusec.jit(share)(dy), share(dy), strict=True)
