"""Where a graph with products is cut into parts. The tensors are fake, so nothing runs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusec.api.torch.assemble import steps_of
from fusec.costs import cost_model
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.repeats import repeats_in
from fusec.frontends.torch.schedule import Schedule
from fusec.frontends.torch.support import refusals
from fusec.targets.cpu.processors import ZEN5

BLOCK = ["sin", "mm", "relu", "mm", "add"]


def parts_of(function, *arguments, first="x", **options):
    graph = make_fx(function, **options)(*arguments).graph
    graph.find_nodes(op="placeholder")[0].name = first
    placer = Placer(cost_model(ZEN5))
    return steps_of(graph, Schedule(graph, refusals(graph, placer), placer))


def blocks(x, weights):
    for up, down in weights:
        x = x + (x.sin() @ up).relu() @ down
    return x


def parts_of_blocks(name):
    with FakeTensorMode():
        weights = [(torch.empty(256, 512), torch.empty(512, 256)) for _ in range(3)]
        return parts_of(blocks, torch.empty(300, 256), weights, first=name)


def parts_for_one_row(width, layers, is_shared=False):
    with FakeTensorMode():
        weights = [(torch.empty(width, 1024), torch.empty(1024, width)) for _ in range(layers)]
        weights = weights[:1] * layers if is_shared else weights
        return parts_of(lambda x, w: blocks(x.exp(), w).tanh(), torch.empty(1, width), weights)


def names(part):
    return [op.target.overloadpacket.__name__ for op in part.ops]


def test_a_forward_pass_is_cut_between_blocks_which_are_then_equal():
    parts = parts_of_blocks("x")
    assert [*map(names, parts)] == [BLOCK] * 3
    assert len({part.key for part in parts}) == 1


def test_a_backward_pass_is_cut_before_each_product_that_needs_another():
    assert [names(part).count("mm") for part in parts_of_blocks("tangents_1")] == [1] * 6


def test_equal_layers_that_only_read_their_weights_are_cut_apart():
    first, *layers, last = parts_for_one_row(512, 4)
    assert [names(first), *map(names, layers), names(last)] == [["exp"], *[BLOCK] * 4, ["tanh"]]
    assert len({part.key for part in layers}) == 1


def test_a_part_gets_as_many_small_layers_as_pay_for_its_call():
    assert [names(part).count("mm") for part in parts_for_one_row(128, 7)] == [0, 6, 6, 2]
    assert len(parts_for_one_row(8, 7)) == 1


def test_steps_that_share_their_weights_stay_in_one_part():
    assert len(parts_for_one_row(512, 4, is_shared=True)) == 1


def test_parts_are_equal_whatever_their_symbols_are_called():
    def key(function, *shapes):
        (part,) = parts_of(function, *map(torch.empty, shapes), tracing_mode="symbolic")
        return part.key

    def one(x, y):
        return torch.cat([x, y]) * x.shape[0]

    def other(x, y):
        return torch.cat([x, y]) * y.shape[0]

    assert key(one, 5, 7) == key(lambda _, x, y: one(x, y), 3, 5, 7)
    assert key(one, 5, 7) != key(other, 5, 7)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ("abcdecdecdecf", [(2, 12, 3)]),
        ("xabababyccdccdccdz", [(8, 17, 3), (1, 7, 2)]),
        ("abcabd", []),
    ],
)
def test_repeats(items, expected):
    assert repeats_in(items) == expected
