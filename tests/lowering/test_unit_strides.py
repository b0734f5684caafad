"""Nests that are split, collapsed or transposed in strips give the results of NumPy."""

import numpy as np
import pytest
from support import assert_close

import fusec


@pytest.mark.parametrize("shape", [(3, 20, 7, 9), (2, 5, 17, 19), (5, 33, 1, 1)], ids=str)
def test_an_epilogue_in_pieces_and_strips(shape, vector_bits, normal):
    x, weight = normal(shape[0], 24, *shape[2:]), normal(shape[1] + 16, 24, 1, 1)
    other = normal(shape[0], len(weight), *shape[2:])
    expected = np.einsum("nchw,oc->nohw", x.astype(np.float64), weight[..., 0, 0]) * other
    found = fusec.jit(lambda x, w, y: np.multiply(fusec.nn.conv(x, w), y, order="C"))
    assert_close(found(x, weight, other), expected, 1e-5)


def grouped(x, groups):
    x = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    centred = x - x.mean((1, 3), keepdims=True)
    return centred / np.sqrt((centred * centred).mean((1, 3), keepdims=True)), x.max((1, 3))


@pytest.mark.parametrize(
    ("channels", "groups", "dtype"), [(48, 8, "f4"), (2100, 105, "f4"), (30, 3, "f8")]
)
def test_groups_of_channels(channels, groups, dtype, normal):
    x = normal(2, 7, 9, channels, dtype=dtype) + 3
    found = fusec.jit(lambda x: grouped(x, groups))(x)
    for actual, wanted in zip(found, grouped(x.astype(np.float64), groups), strict=True):
        assert_close(actual, wanted, 1e-5)


def standardized(x):
    centred = x - x.mean((0, 2), keepdims=True)
    return centred, centred / np.sqrt((centred * centred).mean((0, 2), keepdims=True))


@pytest.mark.parametrize(("channels", "pixels", "most"), [(141, 49, 9), (259, 196, 57)])
def test_bands_of_channels_at_any_batch(channels, pixels, most, normal):
    image = f"tensor<?x{channels}x{pixels}xf32, #graph.dims<N>>"
    compiled = fusec.compile(f"""func.func @main(%x: {image}) -> ({image}, {image}) {{
      %mean = graph.mean %x {{axes = [0, 2], keepdims = true}}
      %centred = graph.sub %x, %mean
      %squares = graph.mul %centred, %centred
      %variance = graph.mean %squares {{axes = [0, 2], keepdims = true}}
      %deviation = graph.sqrt %variance
      %y = graph.div %centred, %deviation
      func.return %centred, %y : {image}, {image}
    }}""")
    for batch in 1, 7, most:
        x = normal(batch, channels, pixels) + 3
        for actual, wanted in zip(compiled(x), standardized(x.astype(np.float64)), strict=True):
            assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_rows_from_different_loads_at_any_sizes(mode, normal):
    def padded(x):
        return np.pad(x, [(0, 0), (3, 2), (1, 3)], mode)

    compiled = fusec.jit(padded)
    for shape in (5, 56, 56), (2, 301, 70), (3, 4, 5):
        np.testing.assert_array_equal(compiled(x := normal(*shape)), padded(x))


def test_parts_of_a_row_at_any_widths(normal):
    def joined(x, y):
        return np.concatenate([x, y / 3, -x], 1) + 1

    compiled = fusec.jit(joined)
    for widths in (40, 30), (17, 100), (2, 3), (70, 2):
        x, y = (normal(9, width) for width in widths)
        np.testing.assert_array_equal(compiled(x, y), joined(x, y))


@pytest.mark.parametrize("width", [29, 50])
def test_interleaved_rows_and_phases(width, vector_bits, normal):
    def moved(x, y):
        shuffled = np.concatenate([x, -y], 1).reshape(-1, 2, width).transpose(0, 2, 1).copy()
        doubled = np.repeat(x, 2, 1)
        return shuffled, doubled[:, 1:-1] + 1, doubled[:, 1:] * 2

    x, y = normal(9, width), normal(9, width)
    for actual, wanted in zip(fusec.jit(moved)(x, y), moved(x, y), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_transposed_moves_beside_reductions(vector_bits, normal):
    text = """
    !t = tensor<3x70x40xf32>
    func.func @main(%x: !t, %y: tensor<3x40x70xf32>) -> (!t, tensor<40xf32>) {
      %turned = graph.transpose %y {permutation = [0, 2, 1]}
      %sum = graph.add %x, %turned
      %mean = graph.mean %sum {axes = [2], keepdims = true}
      %centred = graph.sub %sum, %mean
      %stored = graph.copy %centred {order = [0, 2, 1]}
      %total = graph.sum %centred {axes = [0, 1]}
      func.return %stored, %total : !t, tensor<40xf32>
    }"""
    x, y = normal(3, 70, 40), normal(3, 40, 70)
    wide = x.astype(np.float64) + y.transpose(0, 2, 1)
    centred = wide - wide.mean(2, keepdims=True)
    for actual, wanted in zip(
        fusec.compile(text)(x, y), (centred, centred.sum((0, 1))), strict=True
    ):
        assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("width", [2, 3, 7])
def test_short_groups_are_transposed_together(width, normal):
    def moved(x, scale):
        return (x * scale[:, None]).transpose(1, 2, 0).copy()

    x, scale = normal(50, 11, width), normal(11)
    np.testing.assert_array_equal(fusec.jit(moved)(x, scale), moved(x, scale))
