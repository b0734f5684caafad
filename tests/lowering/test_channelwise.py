"""Depthwise convolutions and those in small groups, against torch in float64."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, gradients, tensors

import fusec
from fusec import nn
from fusec.targets.cpu import description

CASES = {
    "depthwise": ((2, 40, 9, 19), (40, 1, 5, 5), {"padding": 2}),
    "long line": ((2, 24, 150), (24, 1, 31), {"padding": 15}),
    "strided": ((1, 19, 12, 14), (19, 1, 5, 5), {"padding": 2, "stride": 2}),
    "multiplier": ((2, 9, 7, 11), (27, 1, 3, 2), {"padding": (1, 0), "dilation": 2}),
    "groups": ((2, 20, 6, 13), (20, 4, 3, 3), {"padding": 1}),
    "groups that fill no register": ((1, 35, 4, 9), (35, 5, 3, 3), {"padding": 1}),
    "narrowing groups": ((1, 24, 3, 4, 5), (12, 4, 2, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
}


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def check(normal, shape, filters, options, layout=channels_last):
    options = {"groups": shape[1] // filters[1], **options}

    def forward(x, weight):
        return getattr(F, f"conv{x.ndim - 2}d")(x, weight, **options)

    @fusec.jit
    def both(dy, x, weight):
        return nn.conv(x, weight, **options), *nn.conv_grad(dy, x, weight, **options)

    x, weight = layout(normal(*shape)), normal(*filters)
    y = forward(*tensors(x, weight)).detach().numpy()
    dy = layout(normal(*y.shape))
    assert_close(both(dy, x, weight), (y, *gradients(forward, dy, x, weight)), 4e-6)


@pytest.mark.parametrize("case", CASES)
def test_convolution_and_gradients(normal, case):
    check(normal, *CASES[case])


def test_a_row_major_image_narrower_than_a_tile(normal):
    check(normal, (2, 16, 5, 3), (16, 1, 5, 5), {"padding": 2}, np.asarray)


def test_padding_meets_an_infinite_weight():
    x, weight = np.ones((1, 16, 1, 30), np.float32), np.ones((16, 1, 5, 5), np.float32)
    weight[3, 0, 0, 2], weight[4, 0, 2, 0] = np.inf, np.inf

    def convolve(x, weight):
        return nn.conv(x, weight, padding=2, groups=16)

    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(fusec.jit(convolve)(x, weight), convolve(x, weight))


def test_a_last_row_that_is_loaded_as_part_of_one_long_vector(normal, schedule_for, monkeypatch):
    """LLVM 22 moved two of its pixels, where the processor had wider vectors than the schedule."""
    if not description.is_x86() or description.host().vector_bits < 256:
        pytest.skip("it needs AVX2")
    schedule_for(128)
    monkeypatch.setattr(description, "processor", lambda: ("x86-64-v3", ""))
    image, filters, result = (f"tensor<{each}xf64>" for each in ("2x6x6x14", "6x1x3x3", "2x6x3x7"))
    convolve = fusec.compile(f"""func.func @main(%x: {image}, %w: {filters}) -> {result} {{
      %y = nn.conv %x, %w {{stride = [2, 2], before = [1, 1], after = [1, 1], groups = 6}}
      func.return %y : {result}
    }}""")
    x, weight = normal(2, 6, 6, 14, dtype="f8"), normal(6, 1, 3, 3, dtype="f8")
    expected = F.conv2d(*tensors(x, weight), stride=2, padding=1, groups=6).detach().numpy()
    assert_close(convolve(x, weight), expected, 1e-14)
