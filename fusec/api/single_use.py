"""Runs the parts of a single-use trace, for a call or for a report."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp

from fusec.api.loop_calls import run_loop
from fusec.api.variants import GraphCache, GraphCall
from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.frames import user_location
from fusec.frontends.numpy.trace import Interruption
from fusec.frontends.numpy.tracer import (
    BYTES_TO_REPAY_TRACING,
    Arguments,
    is_worth_tracing,
    result_bytes,
)

MOST_EXPLAINED_BREAKS = 1000
"""The number of graph breaks after which `explain` stops following a call."""
STEPS_PER_OP = 128
"""The compiled steps of a loop, on small arrays, that make up for tracing one op."""
OPS_OF_A_LOOP = 8
"""The traced ops that take as long as handing a loop over does."""

LoopCall = Callable[[Hashable, Arguments], Any]


class SingleUse:
    """Runs the graphs and the loops of one call, and judges whether tracing it has paid."""

    def __init__(self, cache: GraphCache, call_loop: LoopCall) -> None:
        self.cache, self.call_loop = cache, call_loop
        self._nbytes: list[int] = []

    def run(self, graph: FuncOp, inputs: Sequence[Any], is_on_device: bool) -> Any:
        self._nbytes += result_bytes(graph.body.block)
        return self.cache.run(graph, inputs, is_on_device)

    def run_loop(self, site: Hashable, args: Arguments, steps: int | None) -> Any:
        if steps is None:
            return run_loop(*args)
        if (outcome := self.call_loop(site, args)) is not None:
            sizes = (x.nbytes for x in args[3] if isinstance(x, np.ndarray))
            saved = steps * max(BYTES_TO_REPAY_TRACING // STEPS_PER_OP, max(sizes, default=0) // 8)
            self._nbytes += [saved // OPS_OF_A_LOOP] * OPS_OF_A_LOOP
        return outcome

    def note_break(self, cause: str) -> None:
        self._nbytes.append(0)

    def is_worthwhile(self) -> bool:
        return is_worth_tracing(self._nbytes)


class Explained(SingleUse):
    """Lists the graphs and the breaks, and stops where only the real stores could go on."""

    def __init__(self, cache: GraphCache, call_loop: LoopCall, first: FusecError) -> None:
        super().__init__(cache, call_loop)
        self.calls: dict[str, GraphCall] = {}
        """The graphs by their text, so that one which a loop repeats is listed once."""
        self.breaks = {first.place: first}
        self.has_run_loop = False
        self._count = itertools.count()

    def note_graph(self, graph: FuncOp, inputs: Sequence[Any], is_on_device: bool) -> None:
        self.calls.setdefault(str(graph), GraphCall(graph.clone(), inputs, is_on_device))

    def run(self, graph: FuncOp, inputs: Sequence[Any], is_on_device: bool) -> Any:
        self.note_graph(graph, inputs, is_on_device)
        return super().run(graph, inputs, is_on_device)

    def run_loop(self, site: Hashable, args: Arguments, steps: int | None) -> Any:
        if steps is None:
            raise Interruption("the rest of the loop runs unjitted", None, True)
        self.has_run_loop = True
        return super().run_loop(site, args, steps)

    def note_break(self, cause: str, place: LocationAttr | str | None = None) -> None:
        super().note_break(cause)
        error = FusecError(cause, place or user_location())
        self.breaks.setdefault(error.place, error)
        if next(self._count) == MOST_EXPLAINED_BREAKS:
            raise Interruption(cause, None, True)
