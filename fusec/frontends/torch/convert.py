"""Builds the graph ops of one FX node, and of the subgraphs that a higher-order op is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NoneAttr,
    StringAttr,
)

from fusec.dialects.errors import named_place
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.sources import Constant
from fusec.dialects.index import Expr, Index, names, substitute
from fusec.dialects.tensors import Spec
from fusec.frontends.torch import ops  # noqa: F401
from fusec.frontends.torch.nodes import (
    arguments_of,
    aten,
    attribute_of,
    is_item,
    is_subgraph,
    map_nodes,
    name_of,
    place_name,
    source_line,
)
from fusec.frontends.torch.ops.registry import CONVERTERS, Site, require
from fusec.frontends.torch.ops.strided import memory_of_operand
from fusec.frontends.torch.values import (
    Renaming,
    Unsupported,
    constraint_of,
    index_of,
    is_tensor,
    renamed,
    spec_of,
    tensors_of,
    value_of,
)
from fusec.transforms.simplify import LARGEST_FOLDED


def size_of(node: Node, user: Node) -> Index:
    """Returns an operand that is not a tensor. Only control flow takes a condition on sizes."""
    value = value_of(node)
    takes_conditions = user.op == "output" or any(map(is_subgraph, user.all_input_nodes))
    if takes_conditions and isinstance(value, bool | torch.SymBool):
        return constraint_of(value)
    if not isinstance(value, int | torch.SymInt):
        raise Unsupported("an operand is a number that changes between calls")
    return index_of(value)


def carried_size(placeholder: Node) -> str | None:
    """Returns the name of the size that stands for an integer which a loop carries."""
    if not isinstance(value := value_of(placeholder), torch.SymInt):
        return None
    return text if (text := str(index_of(value))).startswith("_") and text.isidentifier() else None


def used_results(node: Node) -> list[int]:
    return [0] if is_tensor(node) else sorted(item.args[1] for item in node.users if item.users)  # type: ignore[misc]


def result_specs(node: Node) -> list[Spec | None]:
    values = [value_of(node)] if is_tensor(node) else value_of(node)
    return [spec_of(x) if isinstance(x, torch.Tensor) else None for x in values]


def location_of(node: Node) -> LocationAttr:
    name = place_name(node)
    if (line := source_line(node)) is None:
        return named_place(name)
    place = FileLineColLoc(StringAttr(line[0]), IntAttr(line[1]), IntAttr(1))
    return FusedLoc(ArrayAttr([place, named_place(name)]), NoneAttr()) if name else place


def _elements(constant: Node) -> list[Any]:
    real = attribute_of(constant)
    require(real.numel() <= LARGEST_FOLDED, "its body has a large constant")
    return [*np.array(real.tolist(), object).ravel()]


def _subgraph_signature(module: GraphModule) -> list[object]:
    lines: list[object] = []
    for node in module.graph.nodes:
        if node.op == "output":
            lines.append(_operand_signatures(node, str, {}))
        elif node.op == "placeholder":
            lines.append((node.name, carried_size(node)))
        elif node.op == "get_attr" and is_tensor(node):
            lines.append((node.name, spec_of(value_of(node)), _elements(node)))
        elif tensors_of(node):
            lines.append((node.name, signature(node, str, {}), source_line(node)))
    return lines


def _operand_signatures(node: Node, name: Callable[[Node], object], symbols: Renaming) -> object:
    def of(x: Node) -> object:
        if is_subgraph(x):
            return _subgraph_signature(attribute_of(x)), symbols
        return [name(x)] if is_tensor(x) else substitute(size_of(x, node), symbols)

    return map_nodes(arguments_of(node), of)


def signature(node: Node, name: Callable[[Node], object], symbols: Renaming) -> str:
    """Returns text that is equal for nodes that convert alike, if their operands' names are.

    What keeps torch's own symbols is followed by the renaming, and so equals nothing with others.
    """
    if is_item(node):
        return f"{name(node.all_input_nodes[0])}[{node.args[1]}]"
    operands = _operand_signatures(node, name, symbols)
    if node.target in (aten.as_strided.default, aten.as_strided_scatter.default):
        operands = operands, memory_of_operand(node), symbols
    specs = [spec and renamed(spec, symbols) for spec in result_specs(node)]
    return f"{name_of(node)}{operands}{specs}{used_results(node)}"


def _conformed(x: Tensor, spec: Spec) -> Tensor:
    """Returns x with the type that torch expects, whose symbolic sizes may be spelt otherwise."""
    if x.shape != spec.shape:
        pairs = zip(x.shape, spec.shape, strict=False)
        is_alike = all(a == b or isinstance(a, Expr) or isinstance(b, Expr) for a, b in pairs)
        require(is_alike and x.rank == spec.rank, f"torch expects {spec}, not {x.spec}")
        x = x.slice([0] * x.rank, spec.shape)
    return x.cast(spec.dtype)


@dataclass(frozen=True)
class Scope:
    """The converted nodes of a part, or of one call of a subgraph."""

    builder: GraphBuilder
    values: dict[Node, Any]
    """The value of each node: a `Tensor`, or a list if it has several results."""
    carried: Mapping[str, Index]
    """The size that is bound here for each integer that the enclosing loops carry."""

    def convert(self, node: Node) -> None:
        if is_item(node):
            self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            return
        builder = replace(self.builder, location=location_of(node))
        site = Site(node, builder, [spec and self._spec(spec) for spec in result_specs(node)])
        converted = CONVERTERS[node.target](site, *self._operands(node, builder))
        given: Sequence[Tensor | None] = [converted] if isinstance(converted, Tensor) else converted
        results: list[Tensor | None] = [None] * len(site.specs)
        for number in used_results(node):
            if (x := given[number]) is None or (spec := site.specs[number]) is None:
                raise Unsupported(f"fusec does not give its result {number}")
            results[number] = _conformed(x, spec)
        self.values[node] = results[0] if is_tensor(node) else results

    def _size(self, size: Index) -> Index:
        return substitute(size, self.carried) if self.carried and names(size) else size

    def _spec(self, spec: Spec) -> Spec:
        return renamed(spec, self.carried)

    def _operands(self, node: Node, builder: GraphBuilder) -> Any:
        def operand(x: Node) -> Any:
            if is_subgraph(x):
                return lambda *given: Scope(builder, {}, self.carried)._call(attribute_of(x), given)
            if is_tensor(x):
                return Tensor(builder, self.values[x].value)
            return self._size(size_of(x, node))

        return map_nodes(arguments_of(node), operand)

    def _call(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Converts a subgraph. A carried integer may be given as a tensor of rank 0."""
        carried = dict(self.carried)
        for node, x in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if is_tensor(node):
                self.values[node] = _conformed(x, self._spec(spec_of(value_of(node))))
            elif (name := carried_size(node)) is not None:
                carried[name] = flow.size_from(x) if isinstance(x, Tensor) else x
        inner = replace(self, carried=carried)
        for node in filter(tensors_of, module.graph.nodes):
            if node.op == "get_attr":
                spec, elements = spec_of(value_of(node)), _elements(node)
                values = tuple(map(spec.dtype.round, elements))
                self.values[node] = self.builder.op(Constant, spec=spec, values=values)
            elif node.op == "call_function" and (node.users or not is_item(node)):
                inner.convert(node)
        (results,) = inner._operands(module.graph.output_node(), self.builder)
        return list(results) if isinstance(results, list | tuple) else [results]
