"""Transposed convolutions, pools and upsampling, with their gradients, all inside fusec."""

import pytest
import torch
import torch.nn.functional as F
from torch_support import assert_same, check_gradients, compiled


def check(capsys, function, *operands, dynamic=None, **tolerances):
    operands = [x.requires_grad_() for x in operands]
    ours, theirs = compiled(function, dynamic, explain=True)(*operands), function(*operands)
    assert_same(ours, theirs, **tolerances)
    ends = [[y for y in results if y.requires_grad] for results in (ours, theirs)]
    slopes = [torch.randn_like(y) for y in ends[0]]
    gradients = (torch.autograd.grad(each, operands, slopes) for each in ends)
    torch.testing.assert_close(*gradients, equal_nan=True, **tolerances)
    assert "In torch" not in capsys.readouterr().out


def test_transposed_convolutions(capsys):
    def layers(x, image, line, bias):
        y = F.conv_transpose2d(x, image, bias, (2, 1), (1, 0), (1, 0), groups=2)
        return y, F.conv_transpose1d(x[0], line, None, 2, 0, 2, dilation=3)

    shapes = (2, 4, 3, 5), (4, 3, 3, 2), (3, 2, 2), (6,)
    check(capsys, layers, *(torch.randn(shape).double() for shape in shapes))


def test_max_pools_choose_among_ties_and_nans_as_eager_does(capsys):
    def pools(x):
        image = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        volume = F.max_pool3d(x, 2, ceil_mode=True)
        image += F.max_pool2d(x, (5, 6), 1, 2, return_indices=True)
        return *image, volume, F.max_pool1d(x[0], 3, 1), F.adaptive_max_pool2d(x, (1, 2))

    x = torch.randn(2, 3, 7, 10).round()
    x[0, 0, 2:4, 3:5], x[0, 1] = torch.nan, -torch.inf
    check(capsys, pools, x)


def test_adaptive_and_volume_averages(capsys):
    def pools(x):
        uneven = F.adaptive_avg_pool2d(x, (2, 13))
        return uneven, F.adaptive_avg_pool3d(x, (1, 5, 5)), F.avg_pool3d(x, 2, 1)

    check(capsys, pools, torch.randn(2, 3, 35, 10))


@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling(capsys, dynamic):
    def resize(x, like):
        doubled = F.interpolate(x, scale_factor=2, mode="bilinear")
        aligned = F.interpolate(x, like.shape, mode="bicubic", align_corners=True)
        return doubled, aligned, F.interpolate(x, scale_factor=2), like * 2

    check(capsys, resize, torch.randn(2, 3, 5, 7), torch.randn(23, 4), dynamic=dynamic)


def test_upsampling_of_lines_and_volumes(capsys):
    def resize(x):
        lines = (F.interpolate(x[0], 17, mode=mode) for mode in ("nearest", "nearest-exact"))
        return *lines, F.interpolate(x[None], scale_factor=(1, 0.7, 1.5), mode="trilinear")

    check(capsys, resize, torch.randn(2, 3, 5, 7))


def test_upsampling_compiles_once_for_all_sizes():
    def resize(x):
        return F.interpolate(x, scale_factor=3, mode="linear")

    run = compiled(resize, dynamic=True)
    for length, stance in ((5, "default"), (38, "fail_on_recompile")):
        x, dy = torch.randn(2, 3, length, requires_grad=True), torch.randn(2, 3, 3 * length)
        with torch.compiler.set_stance(stance):
            assert_same(*(torch.autograd.grad(f(x), x, dy) for f in (run, resize)))


def test_an_infinite_gradient_reaches_only_what_was_read():
    def resize(x):
        return F.interpolate(x, 20, mode="linear")

    x, dy = torch.randn(1, 1, 9, requires_grad=True), torch.ones(1, 1, 20)
    dy[0, 0, [0, 11]] = torch.inf
    assert_same(*(torch.autograd.grad(f(x), x, dy) for f in (compiled(resize), resize)))


def test_upsampling_an_empty_batch():
    def resized(x):
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        others = F.interpolate(x[:, 0], 7), F.interpolate(x[:, None], scale_factor=2)
        return *(F.interpolate(x, (7, 3), mode=mode) for mode in modes), *others

    x = torch.randn(0, 3, 4, 5, requires_grad=True)
    assert_same(compiled(resized)(x), resized(x))


@pytest.mark.parametrize("trains", [False, True])
def test_a_write_through_windows_keeps_what_they_miss(trains):
    def double(x):
        (y := x + 0).unfold(1, 2, 2).mul_(2)
        return y

    x = torch.ones(1, 5, requires_grad=trains)
    with pytest.warns(UserWarning, match="unfold"):
        assert_same(compiled(double)(x), double(x))


def test_a_padded_volume_keeps_its_layout():
    def pad(x):
        return F.pad(x, (1,) * 6, "reflect")

    x = torch.randn(2, 3, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d)
    assert_same(compiled(pad)(x), pad(x))


def test_an_output_padding_that_eager_refuses():
    transposed = compiled(lambda x: F.conv_transpose2d(x, x, None, 2, 0, 2))
    with pytest.raises(RuntimeError, match="output padding"):
        transposed(torch.randn(2, 2, 3, 3))


def test_the_gradient_of_a_strided_convolution_with_a_dynamic_window():
    x, w = torch.randn(2, 4, 28, requires_grad=True), torch.randn(6, 4, 5, requires_grad=True)
    check_gradients(lambda x, w: F.conv1d(x, w, stride=2), x, w, dynamic=True)
