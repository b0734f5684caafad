"""Graph breaks, in a single-use trace, which serves only one call.

    traced code ---- break ------------------------- traced code ---- ... return
                      | run the graph so far          ^ new arguments for the live arrays
                      | make the deferred stores      | read the real objects again
                      '-------- the real call --------'

So code outside the trace sees real objects, in the state that the plain function would give them.
"""

from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec._private.cpython import instruction_of, relay_code
from fusec.api.guard_function import evaluate
from fusec.api.overlaps import Overlaps
from fusec.dialects.errors import FusecError, located
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.captures import Captures
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.state import ABSENT, specialise
from fusec.frontends.numpy.capture.trust import is_constant, is_proxy, is_random
from fusec.frontends.numpy.frames import traced_frame
from fusec.frontends.numpy.guards import source_of
from fusec.frontends.numpy.results import Results, holds_tracer
from fusec.frontends.numpy.shapes import Shapes
from fusec.frontends.numpy.storage import Storage, finished_graph
from fusec.frontends.numpy.tracer import (
    Arguments,
    Keywords,
    TraceTarget,
    at_users_line,
    call_on_tracers,
    tracing,
)
from fusec.runtime.cuda.arrays import describe, is_on_device
from fusec.transforms.reference import Evaluator

MOST_DRAWN_BYTES = 1 << 26
"""The most bytes of random numbers that may wait for the kernel that reads them."""
FEWEST_STEP_OPS = 8
FREE_STEPS = 32
"""The steps of loops that are traced before it is asked whether that pays."""


class Caller(Protocol):
    """What runs the parts of a single-use trace, and keeps account of them."""

    def run(self, graph: FuncOp, inputs: Sequence[Any], is_on_device: bool) -> Any: ...
    def run_loop(self, site: Hashable, args: Arguments, steps: int | None) -> Any: ...
    def note_break(self, cause: str) -> None: ...
    def is_worthwhile(self) -> bool: ...


