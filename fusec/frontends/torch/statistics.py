"""Saves a norm's statistics in float32 where eager does."""

from typing import cast

import torch
from torch.fx import Graph

from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.values import is_tensor, value_of

_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
)
_GRADIENTS = {
    aten.native_batch_norm_backward.default,
    aten.native_layer_norm_backward.default,
    aten.native_group_norm_backward.default,
}


def widen_statistics(graph: Graph) -> None:
    """Corrects the traced type of the mean and inverse deviation of 16-bit floats.

    With weights in float32, as under autocast, torch traces them in 16 bits on the CPU. Rounded so,
    they would give the input's gradient a mean that is not zero.
    """
    for node in (x for norm in _NORMS for x in graph.find_nodes(op="call_function", target=norm)):
        x, *weights = map(value_of, filter(is_tensor, node.all_input_nodes))
        if x.element_size() >= 4 or not any(each.dtype is torch.float32 for each in weights):
            continue
        results = list(value_of(node))
        for item in node.users:
            position = cast(int, item.args[1])
            if position in (1, 2) and all(user.target in _GRADIENTS for user in item.users):
                with x.fake_mode:
                    results[position] = item.meta["val"] = value_of(item).float()
                item.meta.pop("tensor_meta", None)
        node.meta["val"] = tuple(results)
