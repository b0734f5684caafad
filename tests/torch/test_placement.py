"""What stays in torch for speed, and how images lie, on processors that need not be this one."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusec.costs import cost_model
from fusec.frontends.torch.layouts import apply_layouts
from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.values import memory_order, value_of
from fusec.targets.cpu.processors import ZEN3, ZEN5

on_both = pytest.mark.parametrize("target", [ZEN3, ZEN5], ids=lambda target: target.name)


def traced(op, function, *shapes, dtype=torch.float32):
    """Returns the op's node in the function's graph."""
    with FakeTensorMode():
        graph = make_fx(function)(*(torch.empty(shape, dtype=dtype) for shape in shapes)).graph
    (node,) = graph.find_nodes(op="call_function", target=op)
    return node


def stays_in_torch(target, node):
    return Placer(cost_model(target)).why_torch_is_faster(node) is not None


@on_both
@pytest.mark.parametrize(
    ("device", "count", "stays"),
    [("cpu", 1 << 20, False), ("cuda", 1024, False), ("cuda", 1025, True)],
)
def test_scatters(target, device, count, stays):
    def scatter(x, values):
        return x.scatter_add(0, values.long(), values)

    node = traced(aten.scatter_add.default, scatter, 9, count)
    node.args[0].meta["val"].fake_device = torch.device(device)
    assert stays_in_torch(target, node) == stays


@pytest.mark.parametrize(
    ("has_amx", "rows", "width", "stays"),
    [
        (False, 64, 2048, False),
        (True, 64, 2048, True),
        (True, 4, 2048, False),
        (True, 64, 8, False),
    ],
)
def test_only_a_matrix_unit_takes_16_bit_products(monkeypatch, has_amx, rows, width, stays):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    node = traced(aten.mm.default, torch.mm, (rows, width), (width, width), dtype=torch.bfloat16)
    assert stays_in_torch(ZEN5, node) == stays


@pytest.mark.parametrize(("target", "rows"), [(ZEN3, 64), (ZEN5, 128)], ids=["zen3", "zen5"])
def test_a_large_product_grows_with_the_processors_speed(target, rows):
    nodes = (traced(aten.mm.default, torch.mm, (n, 128), (128, 512)) for n in (rows - 1, rows))
    assert [*map(Placer(cost_model(target)).is_large_product, nodes)] == [False, True]


@pytest.mark.parametrize(
    ("target", "channels", "groups", "is_last"),
    [(ZEN5, 3, 1, True), (ZEN5, 16, 16, True), (ZEN5, 8, 8, False), (ZEN3, 8, 8, True)],
)
def test_a_stencil_is_channels_last_only_if_they_fill_a_vector(target, channels, groups, is_last):
    shapes = (2, channels, 9, 9), (channels, channels // groups, 3, 3)
    node = traced(aten.convolution.default, lambda x, w: F.conv2d(x, w, groups=groups), *shapes)
    apply_layouts(node.graph, Placer(cost_model(target)))
    assert (memory_order(value_of(node))[-1] == 1) == is_last


def test_a_narrow_stencil_takes_the_order_of_its_neighbours():
    def layers(x, depthwise, dense):
        return F.conv2d(F.conv2d(x, depthwise, groups=3).relu(), dense)

    node = traced(aten.relu.default, layers, (2, 3, 9, 9), (3, 1, 3, 3), (8, 3, 1, 1))
    apply_layouts(node.graph, Placer(cost_model(ZEN5)))
    assert memory_order(value_of(node)) == (0, 2, 3, 1)
