"""Convolutions and pools, against torch in float64."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, tensors

import fusec
from fusec import nn


def by_torch(name, x, *operands, **options):
    function = getattr(torch.nn.functional, f"{name}{x.ndim - 2}d")
    return function(*tensors(x, *operands), **options).numpy()


def check(name, *operands, tolerance=4e-6, **options):
    def function(*operands):
        return getattr(nn, name)(*operands, **options)

    expected = by_torch(name, *operands, **options)
    for actual in (fusec.jit(function)(*operands), function(*operands)):
        assert actual.dtype == operands[0].dtype
        assert_close(actual, expected, tolerance)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


CONVOLUTIONS = {
    "plain": ((2, 5, 9, 11), (17, 5, 3, 3), {}),
    "pointwise": ((3, 19, 7, 5), (35, 19, 1, 1), {}),
    "strided": ((2, 3, 23, 19), (16, 3, 7, 5), {"stride": 2, "padding": (3, 2)}),
    "stride beyond the window": ((1, 4, 13, 12), (9, 4, 2, 1), {"stride": (3, 4)}),
    "dilated": ((2, 4, 12, 13), (10, 4, 3, 2), {"dilation": (2, 3), "padding": 2}),
    "both": ((1, 6, 15, 14), (8, 6, 3, 3), {"dilation": 2, "stride": (2, 3), "padding": 1}),
    "groups": ((2, 12, 8, 9), (27, 4, 3, 3), {"groups": 3, "padding": 1}),
    "depthwise": ((2, 20, 9, 10), (20, 1, 3, 3), {"groups": 20, "padding": 1, "stride": 2}),
    "depthwise, doubled": ((1, 6, 7, 7), (12, 1, 5, 3), {"groups": 6, "padding": 2}),
    "one output": ((2, 7, 6, 5), (1, 7, 3, 3), {"padding": 1}),
    "whole image": ((1, 3, 5, 5), (11, 3, 5, 5), {}),
    "line": ((3, 5, 131), (12, 5, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "volume": ((2, 4, 5, 6, 7), (10, 2, 2, 3, 3), {"stride": (1, 2, 1), "padding": 1, "groups": 2}),
}
POOLS = {
    "side by side": ((2, 5, 9, 11), {"kernel_size": 2}),
    "overlapping": ((2, 9, 21, 18), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "overhanging": ((2, 3, 10, 8), {"kernel_size": (3, 2), "stride": (2, 3), "ceil_mode": True}),
    "last in padding": ((1, 3, 5, 6), {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
    "large": ((2, 4, 20, 13), {"kernel_size": 5, "stride": 3, "padding": 2, "ceil_mode": True}),
    "whole image": ((3, 10, 7, 7), {"kernel_size": 7}),
    "line": ((2, 3, 133), {"kernel_size": 4, "stride": 3, "padding": 2, "ceil_mode": True}),
    "volume": ((1, 2, 5, 7, 6), {"kernel_size": (2, 3, 2), "stride": 2, "padding": (1, 1, 0)}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv(normal, case):
    x, weight, options = CONVOLUTIONS[case]
    check("conv", normal(*x), normal(*weight), normal(weight[0]), **options)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv_transpose(normal, case):
    x, (outputs, each, *window), options = CONVOLUTIONS[case]
    y, weight = normal(x[0], outputs, *(n // 2 + 2 for n in x[2:])), normal(outputs, each, *window)
    added = np.subtract(options.get("stride", 1), 1).tolist()
    check("conv_transpose", y, weight, normal(x[1]), output_padding=added, **options)


@pytest.mark.parametrize("case", POOLS)
def test_pools(normal, case):
    shape, options = POOLS[case]
    check("max_pool", normal(*shape), tolerance=0, **options)
    for counted in {True, "padding" not in options}:
        check("avg_pool", normal(*shape), count_include_pad=counted, **options)


@pytest.mark.parametrize("padding", [0, 2])
def test_a_window_far_larger_than_the_image_costs_only_the_image(normal, padding):
    x, options = normal(2, 3, 7, 2), {"kernel_size": 40_000, "padding": padding, "ceil_mode": True}
    check("max_pool", x, tolerance=0, **options)
    for counted in True, False:
        check("avg_pool", x, count_include_pad=counted, **options)


def test_dilated_max_pool(normal):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": (2, 1), "ceil_mode": True}
    check("max_pool", normal(2, 3, 12, 10), tolerance=0, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_padding(normal):
    x, weight = normal(2, 3, 8, 9), normal(8, 3, 2, 4)
    check("conv", x, weight, padding="same", dilation=(3, 1))
    padded = np.pad(x, [(0, 0), (0, 0), (0, 2), (1, 1)])
    assert_close(nn.conv(x, weight, padding=[(0, 2), 1]), by_torch("conv", padded, weight))


@pytest.mark.parametrize(
    "layout", [channels_last, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[:, ::-1, :, ::2]]
)
def test_layouts(normal, layout):
    x, weight = layout(normal(2, 10, 7, 9)), layout(normal(10, 10, 3, 3))
    check("conv", x, weight, padding=1)
    check("conv_transpose", x, weight, stride=2)
    check("max_pool", x, kernel_size=3, stride=2, padding=1, tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float16, 2**-11)])
def test_types(normal, dtype, tolerance):
    x, weight = normal(2, 6, 8, 7, dtype=dtype), normal(9, 6, 3, 3, dtype=dtype)
    check("conv", x, weight, padding=1, tolerance=tolerance)
    check("avg_pool", x, kernel_size=3, stride=1, tolerance=tolerance)


def test_special_values_reach_only_their_windows(normal):
    x, weight = normal(1, 2, 12, 12), normal(2, 9, 3, 3)
    x[0, 0, 1, 1], x[0, 1, 6, 7], x[0, 0, 9:, :4] = np.nan, np.inf, -np.inf
    check("conv", x, weight.swapaxes(0, 1), padding=1)
    check("conv_transpose", x, weight, stride=2, padding=1)
    check("max_pool", x, kernel_size=3, stride=2, padding=1, tolerance=0)
    check("avg_pool", x, kernel_size=2)


def test_no_samples(normal):
    check("conv", normal(0, 3, 5, 5), normal(8, 3, 3, 3))
    check("max_pool", normal(0, 3, 5, 5), kernel_size=2)


def test_a_block_serves_every_batch_and_image(target, normal):
    def block(x, weight, bias):
        return nn.max_pool(nn.relu(nn.conv(x, weight, bias, padding=1)), 3, 2, 1)

    jitted, weight, bias = fusec.jit(block), normal(8, 3, 3, 3), normal(8)
    for shape in ((5, 3, 21, 6), (7, 3, 24, 6)):
        hidden = np.maximum(by_torch("conv", x := normal(*shape), weight, bias, padding=1), 0)
        expected = by_torch("max_pool", hidden, kernel_size=3, stride=2, padding=1)
        assert_close(jitted(x, weight, bias), expected, 4e-6)
    assert len(jitted._variants) == 1


def test_on_the_gpu(gpu, normal):
    check("conv", normal(2, 4, 7, 6), normal(6, 2, 3, 2), groups=2, stride=2, padding=1)
    check("conv_transpose", normal(1, 3, 4, 5), normal(3, 2, 4, 4), stride=2, padding=1)
    check("avg_pool", normal(2, 3, 7, 8), kernel_size=3, stride=2, padding=1, ceil_mode=True)


def test_integers_are_exact():
    x = np.arange(-40, 40, dtype=np.int32).reshape(1, 2, 5, 8)
    weight = x[:, :, :2, :3]
    assert_same(fusec.jit(nn.conv)(x, weight), by_torch("conv", x * 1.0, weight * 1.0).astype("i4"))
    assert_same(
        fusec.jit(nn.max_pool)(x, 2, 2, 1),
        by_torch("max_pool", x * 1.0, kernel_size=2, padding=1).astype("i4"),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nn.conv(x[0, 0], w), r"must be \[batch, channels, \*space\]"),
        (lambda x, w: nn.conv(x, w[0]), "the weight has 3 axes, but x has 4"),
        (lambda x, w: nn.conv(x, w, groups=3), "does not suit .* in 3 groups"),
        (lambda x, w: nn.conv(x, w, stride=(1, 2, 3)), "stride must be an integer, or 2 of them"),
        (lambda x, w: nn.conv(x, w, stride=0), "must be at least 1"),
        (lambda x, w: nn.conv(x, w, padding="full"), "padding must be an integer"),
        (lambda x, w: nn.conv(x, w, padding="same", stride=2), "needs a stride of 1"),
        (lambda x, w: nn.conv_transpose(x, w, padding=-1), "cannot be negative"),
        (lambda x, w: nn.max_pool(x, 30), "does not fit"),
        (lambda x, w: nn.avg_pool(x, 2.5), "kernel_size must be an integer"),
    ],
)
def test_bad_arguments(normal, call, message):
    for function in (call, fusec.jit(call)):
        with pytest.raises(fusec.FusecError, match=message):
            function(normal(2, 4, 20, 20), normal(4, 4, 3, 3))
