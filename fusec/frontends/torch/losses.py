"""Joins a log-softmax to its loss, so that the log-probabilities are never stored."""

from typing import Any

import torch
from torch.fx import Graph, Node

from fusec.frontends.torch.nodes import arguments_of, aten
from fusec.frontends.torch.values import value_of


def cross_entropy(logits: torch.Tensor, *rest: Any) -> Any:
    """Returns `nll_loss_forward` of the log-softmax of the logits."""
    return aten.nll_loss_forward(logits.log_softmax(1), *rest)


def cross_entropy_backward(dloss: torch.Tensor, logits: torch.Tensor, *rest: Any) -> Any:
    """Returns the gradient of `cross_entropy` with respect to the logits."""
    y = logits.log_softmax(1)
    return aten._log_softmax_backward_data(aten.nll_loss_backward(dloss, y, *rest), y, 1, y.dtype)


def _original(node: Node) -> Node:
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.all_input_nodes[0]
    return node


def _logits(node: Node) -> Node | None:
    if (node := _original(node)).target is not aten._log_softmax.default:
        return None
    logits, axis, widens = arguments_of(node)
    return logits if value_of(node).ndim == 2 and axis % 2 == 1 and not widens else None


def join_cross_entropies(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.nll_loss_forward.default):
        y, *rest = arguments_of(node)
        if (logits := _logits(y)) is not None:
            node.target, node.args, node.kwargs = cross_entropy, (logits, *rest), {}
    backward = aten._log_softmax_backward_data.default
    for node in graph.find_nodes(op="call_function", target=backward):
        dy, y, *_ = arguments_of(node)
        if dy.target is aten.nll_loss_backward.default and (logits := _logits(y)) is not None:
            dloss, _, *rest = arguments_of(dy)
            node.target, node.args, node.kwargs = cross_entropy_backward, (dloss, logits, *rest), {}
