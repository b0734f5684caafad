"""Images are channels-last between parts and when they are saved, and nothing can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import assert_same, check_gradients, compiled

from fusec.costs import cost_model
from fusec.frontends.torch.layouts import apply_layouts
from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.values import value_of
from fusec.targets.cpu.processors import ZEN5


def shuffled(y):
    return y.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


BETWEEN = {
    "chunks": lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "shuffle": shuffled,
    "group norm": lambda y: F.group_norm(y, 2),
    "pad and pool": lambda y: getattr(F, f"avg_pool{y.ndim - 2}d")(
        F.pad(y, (1, 1) * (y.ndim - 2), "reflect"), 3, 1
    ),
    "tokens": lambda y: F.layer_norm(y.flatten(2).mT, (6,)).mT.reshape(y.shape),
    "no view": lambda y: y.view(2, -1).sin().view(y.shape),
}


@pytest.mark.parametrize("extent", [(7,), (5, 7)], ids=["1d", "2d"])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_an_image_reaches_the_next_convolution_without_a_copy(between, extent):
    conv = getattr(F, f"conv{len(extent)}d")
    with FakeTensorMode():
        x, weight = torch.empty(2, 6, *extent), torch.empty(6, 6, *[1] * len(extent))
        graph = make_fx(lambda x, w: conv(between(conv(x, w)).relu(), w))(x, weight).graph
    apply_layouts(graph, Placer(cost_model(ZEN5)))
    _, last = graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert last.args[0].target is aten.relu.default
    assert value_of(last.args[0]).stride(1) == 1


def test_torch_can_run_a_reordered_graph():
    """It does so for tensors with tangents, and its own kernels then choose other strides."""

    def layers(x, weight):
        y = F.group_norm(F.conv1d(x, weight).tanh(), 2)
        return F.conv1d(F.layer_norm(y.mT.reshape(-1, 6), (6,)).view(2, 7, 6).mT, weight)

    x, weight, run = torch.randn(2, 6, 7), torch.randn(6, 6, 1), compiled(layers)
    run(x, weight)
    with forward_ad.dual_level():
        assert_same(run(x, weight), layers(x, weight))


def test_a_vector_needs_no_copy():
    with FakeTensorMode():
        x, weight = torch.empty(2, 6, 5, 7), torch.empty(6, 6, 1, 1)
        graph = make_fx(lambda x, w: F.conv2d(x, w).sum([0, 2, 3]))(x, weight).graph
    apply_layouts(graph, Placer(cost_model(ZEN5)))
    assert graph.output_node().args[0].target is aten.sum.dim_IntList


def test_an_update_of_an_input_keeps_its_layout():
    def layer(x, weight):
        return x.slice_scatter(F.conv2d(x, weight), 1, 0, 2)

    with FakeTensorMode():
        graph = make_fx(layer)(torch.empty(2, 6, 5, 7), torch.empty(2, 6, 1, 1)).graph
    apply_layouts(graph, Placer(cost_model(ZEN5)))
    (update,) = graph.find_nodes(op="call_function", target=aten.slice_scatter.default)
    assert value_of(update).is_contiguous()


@pytest.mark.parametrize(
    ("extent", "options"), [((7,), {"dynamic": True}), ((5, 3), {"products": "torch"})]
)
def test_results_and_gradients_are_eagers(extent, options):
    conv = getattr(F, f"conv{len(extent)}d")

    def layers(x, weight):
        y = conv(x, weight)
        z = BETWEEN["tokens"](conv(shuffled(BETWEEN["chunks"](y)).tanh(), weight))
        z = F.group_norm(z[..., 1:] + 1, 3)
        # torch runs the last two ops, and one of them reads the strides.
        return y, y[:, 1:], z.flatten(2).i0(), z.as_strided((4, 3), (5, 2))

    x, weight = torch.randn(2, 6, *extent), torch.randn(6, 6, *[1] * len(extent)) / 3
    check_gradients(layers, x, weight, **options)
