"""Decides which nodes fusec takes, by converting each on its own."""

from collections.abc import Set

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_nested_int
from xdsl.ir import Block

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.index import names
from fusec.dialects.tensors import tensor_type
from fusec.frontends.torch.convert import ASSIGN, convert, signature, size_of, used_results
from fusec.frontends.torch.nodes import is_item, is_mutation, is_view, map_nodes
from fusec.frontends.torch.ops.registry import CONVERTERS, require
from fusec.frontends.torch.placement import why_torch_is_faster
from fusec.frontends.torch.scalars import has_unfit_number
from fusec.frontends.torch.seeds import draw_seeds
from fusec.frontends.torch.values import (
    Unsupported,
    is_tensor,
    spec_of,
    strides_of,
    tensors_of,
    value_of,
)

SymbolSource = tuple[Node, int | None]
"""An input that is the symbol, or else has it as the length of an axis."""


def symbol_sources(graph: Graph) -> dict[str, SymbolSource]:
    sources: dict[str, SymbolSource] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = value_of(node)
        is_strided = is_tensor(node) and not value.is_nested
        for axis, size in enumerate(value.shape) if is_strided else [(None, value)]:
            if (
                isinstance(size, torch.SymInt)
                and size.node.expr.is_Symbol
                and not is_nested_int(size)
            ):
                sources.setdefault(size.node.expr.name, (node, axis))
    return sources


def symbols_of(node: Node) -> set[str]:
    """Those in the sizes of its results and operands."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    sizes = [size for x in tensors for size in spec_of(x).shape]
    if not is_item(node):
        sizes += [size_of(x) for x in node.all_input_nodes if not is_tensor(x)]
    if not is_view(node) and node.target is not ASSIGN:
        sizes += [stride for x in tensors_of(node) for stride in strides_of(x)]
    return {name for size in sizes for name in names(size)}


def _check_tensors(node: Node, known: Set[str]) -> None:
    require(tensors_of(node), "torch has not described its result")
    require(is_tensor(node) or all(map(is_item, node.users)), "its results are used as a list")
    results = [value_of(node)] if is_tensor(node) else value_of(node)
    tensors = [results[number] for number in used_results(node) if results[number] is not None]
    tensors += [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    devices = {x.device for x in tensors}
    require(len(devices) == 1, "its tensors are on several devices")
    require(devices.pop().type in ("cpu", "cuda"), "fusec has no target for its device")
    require(symbols_of(node) <= known, "a size does not follow from the graph's inputs")
    require(all(spec_of(x).size != 0 for x in tensors), "a tensor is empty")


def _try(node: Node) -> str | None:
    operands = [x for x in node.all_input_nodes if is_tensor(x)]
    block = Block(arg_types=[tensor_type(spec_of(value_of(x))) for x in operands])
    values = (Tensor(GraphBuilder(block.add_op), argument) for argument in block.args)
    try:
        convert(node, block, dict(zip(operands, values, strict=True)).__getitem__)
    except (Unsupported, FusecError) as refusal:
        return getattr(refusal, "cause", str(refusal))
    return None


def _check_order(node: Node) -> None:
    """Views are taken where they are needed, so none may be of a tensor that changes shape."""
    if node.target is ASSIGN:
        destination = node.all_input_nodes[0]
        require(destination.op == "placeholder" and not node.users, "it writes through a view")
    if is_view(node) or node.target is ASSIGN:
        changes = (x for x in node.all_input_nodes[0].users if is_mutation(x))
        require(all(x.target is ASSIGN for x in changes), "its operand is changed in place")


def _check_numbers(node: Node) -> None:
    args, kwargs = map_nodes((node.args, node.kwargs), value_of)
    is_unfit = has_unfit_number(node.target, args, kwargs, value_of(node))
    require(not is_unfit, "a number may not fit its tensors' type")


def refusals(graph: Graph, products: str) -> dict[Node, str]:
    """The reason for each op that fusec does not take."""
    known, found = symbol_sources(graph).keys(), {}
    tried: dict[str, str | None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or is_item(node):
            continue
        try:
            require(node.target is not draw_seeds, "dropout follows torch's generator")
            require(node.target in CONVERTERS or node.target is ASSIGN, "fusec has no such op")
            _check_tensors(node, known)
            _check_order(node)
            _check_numbers(node)
            if (reason := why_torch_is_faster(node, products)) is None:
                key = signature(node, lambda x: spec_of(value_of(x)))
                reason = tried[key] = tried[key] if key in tried else _try(node)
        except Unsupported as refusal:
            reason = str(refusal)
        if reason is not None:
            found[node] = reason
    return found
