"""Builds the graph ops of one FX node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Block

from fusec.dialects.errors import named_place
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Expr
from fusec.dialects.tensors import Spec
from fusec.frontends.torch import ops  # noqa: F401
from fusec.frontends.torch.nodes import arguments_of, aten, is_item, map_nodes, name_of, source_line
from fusec.frontends.torch.ops.registry import CONVERTERS, Site, require
from fusec.frontends.torch.values import Unsupported, index_of, is_tensor, spec_of, value_of

ASSIGN = aten.copy_.default


def size_of(node: Node) -> Any:
    """The value of an operand that is not a tensor."""
    if not isinstance(value := value_of(node), int | torch.SymInt):
        raise Unsupported("an operand is a number that changes between calls")
    return index_of(value)


def used_results(node: Node) -> list[int]:
    return [0] if is_tensor(node) else sorted(item.args[1] for item in node.users if item.users)  # type: ignore[misc]


def result_specs(node: Node) -> list[Spec | None]:
    values = [value_of(node)] if is_tensor(node) else value_of(node)
    return [spec_of(x) if isinstance(x, torch.Tensor) else None for x in values]


def signature(node: Node, name: Callable[[Node], object]) -> str:
    """Equal for nodes that convert alike, if their tensor operands' names are."""
    if is_item(node):
        return f"{name(node.all_input_nodes[0])}[{node.args[1]}]"
    operands = map_nodes(arguments_of(node), lambda x: [name(x)] if is_tensor(x) else size_of(x))
    return f"{name_of(node)}{operands}{result_specs(node)}{used_results(node)}"


def _conformed(x: Tensor, spec: Spec) -> Tensor:
    """torch may spell a symbolic size in another way than fusec does."""
    if x.shape != spec.shape:
        pairs = zip(x.shape, spec.shape, strict=False)
        is_alike = all(a == b or isinstance(a, Expr) or isinstance(b, Expr) for a, b in pairs)
        require(is_alike and x.rank == spec.rank, f"torch expects {spec}, not {x.spec}")
        x = x.slice([0] * x.rank, spec.shape)
    return x.cast(spec.dtype)


def convert(node: Node, block: Block, operand: Callable[[Node], Any]) -> Any:
    """Adds ops to the block. Gives a `Tensor`, or a list where the node has several results."""
    if is_item(node):
        return operand(node.all_input_nodes[0])[node.args[1]]
    location = named_place(name_of(node))
    if (line := source_line(node)) is not None:
        location = FileLineColLoc(StringAttr(line[0]), IntAttr(line[1]), IntAttr(1))
    site = Site(node, GraphBuilder(block.add_op, location), result_specs(node))
    arguments: Any = map_nodes(
        arguments_of(node),
        lambda x: Tensor(site.builder, operand(x).value) if is_tensor(x) else size_of(x),
    )
    if node.target is ASSIGN:
        value = CONVERTERS[aten.copy.default](site, *arguments)
        assert isinstance(value, Tensor)
        return site.builder.results(Assign, arguments[0], value)
    converted = CONVERTERS[node.target](site, *arguments)
    given: Sequence[Tensor | None] = [converted] if isinstance(converted, Tensor) else converted
    results: list[Tensor | None] = [None] * len(site.specs)
    for number in used_results(node):
        if (x := given[number]) is None or (spec := site.specs[number]) is None:
            raise Unsupported(f"fusec does not give its result {number}")
        results[number] = _conformed(x, spec)
    return results[0] if is_tensor(node) else results
