"""Input-output aliasing: a function stores some of its results in its arguments instead.

    %present = graph.scatter %past, ...   -->   %present = graph.scatter %past, ...
    func.return %y, %present                    graph.assign %past, %present
                                                func.return %y

`bufferize` then makes the update in place, so a cache costs only the rows that it gains.
"""

from collections.abc import Mapping
from functools import cache

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.function import (
    argument_names,
    map_sizes,
    preconditions,
    result_names,
    return_op,
    set_port_names,
    set_preconditions,
)
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.index import Index, call_function, calls, maximum, names, rebuild
from fusec.dialects.tensors import Spec, spec_of
from fusec.transforms.patterns import producer


def _greatest_of(result: Spec, argument: Spec) -> dict[Index, Index] | None:
    """Returns the argument's size for each of the result's that is the greater of it and another.

    It returns None if the types differ in any other way.
    """
    if result.dtype is not argument.dtype or result.rank != argument.rank:
        return None
    differing = {a: b for a, b in zip(result.shape, argument.shape, strict=True) if a != b}
    for size, own in differing.items():
        others = (x for call in calls(size)[-1:] for x in (call.left, call.right))
        if not any(size == maximum(own, other) for other in others):
            return None
    return differing


def _require(function: FuncOp, constraint: Index, message: str) -> None:
    """Makes a constraint a precondition, or else checks it as soon as its sizes are bound."""
    controls = (op for op in function.body.ops if isinstance(op, ControlOp))
    if not (binders := [op for op in controls if not names(constraint).isdisjoint(op.binds())]):
        set_preconditions(function, [*preconditions(function), constraint])
        return
    point = InsertPoint.after(binders[-1])
    builder = GraphBuilder(lambda op: Rewriter.insert_op(op, point), function.location)
    flow.require(builder, constraint, message)


def alias_results(function: FuncOp, pairs: Mapping[str, str]) -> dict[str, str]:
    """Assigns named results to named arguments, and returns the pairs whose types allowed it."""
    inputs, outputs = argument_names(function), result_names(function)
    taken = {op.argument for op in function.body.ops if isinstance(op, Assign)}
    aliased: dict[str, str] = {}
    settled: dict[Index, Index] = {}
    complaints: dict[Index, str] = {}
    for output, name in pairs.items():
        argument = function.args[inputs.index(name)]
        result = return_op(function).operands[outputs.index(output)]
        sizes = _greatest_of(spec_of(result), spec_of(argument))
        if sizes is not None and argument not in taken:
            taken.add(argument)
            aliased[output], settled = name, settled | sizes
            complaint = (
                f"the output {output!r} is longer than the input that it is bound to, {name!r}"
            )
            complaints = dict.fromkeys(sizes, complaint) | complaints

    def apply(operation: str, left: Index, right: Index) -> Index:
        size = call_function(operation, left, right)
        return settled.get(size, size)

    if settled:
        map_sizes(function, cache(lambda size: rebuild(size, lambda _: True, apply, {})))
    for size, own in settled.items():
        _require(function, own - size, complaints[size])
    end = return_op(function)
    for output, name in aliased.items():
        value = end.operands[outputs.index(output)]
        if (copy := producer(value, Copy)) is not None:
            value = copy.operands[0]
        location = getattr(value.owner, "location", function.location)
        store = Assign.build([function.args[inputs.index(name)], value], location=location)
        Rewriter.insert_op(store, InsertPoint.before(end))
    kept = [(name, x) for name, x in zip(outputs, end.operands, strict=True) if name not in aliased]
    Rewriter.replace_op(end, ReturnOp(*(x for _, x in kept)))
    function.update_function_type()
    set_port_names(function, inputs, [name for name, _ in kept])
    return aliased
