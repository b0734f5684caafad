"""The compiled graphs that a jitted function keeps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.api import guard_function
from fusec.api.compiled import example_of, new_dispatcher
from fusec.api.guard_function import MISS
from fusec.api.host_calls import with_objects
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.borrowing import WrongResult
from fusec.dialects.graph.factorizations import BREAKDOWN
from fusec.dialects.index import maximum
from fusec.dialects.lazy import cached_property
from fusec.dialects.tensors import Strided, spec_of
from fusec.explain.analysis import explain
from fusec.explain.report import Report
from fusec.frontends.numpy.host.lessons import Lessons
from fusec.frontends.numpy.host.running import HostError, Run
from fusec.frontends.numpy.positions import NEGATIVE_SIZE
from fusec.frontends.numpy.tracer import Traced
from fusec.programs.cpu_dispatch import CpuDispatcher, native_filter
from fusec.programs.dispatch import python_filter
from fusec.programs.executable import Executable
from fusec.programs.placement import place_for

MAX_CACHED_GRAPHS = 128


class Options(NamedTuple):
    policy: str
    target: str | None
    placement: tuple[tuple[str, str], ...]
    is_strict: bool

    def target_for(self, is_on_device: bool) -> str:
        return self.target or ("cuda" if is_on_device else "cpu")


class Rerun(Exception):
    """The signal that a call has had no effect yet, and that the plain function must make it.

    `error` is what fusec expects that to raise, with the line.
    """

    prints = 0
    """The number of times that the call has printed already."""
    refutation: tuple[str, Any] | None = None
    """The cause and the place of a check that failed, though the plain function may not."""
    refuted: object = None
    """The variant, if the call has shown that it should be traced anew."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


def _native_example(value: Any) -> Strided:
    example = example_of(value)
    is_swapped = isinstance(example, np.ndarray) and not example.dtype.isnative
    return np.asarray(value).view(example.dtype.newbyteorder("=")) if is_swapped else example


class GraphCall(NamedTuple):
    """A graph, with the arguments that one call gives it."""

    graph: FuncOp
    inputs: Sequence[Any]
    is_on_device: bool
    remarks: Sequence[str] = ()
    """What has become of the loops that the graph does not show."""

    def explain(self, options: Options) -> Report:
        target = options.target_for(self.is_on_device)
        refusals = place_for(self.graph, dict(options.placement), target)
        executable = Executable(self.graph, options.policy, uses_hints=True, target=target)
        native = [*map(_native_example, self.inputs)]
        report = explain(*executable.source_for(native), options.policy, refusals, target)
        return replace(report, loops=[*self.remarks, *report.loops])


class _Kernels:
    def __init__(self, graph: FuncOp, is_on_device: bool, options: Options) -> None:
        if is_on_device and options.target not in (None, "cuda"):
            cause = (
                f"an array is on a GPU, but the function was jitted with target={options.target!r}"
            )
            raise FusecError(cause, graph.location)
        self.is_on_device = is_on_device
        place_for(graph, dict(options.placement), options.target_for(is_on_device))
        self.executable = Executable(graph, options.policy, uses_hints=True)
        self.dispatcher = new_dispatcher(options.target_for(is_on_device))

    def _on_overlap(self) -> None:
        if self.is_on_device:
            cause = "an array that is written to overlaps another, which on a GPU it may not"
            raise FusecError(f"{cause}; pass a copy", self.executable.function.location)

    def plan_and_run(self, inputs: Sequence[Any]) -> Any:
        if (results := self.dispatcher.plan_and_run(self.executable, inputs)) is not None:
            return results
        if self.executable.assigned:
            self._on_overlap()
        return self.dispatcher.run_on_copies(self.executable, inputs)


