"""Finds the inputs of a graph that are a model's weights, for the option `freeze`."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusec._private.aot_autograd import PlainAOTInput, is_module_buffer
from fusec.frontends.torch.aliasing import changed_inputs
from fusec.frontends.torch.nodes import aten, is_view
from fusec.frontends.torch.values import DTYPES, tensors_of, value_of


def weight_positions(module: GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Returns the positions of the parameters and buffers among the inputs of Dynamo's graph."""
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    return {
        position
        for position, (node, x) in enumerate(pairs)
        if type(x) is torch.nn.Parameter or (type(x) is torch.Tensor and is_module_buffer(node))
    }


def _has_fixed_shapes(node: Node) -> bool:
    tensors = tensors_of(node)
    return bool(tensors) and all(
        x.layout is torch.strided
        and not x.is_nested
        and all(isinstance(number, int) for number in (*x.shape, *x.stride()))
        for x in tensors
    )


def frozen_inputs(graph: Graph, positions: Container[int]) -> list[Node]:
    """Returns the weights that an inference graph reads on the CPU, and does not change."""
    changed = set(changed_inputs(graph))

    def can_freeze(node: Node) -> bool:
        source, x = node.meta.get("desc"), value_of(node)
        if not isinstance(source, PlainAOTInput) or source.idx not in positions:
            return False
        is_plain = _has_fixed_shapes(node) and x.is_cpu and x.dtype in DTYPES and not x.is_neg()
        return is_plain and x.numel() > 0 and bool(node.users) and node not in changed

    return [*filter(can_freeze, graph.find_nodes(op="placeholder"))]


def constant_ops(graph: Graph, frozen: Iterable[Node], refused: Container[Node]) -> set[Node]:
    """Returns the casts of frozen weights, as autocast makes, and the views among them."""
    known = set(inputs := set(frozen))
    for node in graph.nodes if inputs else ():
        is_cheap = node.target is aten._to_copy.default or is_view(node)
        if is_cheap and node not in refused and known.issuperset(node.all_input_nodes):
            known.add(node)
    return known - inputs
