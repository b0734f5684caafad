"""Builds a graph function from a model."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from fusec.collector import paused_collector
from fusec.dialects.control import STRUCTURED, host_ops
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, named_place, node_place
from fusec.dialects.function import (
    set_port_names,
    set_preconditions,
    set_raisable,
    substitute_sizes,
)
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.sources import Source
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, variable
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.dialects.solver import Solved
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.onnx.context import (
    LARGEST_LITERAL,
    Context,
    OpenSequence,
    SplitSequence,
    Value,
    listed,
)
from fusec.frontends.onnx.model import Graph, Model, Node, Reference, Unsupported, Weight, in_memory
from fusec.frontends.onnx.narrow import carried, refuse_narrow
from fusec.frontends.onnx.ops import converter_for
from fusec.frontends.onnx.reader import read_model, standard_function
from fusec.frontends.onnx.sizes import Equated, NeedsFeeds, NeedsUnrolling, NeedsValue, Sizes
from fusec.frontends.onnx.statics import backward_slice

MOST_ATTEMPTS = 1000
DEEPEST_NESTING = 64

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
"""The errors that Python raises for the wrong number or kind of inputs or attributes."""


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Value | Weight]
    passed: Mapping[str, Any]
    """The attributes of the call, inside a function."""
    depth: int = 0
    is_standard: bool = False
    """If true, this is the body of one of the standard's functions, which the user never saw."""


@dataclass
class Import:
    """A model's function, and what had to be decided at compile time to build it."""

    function: FuncOp
    static_inputs: dict[str, Array] = field(default_factory=dict)
    """The inputs, such as lists of axes, for whose values the function is specialised."""


class _Restart(BaseException):
    """Restarts the import, because the ops so far cannot be brought up to date."""


