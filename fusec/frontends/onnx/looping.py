"""Runs a function that has loops: each part is compiled, and Python calls a body for each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.api.compiled import CompiledFunction, as_tuple
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import substitute_sizes
from fusec.dialects.graph.parameters import parameters_in
from fusec.dialects.index import evaluate
from fusec.explain.report import Report, joined
from fusec.frontends.onnx.parts import Loop, Part, Step, cut, has_loops
from fusec.runtime.dispatch import MAX_PLANS
from fusec.runtime.executable import Executable
from fusec.transforms.reference import evaluate_concrete

MOST_STEPS = 1 << 24
Runner = Callable[[Part], Callable[..., Any]]


def _part_of(step: Step) -> Part:
    return step.action.body if isinstance(step.action, Loop) else step.action


def _too_long(loop: Loop) -> FusecError:
    cause = f"its number of steps is past the limit of {MOST_STEPS:,}"
    return FusecError(cause, loop.body.function.location)


def _repeat(loop: Loop, body: Callable[..., Any], count: Array, *operands: Array) -> list[Array]:
    first, last = loop.state_count, loop.state_count + loop.scanned_count
    states, scanned, read = operands[:first], operands[first:last], operands[last:]
    steps, is_conditional = int(count), loop.is_conditional
    stacks: list[Array] = []
    if steps > MOST_STEPS and not is_conditional:
        raise _too_long(loop)
    for at in range(steps):
        if is_conditional and not states[0]:
            break
        if at == MOST_STEPS:
            raise _too_long(loop)
        results = as_tuple(body(*states, *[x[at, ...] for x in scanned], *read))
        states = results[:first]
        if not at:
            stacks = [np.empty((steps, *row.shape), row.dtype) for row in results[first:]]
        for number, stack in enumerate(stacks, first):
            stack[at] = results[number]
    return [*states, *stacks]


def _run(
    steps: Sequence[Step], values: dict[SSAValue, Array], sizes: Mapping[str, int], runner: Runner
) -> Sequence[Array]:
    for step in steps:
        part = _part_of(step)
        operands = [values[x] for x in step.inputs]
        operands += [np.empty(sizes[name], bool) for name in part.symbols]
        if isinstance(step.action, Loop):
            results: Sequence[Array] = _repeat(step.action, runner(part), *operands)
        else:
            results = as_tuple(runner(part)(*operands))
        values.update(zip(step.outputs, results, strict=True))
    return results


def evaluate_with_loops(function: FuncOp, sizes: Mapping[str, int], *arrays: Array) -> Any:
    """By the reference evaluator. It gives a tuple."""

    def runner(part: Part) -> Callable[..., Any]:
        if has_loops(part.function):
            return partial(evaluate_with_loops, part.function, sizes)
        substitute_sizes(concrete := part.function.clone(), sizes)
        return lambda *operands: tuple(evaluate_concrete(concrete, operands))

    return tuple(_run(cut(function), dict(zip(function.args, arrays, strict=True)), sizes, runner))


class LoopingFunction(CompiledFunction):
    """Its own `executable` only describes it. Its parts have those that run."""

    def __init__(self, function: FuncOp, policy: str, placement: Mapping[str, str]) -> None:
        self.target = "cpu"
        self._steps = cut(function)
        self.parts = {
            # A probe may have the same loop, so a body keeps its weights.
            part: compile_function(
                part.function if part is step.action else part.function.clone(),
                *(policy, self.target, placement),
            )
            for step in self._steps
            for part in [_part_of(step)]
        }
        for op in parameters_in(function):
            op.unbind()
        self.executable = Executable(function, policy)
        self._sizes: dict[object, dict[str, int]] = {}
        self.run_planned = self._run_if_seen

    def _result(self, arguments: Sequence[Array], sizes: Mapping[str, int], runner: Runner) -> Any:
        values: dict[SSAValue, Array] = dict(
            zip(self.executable.function.args, arguments, strict=True)
        )
        results = _run(self._steps, values, sizes, runner)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_if_seen(self, *arguments: Any) -> Any:
        key = tuple([type(x) is np.ndarray and (x.shape, x.dtype) for x in arguments])
        sizes = self._sizes.get(key)
        return None if sizes is None else self._result(arguments, sizes, self.parts.__getitem__)

    def _prepare_and_run(self, arguments: Sequence[Any]) -> Any:
        arrays = [*map(np.asarray, arguments)]
        if len(self._sizes) >= MAX_PLANS:
            self._sizes.clear()
        sizes = self.executable.bind(arrays)
        self._sizes[tuple((x.shape, x.dtype) for x in arrays)] = sizes
        return self._result(arrays, sizes, self.parts.__getitem__)

    def explain(self, *arguments: Any) -> Report:
        return joined([part.explain(*zeros) for part, zeros in parts_of(self, arguments)])

    def reference(self, *arguments: Any, widens: bool = True) -> Any:
        def runner(part: Part) -> Callable[..., Any]:
            return partial(self.parts[part].reference, widens=widens)

        return self._result(arguments, self.executable.bind(arguments), runner)


def compile_function(
    function: FuncOp, policy: str, target: str, placement: Mapping[str, str] = {}
) -> CompiledFunction:
    if has_loops(function):
        return LoopingFunction(function, policy, placement)
    return CompiledFunction(function, policy, target, placement)


def parts_of(
    compiled: CompiledFunction, arguments: Sequence[Array]
) -> Iterator[tuple[CompiledFunction, Sequence[Array]]]:
    """The function, or each of its parts with zeros of the shapes that the part is given."""
    if not isinstance(compiled, LoopingFunction):
        yield compiled, arguments
        return
    sizes = compiled.executable.bind(arguments)
    for part in compiled.parts.values():
        shapes = ((x, [evaluate(n, sizes) for n in x.shape]) for x in part.executable.specs)
        yield from parts_of(part, [np.zeros(shape, x.dtype.numpy) for x, shape in shapes])