class Variant(_Kernels):
    """A trace that is ready to run. `call` gives MISS for a call that it does not apply to."""

    def __init__(self, traced: Traced, options: Options, lessons: Lessons) -> None:
        if options.is_strict and traced.host_calls:
            raise traced.host_calls[0]
        super().__init__(traced.graph, traced.is_on_device, options)
        self.guards = traced.guards
        self.is_strict = options.is_strict
        self.executable.guards = [
            *traced.shapes.assumptions,
            *(maximum(x, -x) - 1 for x in traced.shapes.inequalities),
        ]
        self.specialised_sizes = traced.shapes.specialised
        self.input_bytes = traced.input_bytes
        on_error: Callable[[Exception], object] = id
        if not traced.is_on_device and (traced.may_be_refuted or not traced.is_pure):
            on_error = partial(self._refute, lessons) if traced.may_be_refuted else _rerun_after
        run, run_slowly = self.dispatcher.run, self.run_slowly
        if traced.host_calls:
            undo = partial(self._undo_host_calls, on_error, lessons)
            run, run_slowly = with_objects(run, undo), with_objects(run_slowly, undo)
        self.call = guard_function.for_trace(traced, run, run_slowly, on_error)

    def _refute(self, lessons: Lessons, error: Exception) -> None:
        """Raises Rerun for a failed check, where only the plain function knows the outcome."""
        if isinstance(error, MemoryError):  # A loop may have updated an argument by then.
            return
        try:
            _rerun_after(error)
        except Rerun as rerun:
            assert isinstance(error, FusecError)
            rerun.error, rerun.refutation = None, (error.cause, error.place)
            if error.cause == NEGATIVE_SIZE:
                lessons.has_negative_sizes, rerun.refuted = True, self
            if error.cause == BREAKDOWN and not self.is_strict:
                lessons.has_breakdowns, rerun.refuted = True, self
            raise

    def _undo_host_calls(
        self, on_error: Callable[[Exception], object], lessons: Lessons, error: Exception, run: Run
    ) -> None:
        """Raises any Rerun that `on_error` does, once the plain function can repeat no effect."""
        try:
            on_error(error)
        except Rerun as rerun:
            run.undo_draws()
            rerun.prints = run.prints
            rerun.refuted = self if lessons.learn(error) else rerun.refuted
            if isinstance(error, HostError | WrongResult):
                rerun.error = rerun.refutation = None
            raise

    @cached_property
    def _native_filter(self) -> Callable[..., object]:
        return native_filter(self.executable)

    @cached_property
    def _python_filter(self) -> Callable[..., bool]:
        return python_filter(self.executable)

    def _passes_size_guards(self, *inputs: Any) -> bool:
        """Returns whether the trace applies to the graph's inputs.

        Before the first plan, the native test would wait for the runtime, which LLVM can compile
        while this function goes through the passes.
        """
        if isinstance(self.dispatcher, CpuDispatcher) and self.dispatcher.plans[0]:
            return self._native_filter(*inputs) is not None
        return self._python_filter([*map(_native_example, inputs)])

    def _on_overlap(self) -> None:
        super()._on_overlap()
        if self.is_strict:
            cause = "an array that is written to overlaps another, so the call runs unjitted"
            raise FusecError(cause, self.executable.function.location)
        raise Rerun

    def run_slowly(self, *inputs: Any) -> Any:
        return self.plan_and_run(inputs) if self._passes_size_guards(*inputs) else MISS


def _rerun_after(error: Exception) -> None:
    """Raises Rerun for an error that NumPy has too.

    A kernel raises before any write, where the plain function may store first or handle the error.
    """
    if isinstance(error, FusecError) and type(error) is not FusecError:
        raise Rerun(error)


def _structure(graph: FuncOp) -> Hashable:
    """Returns a key that is equal for graphs with the same ops and the same lines in errors."""
    numbers: dict[SSAValue, int] = {value: n for n, value in enumerate(graph.args)}
    parts: list[object] = [*map(spec_of, graph.args)]
    for op in graph.body.ops:
        numbers.update((result, len(numbers)) for result in op.results)
        line = id(op.location) if op.next_op else None  # The stored graph keeps it alive.
        operands = tuple(map(numbers.__getitem__, op.operands))
        types = tuple(map(spec_of, op.results))
        parts.append((type(op), *op.properties.items(), operands, types, line))
    return tuple(parts)


class GraphCache:
    """The cache of compiled graphs for single-use traces, keyed by each graph's structure."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.known: dict[Hashable, _Kernels] = {}

    def __len__(self) -> int:
        return len(self.known)

    @property
    def is_full(self) -> bool:
        return len(self.known) >= MAX_CACHED_GRAPHS

    def run(self, graph: FuncOp, inputs: Sequence[Any], is_on_device: bool) -> Any:
        key = _structure(graph), is_on_device
        if (kernels := self.known.get(key)) is None:
            kernels = _Kernels(graph, is_on_device, self.options)
            if self.is_full:
                self.known.pop(next(iter(self.known)), None)
            self.known[key] = kernels
        results = kernels.dispatcher.run(*inputs)
        return kernels.plan_and_run(inputs) if results is None else results
