"""Products and convolutions in tiles. Small integers make every order of the sum exact."""

import numpy as np
import pytest
from cuda_on_cpu import record_launches
from support import assert_same, record

import fusec
from fusec import nn
from fusec.targets.cuda.schedule.tiles import TiledProduct


@pytest.fixture
def integers():
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: generator.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def tiles(monkeypatch):
    """Lists the products that get tiles."""
    return record(monkeypatch, TiledProduct, "emit")


def native(function):
    return fusec.jit(function, placement={"matmul": "native"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.float16])
def test_each_type_with_a_prologue_and_an_epilogue(gpu, integers, tiles, dtype):
    def layer(x, w, bias):
        return np.maximum(-x @ w.T + bias, 0)

    arguments = [integers(*shape, dtype=dtype) for shape in ((70, 21), (68, 21), (68,))]
    assert_same(native(layer)(*arguments), layer(*arguments))
    assert len(tiles) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(gpu, integers, tiles, seed):
    generator = np.random.default_rng(seed)
    batch, rows, depth, columns = generator.choice([2, 3, 8, 17, 32, 65, 130, 300], 4)
    a, b = integers(batch % 4, rows, depth), integers(depth, columns)
    a = np.ascontiguousarray(a.mT).mT if seed % 2 else a
    b = np.asfortranarray(b) if seed % 3 else integers(batch % 4, depth, columns)
    assert_same(native(np.matmul)(a, b), a @ b)
    assert len(tiles) == bool(batch % 4)


def test_one_kernel_serves_other_sizes(gpu, integers):
    product = native(np.matmul)
    for rows, depth, columns in (70, 20, 68), (129, 33, 72), (64, 8, 67), (5, 1100, 9):
        a, b = integers(rows, depth), integers(depth, columns)
        assert_same(product(a, b), a @ b)


@pytest.mark.huge
@pytest.mark.parametrize("depth", [100, 1500])
def test_the_largest_tiles(gpu, integers, depth):
    a, b = integers(4099, depth), integers(depth, 2052)
    assert_same(native(np.matmul)(a, b), a @ b)


def test_in_the_simulator(simulator, integers, tiles):
    a, b = integers(9, 19), integers(19, 12)
    assert_same(native(lambda a, b: a @ b + 1)(a, b), a @ b + 1)
    assert len(tiles) == 1


@pytest.mark.parametrize(
    "params",
    [{"padding": 1}, {"stride": 2, "dilation": 2}, {"groups": 2, "padding": ((0, 2), (1, 0))}],
)
def test_a_convolution_and_its_gradients(gpu, integers, tiles, params):
    def all_three(x, w):
        y = nn.conv(x, w, **params)
        return y, *nn.conv_grad(np.sign(y), x, w, **params)

    x, w = integers(3, 16, 11, 13), integers(24, 16 // params.get("groups", 1), 3, 3)
    assert_same(fusec.jit(all_three)(x, w), fusec.jit(all_three, target="cpu")(x, w))
    assert len(tiles) == 3


def test_few_tiles_share_a_long_sum(gpu, integers, tiles, monkeypatch):
    a, b, launches = integers(20, 5003), integers(5003, 12), record_launches(monkeypatch, gpu)
    assert_same(native(lambda a, b: a @ b * 2)(a, b), a @ b * 2)
    assert (len(tiles), len(launches)) == (1, 2)


def test_the_error_of_a_long_sum_is_that_of_one_block(gpu):
    a = np.full((130, 4, 20_000), 0.1, np.float32)
    total = native(np.matmul)(a, np.ones((130, 20_000, 4), np.float32))
    assert np.abs(total / a[0, 0].sum(dtype=np.float64) - 1).max() < 3e-6


@pytest.mark.parametrize("depth", [13, 1030])
def test_a_special_value_reaches_only_its_own_sums(gpu, integers, depth):
    """The last term and the last row are what a tile repeats past the ends."""
    a, b = integers(130, 5, depth), np.ones((130, depth, 6), np.float32)
    a[:, -1, -1], a[:, 0, 0], b[:, -1, 2] = np.inf, np.nan, -np.inf
    assert_same(native(np.matmul)(a, b), np.einsum("bij,bjk->bik", a, b))
