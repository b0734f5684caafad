"""The gradients of convolutions and pools, against torch's autograd in float64."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, gradients, tensors

import fusec
from fusec import nn

CONVOLUTIONS = {
    "flipped window": ((2, 6, 7, 9), (8, 3, 3, 2), {"groups": 2, "padding": 1, "dilation": (2, 1)}),
    "padding beyond the window": ((1, 3, 5, 4), (4, 3, 2, 1), {"padding": 2}),
    "stencil": ((2, 9, 8, 9), (9, 1, 3, 3), {"groups": 9, "padding": 1, "stride": (2, 3)}),
    "strided line": ((3, 17, 131), (18, 17, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "one window": ((3, 4, 5, 4), (9, 4, 5, 4), {}),
    "few outputs": ((2, 9, 23, 24), (2, 9, 3, 2), {"padding": (1, 0)}),
    "volume": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"stride": (1, 2, 2)}),
}
POOLS = {
    "side by side": ((2, 5, 9, 11), {"kernel_size": 2}),
    "overlapping": ((2, 17, 12, 11), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "gaps": ((2, 3, 10, 8), {"kernel_size": (3, 2), "stride": (2, 3), "ceil_mode": True}),
    "last in padding": ((1, 3, 5, 6), {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
    "large": ((1, 4, 9, 8), {"kernel_size": 5, "stride": 1, "padding": 2}),
    "line": ((2, 3, 133), {"kernel_size": 4, "stride": 3, "padding": 2, "ceil_mode": True}),
    "volume": ((1, 2, 5, 7, 6), {"kernel_size": (2, 3, 2), "stride": 2, "padding": (1, 1, 0)}),
}


def check(normal, name, *operands, compiles=True, **options):
    def forward(*operands):
        return getattr(F, f"{name}{operands[0].ndim - 2}d")(*operands, **options)

    def backward(*operands):
        return getattr(nn, f"{name}_grad")(*operands, **options)

    dy = normal(*forward(*tensors(*operands)).shape)
    for function in (backward, fusec.jit(backward))[: 1 + compiles]:
        assert_close(function(dy, *operands), gradients(forward, dy, *operands), 4e-6)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv(normal, case):
    x, weight, options = CONVOLUTIONS[case]
    check(normal, "conv", normal(*x), normal(*weight), **options)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("case", POOLS)
def test_pools_with_ties(normal, name, case):
    shape, options = POOLS[case]
    check(normal, name, normal(*shape).round(), compiles=case != "volume", **options)


def test_options_of_one_pool(normal):
    x, options = normal(2, 3, 9, 8), {"kernel_size": 3, "stride": 2, "padding": 1}
    check(normal, "max_pool", x, dilation=2, compiles=False, **options)
    check(normal, "avg_pool", x, count_include_pad=False, compiles=False, **options)


def test_padding_never_takes_the_gradient_of_a_maximum(normal):
    x = np.full((1, 1, 4, 4), -np.inf, np.float32)
    check(normal, "max_pool", x, kernel_size=3, stride=2, padding=1, compiles=False)


def test_an_infinite_gradient_stays_in_its_window():
    dy, x = np.float32([[[np.inf, 3]]]), np.zeros((1, 1, 5), np.float32)
    assert nn.avg_pool_grad(dy, x, 3, 2).tolist() == [[[np.inf, np.inf, np.inf, 1, 1]]]


def test_a_gradient_of_another_shape_is_refused(normal):
    with pytest.raises(fusec.FusecError, match=r"dy must be f32\[1, 2, 3\]"):
        nn.max_pool_grad(normal(1, 2, 4), normal(1, 2, 6), 2)
