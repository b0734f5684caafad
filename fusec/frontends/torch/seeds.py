"""Gives each dropout a seed from torch's generator, so that `torch.manual_seed` governs it."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusec.frontends.torch.nodes import add_before, arguments_of, aten
from fusec.frontends.torch.values import value_of


def seeded_dropout(x: torch.Tensor, seed: torch.Tensor, rate: float) -> Any:
    """Where fusec cannot take the op, torch draws the mask and the seed goes unused."""
    return aten.native_dropout(x, rate, True)


def draw_seeds(count: int, device: torch.device) -> Any:
    """Each is a tensor of its own, so that equal layers make equal parts."""
    return torch.randint((1 << 63) - 1, (count,), device=device).unbind()


def seed_dropouts(graph: Graph) -> None:
    """One draw for each device serves all the dropouts of a call."""
    by_device: dict[torch.device, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, _, training = arguments_of(node)
        if training is not False:
            by_device.setdefault(value_of(x).device, []).append(node)
    for device, nodes in by_device.items():
        with graph.inserting_before(nodes[0]):
            seeds = graph.call_function(draw_seeds, (len(nodes), device))
            with value_of(nodes[0])[0].fake_mode:
                seeds.meta["val"] = draw_seeds(len(nodes), device)
        for number, node in enumerate(nodes):
            x, rate, _ = arguments_of(node)
            seed = add_before(node, operator.getitem, seeds, number)
            node.target, node.args, node.kwargs = seeded_dropout, (x, seed, rate), {}
