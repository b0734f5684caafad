"""Parts: the partitions of an FX graph that fusec compiles, each as one function."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from fusec.dialects.dtypes import BOOL
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.index import Indices, names, substitute, variable
from fusec.dialects.lazy import cached_property
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.torch.convert import Scope, location_of, signature
from fusec.frontends.torch.nodes import ASSIGN, is_item, source_line
from fusec.frontends.torch.support import symbols_of
from fusec.frontends.torch.updates import may_close_gaps
from fusec.frontends.torch.values import (
    memory_order,
    numbered,
    renamed,
    spec_of,
    strides_of,
    tensors_of,
    value_of,
)


class Result(NamedTuple):
    """The memory that torch expects one of a part's results to have."""

    strides: Indices
    is_the_callers: bool


class Part:
    """A set of nodes that is compiled as one function.

    Its arguments are the `inputs`, and then a tensor as long as each of the `symbols`.
    """

    def __init__(
        self,
        ops: Sequence[Node],
        free: Container[Node],
        stored: Container[Node],
        returned: Container[Node],
    ) -> None:
        self.ops = ops
        self.device: torch.device = tensors_of(ops[0])[0].device
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.outputs: list[Node] = []
        self._numbers: dict[Node, int] = {}
        for op in ops:
            for node in (op, *(item for item in op.users if is_item(item) and item.users)):
                self._add(node, free)
                if node in stored and node.target is not ASSIGN:
                    self.outputs.append(node)
        self.specs = [spec_of(value_of(x)) for x in self.inputs]
        self.results = [
            Result(strides_of(value_of(x), may_close_gaps(x)), x in returned) for x in self.outputs
        ]
        given = [size for spec in self.specs for size in spec.shape]
        used = *map(names, given), *map(symbols_of, self.nodes)
        needed = dict.fromkeys(name for each in used for name in sorted(each))
        self._renaming = numbered(needed)
        self.symbols = [name for name in needed if variable(name) not in given]
        self.specs += [Spec((variable(name),), BOOL) for name in self.symbols]

    def _add(self, node: Node, free: Container[Node]) -> None:
        for x in filter(tensors_of, node.all_input_nodes):
            if x in free and x not in self._numbers:
                self._add(x, free)
            elif x not in self._numbers:
                self.inputs.append(x)
                self._numbers[x] = len(self._numbers)
        self.nodes.append(node)
        self._numbers[node] = len(self._numbers)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """A key that is equal for parts with the same function, but for symbols' names."""
        number, symbols = self._numbers.__getitem__, self._renaming
        results = [
            (*(substitute(n, symbols) for n in x.strides), x.is_the_callers) for x in self.results
        ]
        return (
            self.device.type,
            *((signature(node, number, symbols), source_line(node)) for node in self.nodes),
            tuple(map(number, self.inputs)),
            tuple(renamed(spec, symbols) for spec in self.specs),
            *zip(map(number, self.outputs), results, strict=True),
        )

    def function(self) -> FuncOp:
        block = Block(arg_types=map(tensor_type, self.specs))
        builder = GraphBuilder(block.add_op)
        values: dict[Node, Any] = {}
        for node, argument in zip(self.inputs, block.args, strict=False):
            values[node], argument.name_hint = Tensor(builder, argument), node.name
        scope = Scope(builder, values, {})
        inputs: dict[Node, Node] = {}  # For the last assignment to each input, that input.
        for node in self.nodes:
            scope.convert(node)
            if node.target is ASSIGN:
                inputs[node] = inputs.pop(node.all_input_nodes[0], node.all_input_nodes[0])
        for node, destination in inputs.items():
            operands = values[destination].value, values[node].value
            block.add_op(Assign.build(operands, location=location_of(node)))
        results = [values[x].apply(Copy, order=memory_order(value_of(x))) for x in self.outputs]
        block.add_op(ReturnOp(*(result.value for result in results)))
        types = [result.value.type for result in results]
        return FuncOp("main", (block.arg_types, types), Region(block))
