"""Rewrites a graph as calls of fused parts, between the ops that stay in torch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from fusec._private.aot_autograd import BoxedCodeGen, boxed
from fusec._private.torch import (
    FakeTensor,
    has_storage,
    is_fake_mode_active,
    is_forward_mode_active,
    is_profiling,
    is_zero_tensor,
)
from fusec.api.torch import observed
from fusec.api.torch.calls import Call, CpuCall, CudaCall, frozen_executable, layout_of
from fusec.api.torch.freezing import Weight, Weights
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecIndexError
from fusec.frontends.torch.aliasing import bases
from fusec.frontends.torch.nodes import ASSIGN, aten, is_item, place_name
from fusec.frontends.torch.parts import Part
from fusec.frontends.torch.pruning import is_tangent
from fusec.frontends.torch.schedule import Schedule, owner
from fusec.frontends.torch.support import symbol_sources
from fusec.frontends.torch.values import value_of
from fusec.fusion.engine.policy import Policy
from fusec.programs.executable import Executable
from fusec.runtime import observing

_calls: WeakValueDictionary[object, Call] = WeakValueDictionary()


class OutOfBoundsError(FusecIndexError, RuntimeError):
    """A bad index. Eager raises IndexError for one in some ops, and RuntimeError in others."""


def frozen_arguments(part: Part, weights: Weights) -> dict[int, Weight]:
    """Returns the weights that a part takes as constants, by their positions among its inputs."""
    inputs = part.inputs if part.device.type == "cpu" else ()
    return {position: weights[x] for position, x in enumerate(inputs) if x in weights}


def _arguments(part: Part, weights: Weights) -> list[Node]:
    frozen = frozen_arguments(part, weights)
    return [x for position, x in enumerate(part.inputs) if position not in frozen]


def _new_call(part: Part, frozen: Mapping[int, Weight]) -> Call:
    call: Call
    if frozen:
        unfrozen = call_for(part, {})
        assert isinstance(unfrozen, CpuCall)
        executable = frozen_executable(unfrozen.executable.function, part, frozen)
        call = CpuCall(executable, unfrozen.results)
        call.places, call.unfrozen = unfrozen.places, unfrozen
        return call
    if part.device.type == "cuda":
        call = CudaCall(part.function())
    else:
        call = CpuCall(Executable(part.function(), Policy.name), part.results)
    call.places = [*map(place_name, part.nodes)]
    return call


def call_for(part: Part, weights: Weights) -> Call:
    frozen = frozen_arguments(part, weights)
    key = part.key, *((position, x.origin) for position, x in frozen.items())
    if (call := _calls.get(key)) is None:
        call = _calls[key] = _new_call(part, frozen)
    return call


def traced_layouts(part: Part, sizes: Mapping[str, int], weights: Weights) -> list[Array]:
    layouts = [layout_of(value_of(x)) for x in _arguments(part, weights)]
    return layouts + [np.broadcast_to(False, sizes[symbol]) for symbol in part.symbols]


def compile_ahead(steps: list[Node | Part], sizes: Mapping[str, int], weights: Weights) -> None:
    """Compiles each part for the strides that torch traced.

    A call with others compiles its own program.
    """
    for part in (step for step in steps if isinstance(step, Part)):
        if isinstance(call := call_for(part, weights), CpuCall):
            call.compile_ahead(traced_layouts(part, sizes, weights))


def steps_of(graph: Graph, schedule: Schedule, returned: Sequence[Node] = ()) -> list[Node | Part]:
    adopted = graph.find_nodes(op="call_function", target=aten.set_.source_Tensor)
    returned = [*returned, *(node.all_input_nodes[-1] for node in adopted)]
    callers = {x for each in returned for x in (each, *bases(each))}
    stored = set(schedule.reads[graph.output_node()])
    for step in schedule.steps:
        ops = set(step) if isinstance(step, list) else {step}
        stored.update(x for op in ops for x in schedule.reads[op] if owner(x) not in ops)
    return [
        Part(step, schedule.free, stored, callers) if isinstance(step, list) else step
        for step in schedule.steps
    ]


def size_carrier(length: int, device: torch.device) -> torch.Tensor:
    """Returns a tensor whose length passes a size to a part, which reads sizes off shapes."""
    return torch.empty_strided((length,), (0,), dtype=torch.bool, device=device)


class _Assembly:
    def __init__(self, source: Graph) -> None:
        self.graph = Graph()
        self.symbols = symbol_sources(source)
        self.values: dict[Node, Node] = {}
        self.parts: dict[Node, observed.Renames] = {}
        for node in source.find_nodes(op="placeholder"):
            self.value(node)

    def value(self, node: Node) -> Node:
        """Returns the node in the new graph.

        One that no step has made is free, and torch makes it at its first use.
        """
        if node not in self.values:
            map_arg((node.args, node.kwargs), self.value)
            self.values[node] = self.graph.node_copy(node, self.values.__getitem__)
        return self.values[node]

    def _carrier(self, symbol: str, device: torch.device) -> Node:
        source = self.symbols[symbol]
        length = self.value(source.node)
        if source.axis is not None:
            length = self.graph.call_function(aten.sym_size.int, (length, source.axis))
        if source.offset:
            length = self.graph.call_function(operator.sub, (length, source.offset))
        if source.sign < 0:
            length = self.graph.call_function(operator.neg, (length,))
        return self.graph.call_function(size_carrier, (length, device))

    def add_part(self, part: Part, weights: Weights) -> None:
        call = call_for(part, weights)
        fused: Any = partial(call.run)  # FX needs a name, and a Python function would add a frame.
        fused.__name__, fused.__module__ = "fused", __name__
        carriers = [self._carrier(symbol, part.device) for symbol in part.symbols]
        arguments = *map(self.value, _arguments(part, weights)), *carriers
        results = self.graph.call_function(fused, arguments)
        self.parts[results] = dict(zip(call.places, map(place_name, part.nodes), strict=True))
        for number, node in enumerate(part.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, number))
        for node in (op for op in part.ops if op.target is ASSIGN):
            self.values[node] = self.value(node.all_input_nodes[0])


def _needs_torch(arguments: list[Any], gradients: Sequence[int]) -> bool:
    """Returns whether some tensor is not just its memory: fake, dual, batched or negated.

    Dynamo's guards see to the last two in a forward pass, but nothing guards incoming gradients.
    """
    if is_forward_mode_active() or FakeTensor in map(type, arguments):
        return True
    for position in gradients:
        x = arguments[position]
        if x is not None and (not has_storage(x) or x.is_neg() or is_zero_tensor(x)):
            return True
    return is_fake_mode_active()


def _function_of(module: GraphModule, graph: Graph) -> Callable[[list[Any]], Any]:
    graph.set_codegen(BoxedCodeGen())
    return GraphModule(module, graph).forward


def assemble(
    module: GraphModule, steps: list[Node | Part], weights: Weights
) -> Callable[[list[Any]], Any]:
    """Returns the function that runs the steps.

    It empties its list of arguments, so each is freed after its last use.
    """
    assembly, in_torch = _Assembly(module.graph), dict[Node, Node]()
    for step in steps:
        if isinstance(step, Part):
            assembly.add_part(step, weights)
        else:
            in_torch[assembly.value(step)] = step
            for item in filter(is_item, step.users):
                assembly.value(item)
    assembly.value(module.graph.output_node())
    forward = _function_of(module, assembly.graph)
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    gradients = [n for n, x in inputs if is_tangent(x)]

    @cache
    def instrumented() -> Callable[[list[Any]], Any]:
        return _function_of(module, observed.instrumented(assembly.graph, assembly.parts, in_torch))

    def run(arguments: list[Any]) -> Any:
        if _needs_torch(arguments, gradients):
            return Interpreter(module).boxed_run(arguments)
        try:
            chosen = instrumented() if observing.COUNT.value else forward
            if is_profiling():
                with observed.in_torch_trace():
                    return chosen(arguments)
            return chosen(arguments)
        except FusecIndexError as error:
            raise OutOfBoundsError(error.cause, error.place) from None

    return boxed(run)