def _call_from_users_line(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function as if from the user's line, which warnings and log records then name."""
    if (frame := traced_frame()) is None:
        return function(*args, **kwargs)
    origin, offset = instruction_of(frame.f_code, frame.f_lasti)
    code = relay_code(origin, origin.co_filename, offset)
    return FunctionType(code, frame.f_globals.real)(function, args, kwargs)  # type: ignore[attr-defined]


def _drawn_with(function: Any, values: Sequence[Any]) -> list[Any] | None:
    """Returns the real arguments of a call that only draws random numbers, or else None.

    Such a call cannot see the trace's pending work.
    """
    reals = [watcher_of(x).real if is_proxy(x) else specialise(x) for x in values]
    generators = [x for x in (function, *reals) if x is not ABSENT and is_random(x)]
    others = (x for x in reals if not any(x is generator for generator in generators))
    return reals if generators and all(map(is_constant, others)) else None


class Breaks:
    """The handler of one call's graph breaks.

    Without `has_stores`, the function's own writes never reach the real objects.
    """

    def __init__(self, captures: Captures, caller: Caller, has_stores: bool) -> None:
        self.caller = caller
        self.captures = captures
        self.trace = captures.trace
        self.has_stores = has_stores
        self.failure: BaseException | None = None
        """The error that a commit raised.

        The work that it held is lost, so the call cannot go on.
        """
        self._drawn_bytes = self._steps = 0
        self._overlaps = Overlaps()
        self._resumables: dict[int, Iterator[Any]] = {}

    @property
    def is_outlived(self) -> bool:
        """True if outside code has an iterator that may run on tracers after the call returns."""
        return bool(self._resumables)

    def resumable(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Returns a real generator for a traced iterator. Each of its steps ends with a commit."""

        def steps() -> Iterator[Any]:
            while True:
                with self.trace.activated():
                    self._refresh()
                    try:
                        item = next(iterator, ABSENT)
                    except Exception as error:
                        _commit_before_raising(self, error)
                        raise
                    reals = self.commit([] if item is ABSENT else [item])
                if not reals:
                    break
                yield reals.pop()
            del self._resumables[id(iterator)]

        return self._resumables.setdefault(id(iterator), steps())

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str) -> Any:
        self.caller.note_break(cause)
        values = (*args, *kwargs.values())
        reals = _drawn_with(function, values) if self._drawn_bytes < MOST_DRAWN_BYTES else None
        if is_committed := reals is None:
            reals = self.commit(values)
        assert reals is not None
        keywords = dict(zip(kwargs, reals[len(args) :], strict=True))
        try:
            with self.trace.suspended():
                result = _call_from_users_line(function, reals[: len(args)], keywords)
        finally:
            if is_committed:
                self._refresh()
        self._drawn_bytes += result.nbytes if type(result) is np.ndarray else 0
        return self.captures.tracer_for(result, source_of(result), "a result")

    def call_loop(self, site: Hashable, args: tuple[Any, ...], steps: int | None) -> Any:
        """Returns the outcome of a loop that runs by itself, or None if it does not compile.

        With a guess at its `steps` it is compiled, and without one it runs on real values.
        """
        reals = tuple(self.commit(args))
        try:
            with self.trace.suspended():
                outcome = self.caller.run_loop(site, reals, steps)
        finally:
            self._refresh()
        return self.captures.tracer_for(outcome, source_of(outcome), "a variable")

    def end_step(self) -> None:
        """Runs the steps so far, once they are a fair amount, so that their graph is seen again."""
        if self.trace.op_count >= FEWEST_STEP_OPS:
            self.commit(())
            self._refresh()

    def count_step(self) -> bool:
        """Counts a loop's step, and returns whether the rest is better left to Python."""
        self._steps += 1
        if self._steps % FREE_STEPS == 0:  # Only what has run can be judged.
            self.end_step()
        return self._steps >= FREE_STEPS and not self.caller.is_worthwhile()

    def real_value(self, value: Any) -> Any:
        self.caller.note_break("Python needs the values of an array")
        (real,) = self.commit((value,))
        self._refresh()
        return real

    def commit(self, values: Sequence[Any], is_last: bool = False) -> list[Any]:
        """Runs the pending graph and stores, and returns the real objects for the values."""
        if self.failure is not None:
            raise self.failure
        live = [] if is_last else self.trace.live_storages()
        results = Results(self.captures, tuple(values), live, self.has_stores)
        if is_last and self.is_outlived:
            return self.commit(values)
        try:
            return self._commit(results, is_last)
        except BaseException as error:
            self.failure = error
            raise

    def _commit(self, results: Results, is_last: bool) -> list[Any]:
        trace = self.trace
        is_changed = any(storage.is_changed for storage in trace.input_storages)
        if trace.block.first_op or results.outputs or is_changed:
            graph = finished_graph(trace, results.outputs)
            with trace.suspended():
                outputs = self.caller.run(graph, evaluate([*trace.inputs]), trace.is_on_device)
            trace.guards.results.fold(outputs)
        *_, reals = evaluate([*results.effects, results.returned])
        trace.restart()
        self._drawn_bytes, self._overlaps = 0, Overlaps()
        for storage, source in results.storages:
            (real,) = evaluate([source])
            storage.bind(describe(real).layout if is_on_device(real) else real, source_of(real))
        if self.has_stores and not is_last:
            self._adopt(results)
        return list(reals)

    def _adopt(self, results: Results) -> None:
        """Attaches each object that the function made to its real counterpart.

        Outside code may keep that, and change it.
        """
        for made, source in results.made:
            (real,) = evaluate([source])
            if type(made) is not TracedArray or not made.is_scalar:
                self.captures.remember(real, made, source_of(real))
            if is_proxy(made):
                watcher_of(made).real, watcher_of(made).source = real, source_of(real)
        for state, source in results.made_states:
            (real,) = evaluate([source])
            self.captures.adopt(state, real)

    def _refresh(self) -> None:
        if self.has_stores:
            self.captures.refresh()

    def note_input(self, storage: Storage) -> None:
        if isinstance(storage.example, np.ndarray):
            for other in self._overlaps.add(storage):
                storage.overlapping = WeakSet([*storage.overlapping, other])
                other.overlapping = WeakSet([*other.overlapping, storage])

    def write_back(self, storage: Storage) -> None:
        """Makes a write now, in NumPy, since an overlapping array is about to be read."""
        inputs = self.trace.inputs
        arrays = map(np.asarray, evaluate([*inputs]))
        evaluator = Evaluator({x.value: a for x, a in zip(inputs.values(), arrays, strict=True)})
        value = storage.value.value
        evaluator.run(self.trace.backward_slice(value, evaluator.values) or ())
        real: Any = storage.example
        for each in (storage, *storage.overlapping):
            assert each.source is not None
            old, memory = each.source, each.example
            each.rebind(source_of(memory))
            old.fold(np.array(memory))  # The ops so far go on reading what they read.
        real[...] = evaluator.values[value]


def run_traced(
    subject: TraceTarget,
    args: Arguments,
    kwargs: Keywords,
    caller: Caller,
    has_stores: bool = True,
) -> Any:
    """Calls the function, and gives the caller each graph of its array work when it is needed.

    The function cannot be started again, so every size is a number from the start.
    """
    shapes = Shapes(longest_static=1 << 63)
    with tracing(
        subject, shapes, shares_numbers=True, is_reusable=False, copies_arrays=not has_stores
    ) as captures:
        captures.trace.breaks = breaks = Breaks(captures, caller, has_stores)
        try:
            returned = call_on_tracers(captures, subject.function, args, kwargs)
        except Exception as error:
            if breaks.failure is None:
                _commit_before_raising(breaks, error)
            if (shown := at_users_line(error, subject.location)) is error:
                raise
            raise shown from None
        try:
            return breaks.commit([returned], is_last=True)[0]
        except FusecError as error:
            raise located(error, subject.location) from None


def _commit_before_raising(breaks: Breaks, error: Exception) -> None:
    """Does the work that came before the error, and gives the error real values to hold."""
    held = {name: x for name, x in vars(error).items() if holds_tracer(x)}
    args = error.args if holds_tracer(error.args) else ()
    args, *values = breaks.commit([args, *held.values()], is_last=True)
    error.args = args or error.args
    vars(error).update(zip(held, values, strict=True))
