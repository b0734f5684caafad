"""Traces one call of a function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Region

from fusec.dialects.errors import FusecError, located
from fusec.dialects.graph.storage import Assign
from fusec.frontends.tracing.captures import Captures
from fusec.frontends.tracing.dispatch import Dispatch
from fusec.frontends.tracing.frames import blame
from fusec.frontends.tracing.results import Results
from fusec.frontends.tracing.script import MISS, call, source_of
from fusec.frontends.tracing.shapes import Retrace, Shapes
from fusec.frontends.tracing.snapshots import guarding_unseen_code, random_state
from fusec.frontends.tracing.substitution import RANDOMNESS
from fusec.frontends.tracing.trace import Trace
from fusec.runtime.cuda.arrays import DeviceArray


@dataclass
class Traced:
    graph: FuncOp
    shapes: Shapes
    results: Results

    @property
    def is_on_device(self) -> bool:
        return self.results.trace.is_on_device

    def script(
        self, run: Callable[..., Any], run_slowly: Callable[..., Any], is_first_call: bool = False
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        results, trace = self.results, self.results.trace
        effects = results.effects if is_first_call else results.repeated_effects
        return trace.script.build(list(trace.inputs), effects, results.returned, run, run_slowly)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """What the graph would be called with."""
        trace = self.results.trace
        script = trace.script.build(list(trace.inputs), [], trace.script.results, _gather, _gather)
        return tuple(self.unless_missed(script(args, kwargs)))

    def unless_missed(self, outcome: Any) -> Any:
        """The outcome of a script on the very call that was traced."""
        if outcome is MISS:
            cause = "the function changes something that it reads, in a way that cannot be repeated"
            hint = "keep such state in an argument, or in a list, dict or attribute of an object"
            raise FusecError(f"{cause}; {hint}", self.graph.location)
        return outcome


def _gather(*values: Any) -> tuple[Any, ...]:
    return values


def _layout(array: Any) -> object:
    array = array.layout if type(array) is DeviceArray else array
    return array.flags.c_contiguous or (array.shape, array.strides)


def _assign_changed_inputs(trace: Trace) -> None:
    for storage in trace.input_storages:
        if storage.replaced is not None:
            location = (
                storage.replaced.value.owner.location
                if storage.replaced.value.owner is not trace.block
                else None
            )
            operands = [storage.original.value, storage.replaced.value]
            trace.block.add_op(Assign.build(operands, location=location))
    # Whether a reshape copies shows only if an array is written to afterwards.
    if trace.relies_on_layout and trace.mutates:
        for storage in trace.input_storages:
            layout = call(_layout, storage.source).check("{} == {}", _layout(storage.example))
            trace.script.needed.append(layout)


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    named = list(code.co_varnames[: code.co_argcount]) if code else []
    return [*named, *(f"args[{n}]" for n in range(len(named), count))]


def _trace_once(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shapes: Shapes,
    location: LocationAttr,
) -> Traced:
    dispatch = Dispatch()
    trace = Trace(shapes, dispatch)
    script = trace.script
    home = (getattr(function, "__module__", None) or "__main__").partition(".")[0]
    captures = Captures(trace, dispatch, "__main__" if home in ("numpy", "fusec") else home)
    with trace.activated():
        script.args.check("len({}) == {}", len(args))
        script.kwargs.check("[*{}] == {}" if kwargs else "not {}", list(kwargs))
        names = _argument_names(function, len(args))
        positional = [
            captures.stand_in(x, script.args.item(n), names[n]) for n, x in enumerate(args)
        ]
        named = {k: captures.stand_in(x, script.kwargs.item(k), k) for k, x in kwargs.items()}
        stand_in = captures.stand_in(function, source_of(function), "the function")
        drawn = random_state()
        with guarding_unseen_code(script, captures.is_users) as unseen:
            returned = stand_in(*positional, **named)
        # With no such code to blame, it was another thread that drew.
        if unseen and random_state() != drawn:
            raise FusecError(RANDOMNESS)
        results = Results(captures, returned)
        _assign_changed_inputs(trace)
    terminator = ReturnOp(*(output.value for output in results.outputs))
    trace.block.add_op(terminator)
    graph = FuncOp("main", (trace.block.arg_types, terminator.operand_types), Region(trace.block))
    graph.location = terminator.location = location
    return Traced(graph, shapes, results)


def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    location: LocationAttr,
) -> Traced:
    """Errors that arise under the user's code, rather than in it, are given the user's line."""
    shapes = Shapes()
    while True:
        try:
            return _trace_once(function, args, kwargs, shapes, location)
        except Retrace:
            continue
        except FusecError as error:
            place = error.place or blame(error.__traceback__)[0] or location
            raise error.at(place) from None
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            line, is_below = blame(error.__traceback__)
            if not is_below:
                raise
            raise located(error, line or location) from error