class _Importer:
    def __init__(self, model: Model, sizes: Sizes, feeds: Mapping[str, Array] | None) -> None:
        self.model, self.sizes, self.feeds = model, sizes, feeds
        self.inputs = [x for x in (*model.inputs, *model.overridable) if x.name in sizes.shapes]
        self.static_inputs: dict[str, Array] = {}
        self.unrolled: set[Attribute | None] = set()

    def _look_up(self, name: str, scope: _Scope) -> Value:
        if name and name not in scope.values:
            raise FusecError(f"{name!r} is used before any node gives it")
        value = scope.values[name] if name else None
        if isinstance(value, tuple):
            return tuple(map(self.context.conformed, value))
        if isinstance(value, Weight):
            return self.context.weight(value)
        return self.context.conformed(value) if isinstance(value, Tensor) else value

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
                scope.values.update(self._convert_until_settled(node, scope))
            except FusecError as error:
                if scope.is_standard or error.place:
                    raise
                raise type(error)(error.cause, place) from error.__cause__
        return [self._look_up(name, scope) for name in graph.outputs]

    def _convert_until_settled(self, node: Node, scope: _Scope) -> dict[str, Value]:
        """Converts a node again whenever it shows sizes to be equal."""
        location, self.sizes.guess_numbers = self.context.builder.location, itertools.count(1)
        for _ in range(MOST_ATTEMPTS):
            self.context.builder.location = location
            try:
                return self._convert(node, scope)
            except Equated:
                continue
            except Solved as solved:
                if scope.depth:
                    raise
                self._substitute(solved.definitions, scope)
            except NeedsValue as error:
                if scope.depth:
                    raise
                self._make_static(error.needed)
        raise NeedsFeeds("its sizes cannot be related to each other")

    def _substitute(self, definitions: Mapping[str, Index], scope: _Scope) -> None:
        """Replaces symbols in the ops so far. A return op tracks the values as they are retyped."""
        tensors = {n: x for n, x in scope.values.items() if isinstance(x, Tensor)}
        if any(isinstance(x, tuple | OpenSequence | SplitSequence) for x in scope.values.values()):
            raise _Restart
        self.context.block.add_op(end := ReturnOp(*(x.value for x in tensors.values())))
        try:
            substitute_sizes(self.function, definitions)
            # A type rule may spell a size otherwise than the substitution has left it.
            for op in host_ops(self.context.block):
                if isinstance(op, GraphOp):
                    op.check()
        except FusecError:
            raise _Restart from None
        if any(isinstance(each, int) for each in self.sizes.assumptions):
            raise _Restart
        for (name, x), value in zip(tensors.items(), end.operands, strict=True):
            scope.values[name] = replace(x, value=value)
        Rewriter.erase_op(end)
        self.sizes.substitute_in_scope(definitions)
        self.context.forget_sizes()

    def _make_static(self, needed: Sequence[SSAValue | str]) -> None:
        """Removes the nearest reason why some values are not known at compile time.

        In order, it unrolls control flow, makes inputs static, and fixes symbolic sizes.
        """
        ops, arguments, symbols = backward_slice(self.context.block, needed)
        if places := {op.location for op in ops if isinstance(op, STRUCTURED)} - self.unrolled:
            self.unrolled |= places
            raise _Restart
        if arguments and self.feeds is None:
            raise NeedsFeeds("what it does depends on the values of an input")
        if arguments and self.feeds is not None:
            for name in (self.inputs[position].name for position in arguments):
                if not isinstance(value := self.feeds[name], np.ndarray):
                    raise FusecError(f"what it does depends on {name!r}, so pass a NumPy array")
                self.static_inputs[name] = value.copy()
            self.sizes.is_evaluating = True
            raise _Restart
        if symbols := symbols & self.sizes.symbols:
            with suppress(Solved):
                self.sizes.fix(sum(map(variable, symbols)))
            raise _Restart
        raise Unsupported("unsupported ops: one whose axes or attributes are decided by chance")

    def _subgraph(self, graph: Graph, outer: _Scope, *arguments: Value) -> list[Value]:
        if len(arguments) != len(graph.inputs):
            raise FusecError(f"its subgraph must take {len(arguments)} inputs")
        own: dict[str, Value | Weight] = dict(graph.weights)
        own.update(zip(graph.inputs, arguments, strict=True))
        scope = _Scope(
            ChainMap(own, outer.values), outer.passed, outer.depth + 1, outer.is_standard
        )
        location = self.context.builder.location
        refuse_narrow(results := self.run(graph, scope), "a subgraph's outputs")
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
        for at, x in enumerate(inputs):
            if isinstance(x, OpenSequence) and node.op not in x.READERS:
                raise x.refusal()
            if isinstance(x, SplitSequence) and node.op not in x.READERS:
                inputs[at] = x.items(self.sizes)
        self.context.open_items.clear()
        wanted = max((n for n, name in enumerate(node.outputs, 1) if name), default=0)
        try:
            results = self._results(node, inputs, self._attributes(node, scope), scope)
        except (Unsupported, NeedsFeeds):
            raise
        except FusecError:  # It may be one of the standard errors too.
            # Only with numbers for the sizes that it binds is the model known to be at fault.
            if needed := self.context.unknowns_of(inputs):
                raise NeedsValue(*needed) from None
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
            refuse_narrow(inputs, node.op)
            specs = [x.spec if isinstance(x, Tensor) else None for x in inputs]
            function = standard_function(node, attributes, specs)
        if function is None:
            self.context.opset, self.context.output_count = node.opset, len(node.outputs)
            self.context.node = node
            results = converter_for(node.op, node.opset)(self.context, inputs, attributes)
            return carried(node.op, inputs, results)
        values: dict[str, Value | Weight] = dict.fromkeys(function.inputs)
        values.update(zip(function.inputs, inputs, strict=False))
        is_standard = scope.is_standard or node.serialized is not None
        # The standard's bodies leave out the outputs that the node does not ask for.
        values.update(dict.fromkeys(function.outputs if is_standard else ()))
        passed = {**function.defaults, **attributes}
        return self.run(function, _Scope(values, passed, scope.depth + 1, is_standard))

    def build(self) -> FuncOp:
        specs = [Spec(self.sizes.shapes[port.name], port.dtype) for port in self.inputs]
        block = Block(arg_types=map(tensor_type, specs))
        self.function = FuncOp("main", (block.arg_types, []), Region(block))
        self.function.location = named_place(self.model.name)
        context = self.context = Context(block, self.sizes, self.unrolled)
        self.node_count = 0
        values: dict[str, Value | Weight] = dict(self.model.graph.weights)
        for port, argument in zip(self.inputs, block.args, strict=True):
            values[port.name] = Tensor(context.builder, argument)
        values.update({name: in_memory(name, x) for name, x in self.static_inputs.items()})
        outputs = self.run(self.model.graph, _Scope(values, {}))
        refuse_narrow(outputs, "a model's outputs")

        results = []
        for port, x in zip(self.model.outputs, outputs, strict=True):
            if not isinstance(x, Tensor) or (port.is_typed and x.dtype is not port.dtype):
                given = x.spec if isinstance(x, Tensor) else "no tensor"
                declared = port.dtype if port.is_typed else "an output"
                raise FusecError(f"the output {port.name!r} is {given}, but is declared {declared}")
            context.builder.location = getattr(x.value.owner, "location", None)
            # Row-major, as every other runtime's are.
            results.append((x.apply(Copy, order=tuple(range(x.rank))) if x.rank > 1 else x).value)
        block.add_op(ReturnOp(*results))
        self.function.update_function_type()
        _fold_and_erase_unused(context)
        set_port_names(self.function, [x.name for x in self.inputs], self.model.graph.outputs)
        set_raisable(self.function, True)
        set_preconditions(self.function, [*self.sizes.assumptions])
        return self.function


