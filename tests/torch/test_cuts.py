"""Where a graph with large products is cut into parts. The tensors are fake, so nothing runs."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusec.api.torch.assemble import steps_of
from fusec.costs import cost_model
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.schedule import Schedule
from fusec.frontends.torch.support import refusals
from fusec.targets.cpu.processors import ZEN5

BLOCK = ["sin", "mm", "relu", "mm", "add"]


def parts_of_blocks(name):
    def blocks(x, weights):
        for up, down in weights:
            x = x + (x.sin() @ up).relu() @ down
        return x

    with FakeTensorMode():
        weights = [(torch.empty(256, 512), torch.empty(512, 256)) for _ in range(3)]
        graph = make_fx(blocks)(torch.empty(300, 256), weights).graph
    graph.find_nodes(op="placeholder")[0].name = name
    placer = Placer(cost_model(ZEN5))
    return steps_of(graph, Schedule(graph, refusals(graph, placer), placer))


def names(part):
    return [op.target.overloadpacket.__name__ for op in part.ops]


def test_a_forward_pass_is_cut_between_blocks_which_are_then_equal():
    parts = parts_of_blocks("x")
    assert [*map(names, parts)] == [BLOCK] * 3
    assert len({part.key() for part in parts}) == 1


def test_a_backward_pass_is_cut_before_each_product_that_needs_another():
    assert [names(part).count("mm") for part in parts_of_blocks("tangents_1")] == [1] * 6
