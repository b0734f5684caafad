"""Decides which nodes fusec takes, by converting each on its own."""

from collections.abc import Set
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_nested_int
from xdsl.ir import Block

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.index import evaluate, names
from fusec.dialects.tensors import tensor_type
from fusec.frontends.torch.convert import Scope, carried_size, signature, size_of, used_results
from fusec.frontends.torch.nodes import (
    ASSIGN,
    attribute_of,
    is_item,
    is_mutation,
    is_size_arithmetic,
    is_subgraph,
    is_view,
    map_nodes,
    name_of,
)
from fusec.frontends.torch.ops.registry import CONVERTERS, require
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.scalars import has_unfit_number
from fusec.frontends.torch.seeds import draw_seeds
from fusec.frontends.torch.updates import may_close_gaps
from fusec.frontends.torch.values import (
    Renaming,
    Unsupported,
    index_of,
    is_tensor,
    numbered,
    renamed,
    spec_of,
    strides_of,
    tensors_of,
    value_of,
)


class SymbolSource(NamedTuple):
    """An input that gives one of fusec's sizes: an integer, or the length of an axis."""

    node: Node
    axis: int | None
    sign: int
    offset: int

    def size(self, given: Any) -> Any:
        return self.sign * (given - self.offset)


def symbol_sources(graph: Graph) -> dict[str, SymbolSource]:
    sources: dict[str, SymbolSource] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = value_of(node)
        is_strided = is_tensor(node) and not value.is_nested
        for axis, size in enumerate(value.shape) if is_strided else [(None, value)]:
            is_given = isinstance(size, torch.SymInt) and size.node.hint is not None
            if is_given and size.node.expr.is_Symbol and not is_nested_int(size):
                name = size.node.expr.name
                with suppress(Unsupported):
                    offset, following = (evaluate(index_of(size), {name: n}) for n in (0, 1))
                    sources.setdefault(name, SymbolSource(node, axis, following - offset, offset))
    return sources


def symbols_of(node: Node) -> set[str]:
    """Returns the names in the sizes of a node's results and operands, and in its subgraphs."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    sizes = [size for x in tensors for size in spec_of(x).shape]
    inner: set[str] = set()
    for x in node.all_input_nodes if not is_item(node) else ():
        if is_subgraph(x):
            inner |= _free_symbols(attribute_of(x).graph)
        elif not is_tensor(x):
            sizes.append(size_of(x, node))
    if not is_view(node) and node.target is not ASSIGN and node.op != "output":
        sizes += [n for x in tensors_of(node) for n in strides_of(x, may_close_gaps(node))]
    return inner | {name for size in sizes for name in names(size)}


def _carried_sizes(subgraph: Graph) -> set[str]:
    return {*filter(None, map(carried_size, subgraph.find_nodes(op="placeholder")))}


def _free_symbols(subgraph: Graph) -> set[str]:
    ops = [x for x in subgraph.nodes if x.op == "call_function" and tensors_of(x)]
    used = {name for node in (*ops, subgraph.output_node()) for name in symbols_of(node)}
    return used - _carried_sizes(subgraph)


def _check_tensors(node: Node, known: Set[str]) -> set[str]:
    """Refuses an op whose tensors fusec cannot describe, and returns its symbols."""
    require(tensors_of(node), "torch has not described its result")
    require(is_tensor(node) or all(map(is_item, node.users)), "its results are used as a list")
    results = [value_of(node)] if is_tensor(node) else value_of(node)
    tensors = [results[number] for number in used_results(node) if results[number] is not None]
    require(all(isinstance(x, torch.Tensor) for x in tensors), "it gives a Python number")
    tensors += [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    devices = {x.device for x in tensors}
    require(len(devices) == 1, "its tensors are on several devices")
    require(devices.pop().type in ("cpu", "cuda"), "fusec has no target for its device")
    symbols = symbols_of(node)
    unknown = symbols - known
    require(not any(name.startswith("_") for name in unknown), "a size depends on data")
    require(not unknown, "a size does not follow from the graph's inputs")
    require(all(spec_of(x).size != 0 for x in tensors), "a tensor is empty")
    return symbols


def _try(node: Node) -> str | None:
    operands = [x for x in node.all_input_nodes if is_tensor(x)]
    block = Block(arg_types=[tensor_type(spec_of(value_of(x))) for x in operands])
    builder = GraphBuilder(block.add_op)
    values = (Tensor(builder, argument) for argument in block.args)
    try:
        Scope(builder, dict(zip(operands, values, strict=True)), {}).convert(node)
    except (Unsupported, FusecError) as refusal:
        return getattr(refusal, "cause", str(refusal))
    return None


def _form_of(node: Node, symbols: Renaming) -> str:
    return signature(node, lambda x: renamed(spec_of(value_of(x)), symbols), symbols)


def _check_order(node: Node) -> None:
    """Refuses a view or an assignment that could be reordered with a mutation.

    Views are taken where they are needed, so none may be of a tensor that changes shape.
    """
    if node.target is ASSIGN:
        destination = node.all_input_nodes[0]
        require(destination.op == "placeholder", "it writes through a view")
    if is_view(node) or node.target is ASSIGN:
        changes = (x for x in node.all_input_nodes[0].users if is_mutation(x))
        require(all(x.target is ASSIGN for x in changes), "its operand is changed in place")


def _check_numbers(node: Node) -> None:
    args, kwargs = map_nodes((node.args, node.kwargs), value_of)
    is_unfit = has_unfit_number(node.target, args, kwargs, value_of(node))
    require(not is_unfit, "a number may not fit its tensors' type")


def _check_subgraphs(node: Node, placer: Placer, known: Set[str]) -> None:
    for subgraph in (attribute_of(x).graph for x in node.all_input_nodes if is_subgraph(x)):
        require(not any(map(is_mutation, subgraph.nodes)), "its body changes a tensor in place")
        inside = {*known, *_carried_sizes(subgraph)}
        for inner, reason in _refusals(subgraph, placer, inside).items():
            require(is_size_arithmetic(inner), f"its body has {name_of(inner)}: {reason}")


def refusals(graph: Graph, placer: Placer) -> dict[Node, str]:
    """Returns the reason for each op that fusec does not take."""
    return _refusals(graph, placer, symbol_sources(graph).keys())


def _refusals(graph: Graph, placer: Placer, known: Set[str]) -> dict[Node, str]:
    found = {}
    tried: dict[str, str | None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or is_item(node):
            continue
        try:
            require(node.target is not draw_seeds, "dropout follows torch's generator")
            require(node.target in CONVERTERS, "fusec has no such op")
            _check_subgraphs(node, placer, known)
            symbols = _check_tensors(node, known)
            _check_order(node)
            _check_numbers(node)
            reason = placer.why_torch_is_faster(node)
            if reason is None:
                key = _form_of(node, numbered(sorted(symbols)))
                reason = tried[key] = tried[key] if key in tried else _try(node)
        except Unsupported as refusal:
            reason = str(refusal)
        if reason is not None:
            found[node] = reason
    return found
