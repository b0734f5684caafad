"""Builds a graph function from a model."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region

from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError, named_place, node_place
from fusec.dialects.function import set_port_names, set_preconditions
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import variable
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.model import Graph, Model, Node, Reference, Unsupported, Weight
from fusec.frontends.onnx.observations import Call
from fusec.frontends.onnx.ops import converter_for
from fusec.frontends.onnx.reader import read_model, standard_function
from fusec.frontends.onnx.sizes import NeedsFeeds, Retry, Sizes
from fusec.frontends.onnx.variant import Import

MOST_RETRIES = 1000
DEEPEST_NESTING = 64

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
"""What Python makes of a node with the wrong number or kind of inputs or attributes."""


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Value | Weight]
    passed: Mapping[str, Any]
    """The attributes of the call, inside a function."""
    depth: int = 0
    is_standard: bool = False
    """Inside a function of the standard's, whose nodes the user has never seen."""


class _Importer:
    def __init__(self, model: Model, context: Context) -> None:
        self.model = model
        self.context = context
        self.node_count = 0

    def _look_up(self, name: str, scope: _Scope) -> Value:
        if name and name not in scope.values:
            raise FusecError(f"{name!r} is used before any node gives it")
        value = scope.values[name] if name else None
        return self.context.weight(value) if isinstance(value, Weight) else value

    def run(self, graph: Graph, scope: _Scope) -> list[Value]:
        if scope.depth > DEEPEST_NESTING:
            raise FusecError(f"functions and subgraphs nest past the limit of {DEEPEST_NESTING}")
        self.node_count += len(graph.nodes) + 1
        require_within(self.node_count, MAX_OPS, "the number of nodes, with loops unrolled,")
        for node in graph.nodes:
            value = node.attributes.get("value")
            if node.op == "Constant" and isinstance(value, Weight) and node.outputs:
                scope.values[node.outputs[0]] = value
                continue
            place = node_place(node.op, node.label)
            if not scope.is_standard:
                self.context.builder.location = named_place(place)
            try:
                scope.values.update(self._convert(node, scope))
            except FusecError as error:
                if scope.is_standard or error.place:
                    raise
                raise type(error)(error.cause, place) from error.__cause__
        return [self._look_up(name, scope) for name in graph.outputs]

    def _subgraph(self, graph: Graph, outer: _Scope, *arguments: Value) -> list[Value]:
        if len(arguments) != len(graph.inputs):
            raise FusecError(f"its subgraph must take {len(arguments)} inputs")
        own: dict[str, Value | Weight] = dict(graph.weights)
        own.update(zip(graph.inputs, arguments, strict=True))
        scope = _Scope(
            ChainMap(own, outer.values), outer.passed, outer.depth + 1, outer.is_standard
        )
        location = self.context.builder.location
        results = self.run(graph, scope)
        self.context.builder.location = location
        return results

    def _attributes(self, node: Node, scope: _Scope) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                attributes[name] = partial(self._subgraph, value, scope)
            elif not isinstance(value, Reference):
                attributes[name] = value
            elif value.name in scope.passed:
                attributes[name] = scope.passed[value.name]
        return attributes

    def _convert(self, node: Node, scope: _Scope) -> dict[str, Value]:
        inputs = [self._look_up(name, scope) for name in node.inputs]
        wanted = max((n for n, name in enumerate(node.outputs, 1) if name), default=0)
        try:
            results = self._results(node, inputs, self._attributes(node, scope), scope)
        except FusecError:  # It may be one of the standard errors too.
            raise
        except _MALFORMED as error:
            raise FusecError(f"its inputs or attributes are malformed ({error})") from error
        if len(results) < wanted:
            raise FusecError(f"gives {len(results)} outputs, not {wanted}")
        return dict(zip(node.outputs, results, strict=False))

    def _results(
        self, node: Node, inputs: list[Value], attributes: dict[str, Any], scope: _Scope
    ) -> Sequence[Value]:
        function = self.model.functions.get(node.op)
        if node.serialized is not None:
            specs = [x.spec if isinstance(x, Tensor) else None for x in inputs]
            function = standard_function(node, attributes, specs)
        if function is None:
            self.context.opset, self.context.output_count = node.opset, len(node.outputs)
            self.context.node = node
            return converter_for(node.op, node.opset)(self.context, inputs, attributes)
        values: dict[str, Value | Weight] = dict.fromkeys(function.inputs)
        values.update(zip(function.inputs, inputs, strict=False))
        is_standard = scope.is_standard or node.serialized is not None
        # The standard's bodies leave out the outputs that the node does not ask for.
        values.update(dict.fromkeys(function.outputs if is_standard else ()))
        passed = {**function.defaults, **attributes}
        return self.run(function, _Scope(values, passed, scope.depth + 1, is_standard))