def _fold_and_erase_unused(context: Context) -> None:
    """Replaces what is left of shape arithmetic with literals, or it would become tiny kernels."""
    builder = context.builder
    for op in reversed([*host_ops(context.block)]):
        if not op.results or not op.has_trait(Pure):
            continue
        is_used = any(result.first_use is not None for result in op.results)
        if is_used and isinstance(op, GraphOp) and not isinstance(op, Source):
            spec = op.spec
            is_small = isinstance(spec.size, int) and spec.size <= LARGEST_LITERAL
            is_shape = is_small and len(op.results) == 1 and not spec.dtype.is_float
            if is_shape and (value := context.statics.known(op.result)) is not None:
                builder.location = op.location
                builder.insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(op))
                op.result.replace_all_uses_with(listed(builder, value.ravel().tolist(), spec).value)
                is_used = False
        if not is_used:
            Rewriter.erase_op(op)


def _settled(importer: _Importer) -> Import:
    sizes, feeds = importer.sizes, importer.feeds
    for _ in range(MOST_ATTEMPTS):
        with suppress(_Restart, Solved):
            try:
                return Import(importer.build(), importer.static_inputs)
            except NeedsUnrolling as needed:
                importer.unrolled.add(needed.place)
            except NeedsFeeds:
                raise
            except FusecError as error:
                if sizes.has_guessed:  # The fault may lie on a path that the call does not take.
                    sizes.may_guess = False
                    continue
                if isinstance(error, Unsupported):
                    raise
                # Only with a call's sizes is the model known to be at fault. Without them, the
                # solver may have picked the wrong one of several solutions.
                if feeds is None and sizes.examples:
                    raise NeedsFeeds(error.cause, error.place) from error.__cause__
                sizes.fix(sum(map(variable, sizes.symbols)))
                raise
    raise NeedsFeeds("its sizes cannot be related to each other")


def import_for(
    model: Model,
    feeds: Mapping[str, Array] | None,
    refuted: Sequence[str] = (),
    is_final: bool = False,
) -> Import:
    """Returns as general a function as it can. Without feeds, it may raise NeedsFeeds."""
    overridden = [port for port in model.overridable if port.name in (feeds or {})]
    try:
        with paused_collector():
            sizes = Sizes([*model.inputs, *overridden], feeds, is_final, refuted)
            return _settled(_Importer(model, sizes, feeds))
    except FusecError as error:
        place = ", ".join(filter(None, (model.name, error.place)))
        raise type(error)(error.cause, place) from error.__cause__


def import_model(source: object) -> ModuleOp:
    """Returns the model at a path, or in bytes, with symbolic sizes and its parameters bound.

    It is refused if it cannot be imported without the inputs of a call.
    """
    return ModuleOp([import_for(read_model(source), None, is_final=True).function])
