"""Converters with index arithmetic of their own, which a sample of all ops seldom reaches."""

import pytest
import torch
import torch.nn.functional as F
from torch_support import assert_same, check, compiled


def check_gradients(function, *operands):
    operands = [x.requires_grad_() for x in operands]
    ours, theirs = compiled(function, products="fusec")(*operands), function(*operands)
    assert_same(ours, theirs)
    slopes = torch.randn(theirs.shape, dtype=theirs.dtype)
    torch.testing.assert_close(*(torch.autograd.grad(y, operands, slopes) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((6, 2, 3, 2), {"groups": 2, "padding": (2, 0), "dilation": (2, 1)}),
        ((4, 1, 3, 3), {"groups": 4, "padding": 1, "stride": (2, 3)}),
        ((9, 4, 1, 1), {"stride": 2}),
    ],
)
def test_convolution(weight, options):
    operands = (torch.randn(shape).double() for shape in ((2, 4, 8, 9), weight, weight[:1]))
    check_gradients(lambda *operands: F.conv2d(*operands, **options), *operands)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_wide_enough_for_its_input_to_be_turned(stride):
    operands = torch.randn(2, 80, 5, 6).double(), torch.randn(70, 80, 3, 2).double()
    check_gradients(lambda *operands: F.conv2d(*operands, None, stride, 1), *operands)


def test_a_wide_layers_computed_gradient_is_turned():
    operands = torch.randn(2, 3, 5, 130).double(), torch.randn(520, 130).double()
    check_gradients(lambda *operands: F.linear(*operands).tanh(), *operands)


def test_attention_with_shared_heads_and_a_row_that_sees_nothing():
    mask = torch.rand(5, 7) > 0.3
    mask[2] = False
    operands = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 8)
    check_gradients(lambda *x: F.scaled_dot_product_attention(*x, mask, enable_gqa=True), *operands)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_a_strided_convolution_and_an_average_pool(dynamic):
    def function(x, weight):
        return F.avg_pool2d(F.conv2d(x, weight, None, 2, 1), 3, 2, 1, count_include_pad=False)

    x = torch.randn(2, 3, 14, 17).double()
    torch._dynamo.maybe_mark_dynamic(x, [2, 3] * dynamic)
    check_gradients(function, x, torch.randn(4, 3, 3, 3).double())


def test_a_power_of_booleans_is_boolean():
    x = torch.tensor([True, False])
    assert_same(compiled(lambda x: x**True)(x), x**True)


def test_cross_entropy_with_weights_and_ignored_rows():
    labels, weights = torch.tensor([2, -100, 0, 4]), torch.rand(5)
    check_gradients(lambda x: F.cross_entropy(x, labels, weights), torch.randn(4, 5))


def test_pixel_shuffles():
    check_gradients(
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 3).tanh(), 2), torch.randn(2, 18, 4, 6)
    )


def test_special_values_where_torch_departs_from_numpy():
    def corners(x, ones):
        unread = torch.addmm(ones, x[:, None], ones[None], alpha=0)
        return (x % 2).signbit()[1:], (x % -2).signbit()[1:], x.half() ** 0.5, unread

    check(corners, torch.tensor([-torch.inf, -4, -0.0, 0, 4, 3]), torch.ones(2))
