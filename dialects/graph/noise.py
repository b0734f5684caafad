"""Seeds for a graph that draws random numbers: one call to the host in each run."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from fusec.dialects.dtypes import I64, Array
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.dialects.graph.moves import picked
from fusec.dialects.tensors import Spec, tensor_type

CALLEE = "fusec.seeds"
Seeds = Callable[[], Array]
"""A source of seeds, which returns a random number and the number of the run."""


def new_series() -> Seeds:
    """Returns a source whose runs count from 0."""
    runs = itertools.count()
    return lambda: np.array([int.from_bytes(os.urandom(7)), next(runs)], np.int64)


_process_series = new_series()
_series: ContextVar[Seeds] = ContextVar("seeds", default=_process_series)
HOST_FUNCTIONS[CALLEE] = lambda: _series.get()()


@contextmanager
def drawn_from(series: Seeds) -> Iterator[None]:
    """Has the runs within it take their seeds from this source, and not from the process's."""
    token = _series.set(series)
    try:
        yield
    finally:
        _series.reset(token)


def seeds(builder: GraphBuilder) -> tuple[Tensor, Tensor]:
    """Returns a number that is random in each run, and the number of the run in its series."""
    (pair,) = flow.call_host(builder, CALLEE, [], [tensor_type(Spec((2,), I64))])
    return picked(pair, 0, 0), picked(pair, 0, 1)
