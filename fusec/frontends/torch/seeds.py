"""Ties random ops to torch's generator, and makes both passes see the same numbers."""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils.checkpoint import CheckpointPolicy

from fusec._private.aot_autograd import detect_fake_mode, functionalize_rng_ops
from fusec.frontends.torch.nodes import ATTENTION, add_before, arguments_of, aten
from fusec.frontends.torch.values import tensors_of, value_of
from fusec.frontends.torch.whole_attention import BACKWARD, BACKWARD_WITH_MASK, FORWARD, SEEDS


def random_ops(graph: Graph) -> list[Node]:
    """Returns the random ops. Attention is tagged as one, but its CPU kernel has no dropout."""
    tagged = (
        x for x in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ())
    )
    return [node for node in tagged if node.target not in ATTENTION]


def replay_recomputed_draws(
    joint: GraphModule, forward: GraphModule, backward: GraphModule
) -> None:
    """Gives a random op that both passes run the same state of the generator in both.

    The partitioner sees to that for checkpointed ops, but not for those that a memory budget
    makes it recompute. It also leaves the forward pass's draws in the backward pass, unread.
    """
    drawn = {node.name for node in random_ops(forward.graph)}
    unread = {node for node in random_ops(backward.graph) if node.name in drawn}
    backward.graph.eliminate_dead_code(lambda node: node not in unread and node.is_impure())
    repeated = drawn & {node.name for node in random_ops(backward.graph)}
    for node in joint.graph.nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE if node.name in repeated else None
    if repeated:
        arguments = partial(backward.graph.find_nodes, op="placeholder")
        # The new states' parameters are numbered from 0, and would clash with a checkpoint's.
        for node in arguments():
            node.target = f"old_{node.name}"
        functionalize_rng_ops(joint, forward, backward, sum(map(is_sym_node, arguments())))
        for node in arguments():
            node.target = node.name
    _describe_replayed_seeds(backward.graph)
    backward.recompile()


def _describe_replayed_seeds(backward: Graph) -> None:
    """Gives a type to each seed of attention that torch draws again, and has left without one."""
    for node in (x for x in backward.nodes if x.target in (BACKWARD, BACKWARD_WITH_MASK)):
        if (seed := arguments_of(node)[5]) and not tensors_of(seed):
            seed.meta["val"] = tensors_of(node)[0].new_empty((), dtype=torch.int64)


def seeded_dropout(x: torch.Tensor, seed: torch.Tensor, rate: float) -> Any:
    """Applies dropout with a seed for fusec.

    Where fusec cannot take the op, torch draws the mask and the seed goes unused.
    """
    return aten.native_dropout(x, rate, True)


def draw_seeds(count: int, device: torch.device) -> Any:
    """Returns random seeds. Each is a tensor of its own, so that equal layers make equal parts."""
    return torch.randint(SEEDS, (count,), device=device).unbind()


def seed_dropouts(graph: Graph) -> None:
    """Gives each dropout a seed. One draw for each device serves all the dropouts of a call."""
    by_device: dict[torch.device, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, _, training = arguments_of(node)
        if training is not False:
            by_device.setdefault(value_of(x).device, []).append(node)
    for node in graph.find_nodes(op="call_function", target=FORWARD):
        if (seed := arguments_of(node)[4]) and seed.target is aten.randint.default:
            by_device.setdefault(value_of(seed).device, []).append(seed)
    position = {node: number for number, node in enumerate(graph.nodes)}
    for device, nodes in by_device.items():
        with graph.inserting_before(first := min(nodes, key=position.__getitem__)):
            seeds = graph.call_function(draw_seeds, (len(nodes), device))
            with detect_fake_mode(tensors_of(first)):  # type: ignore[union-attr]
                seeds.meta["val"] = draw_seeds(len(nodes), device)
        for number, node in enumerate(nodes):
            if node.target is aten.randint.default:
                node.target, node.args, node.kwargs = operator.getitem, (seeds, number), {}
                continue
            x, rate, _ = arguments_of(node)
            seed = add_before(node, operator.getitem, seeds, number)
            node.target, node.args, node.kwargs = seeded_dropout, (x, seed, rate), {}
