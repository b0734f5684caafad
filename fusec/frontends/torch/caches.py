"""Rewrites for the way that models grow their keys and values with `cat`."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusec.frontends.torch.nodes import ATTENTION_FORWARD, arguments_of, aten
from fusec.frontends.torch.values import example, memory_order, value_of


def _is_empty(x: Node) -> bool:
    return any(isinstance(n, int) and n == 0 for n in value_of(x).shape)


def _sets_layout(x: torch.Tensor, result: torch.Tensor) -> bool:
    """Returns whether `cat` gives this result's type and strides whatever else it leaves out.

    Its result is channels-last only if all its operands are.
    """
    may_be_channels_last = x.ndim in (4, 5) and example(x.stride(-1)) != 1
    is_row_major = memory_order(result) == tuple(range(result.ndim))
    return x.dtype == result.dtype and is_row_major and not may_be_channels_last


def drop_empty_operands(graph: Graph) -> None:
    """Leaves out of each `cat` the empty tensors, such as a cache starts with.

    fusec takes no op on an empty tensor.
    """
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        operands, axis = arguments_of(node)
        kept = [x for x in operands if not _is_empty(x)]
        if len(kept) < len(operands) and any(
            _sets_layout(value_of(x), value_of(node)) for x in kept
        ):
            node.args, node.kwargs = (kept, axis), {}


def equate_keys_and_values(graph: Graph) -> None:
    """Has Dynamo guard that attention has as many values as keys, which torch does not check.

    A cache's keys and values then have one symbol for their length.
    """
    for node in graph.find_nodes(op="call_function", target=ATTENTION_FORWARD):
        keys, values = map(value_of, arguments_of(node)[1:3])
        guard_or_false(keys.shape[-2] == values.shape[-2])