def _attempt(model: Model, sizes: Sizes, call: Call | None, keeps_loops: bool) -> Import:
    ports = [port for port in (*model.inputs, *model.overridable) if port.name in sizes.shapes]
    context = Context(ports, sizes, call, keeps_loops)
    values: dict[str, Value | Weight] = dict(model.graph.weights)
    for port, argument in zip(ports, context.block.args, strict=True):
        values[port.name] = Tensor(context.builder, argument)
    outputs = _Importer(model, context).run(model.graph, _Scope(values, {}))

    results = []
    for port, x in zip(model.outputs, outputs, strict=True):
        if not isinstance(x, Tensor) or (port.is_typed and x.dtype is not port.dtype):
            given = x.spec if isinstance(x, Tensor) else "no tensor"
            declared = port.dtype if port.is_typed else "an output"
            raise FusecError(f"the output {port.name!r} is {given}, but is declared {declared}")
        context.builder.location = getattr(x.value.owner, "location", None)
        # Row-major, as every other runtime's are.
        results.append((x.apply(Copy, order=tuple(range(x.rank))) if x.rank > 1 else x).value)
    types = context.block.arg_types, [result.type for result in results]
    function = FuncOp("main", types, Region(context.finish(results)))
    function.location = named_place(model.name)
    set_port_names(function, [port.name for port in ports], model.graph.outputs)
    seen = context.observations
    examples = seen.arguments[len(ports) :]
    return Import(function, tuple(sizes.assumptions), seen.pinned, seen.hidden, examples)


def _settled(model: Model, sizes: Sizes, call: Call | None, keeps_loops: bool) -> Import:
    for _ in range(MOST_RETRIES):
        with suppress(Retry):
            try:
                return _attempt(model, sizes, call, keeps_loops)
            except (Unsupported, NeedsFeeds):
                raise
            except FusecError as error:
                # Only with numbers for its sizes is the model known to be at fault.
                if call is None and sizes.symbols:
                    raise NeedsFeeds(error.cause, error.place) from error.__cause__
                sizes.fix(sum(map(variable, sizes.symbols)))
                raise
    raise NeedsFeeds("its sizes cannot be related to each other")


def import_for(model: Model, call: Call | None, keeps_loops: bool = False) -> Import:
    """As general as it can be made. Without a call, it may raise NeedsFeeds."""
    feeds = None if call is None else call.feeds
    overridden = [port for port in model.overridable if port.name in (feeds or {})]
    try:
        with paused_collector():
            return _settled(model, Sizes([*model.inputs, *overridden], feeds), call, keeps_loops)
    except FusecError as error:
        place = ", ".join(filter(None, (model.name, error.place)))
        raise type(error)(error.cause, place) from error.__cause__


def import_model(source: object) -> ModuleOp:
    """The model at a path, or in bytes, with symbolic sizes and with its parameters bound.

    It is refused if its shapes cannot be worked out without the inputs of a call.
    """
    imported = import_for(read_model(source), None)
    # No session is there to import it again for the sizes that this form does not cover.
    set_preconditions(imported.function, imported.assumptions)
    return ModuleOp([imported.function])
