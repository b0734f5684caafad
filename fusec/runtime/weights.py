"""Folds and packs a function's weights once, for all its programs, and lets the originals go."""

import ctypes
from contextlib import suppress
from weakref import WeakValueDictionary

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import bind, parameters_in
from fusec.pipelines import PrepareWeights
from fusec.transforms import remarks

KEPT_BYTES = 1 << 20
"""Originals that are this small in all are kept, for the reference evaluator."""


def _return_free_memory() -> None:
    """glibc would keep the holes that the originals leave, which are up to half the weights."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class Weights:
    """Takes the values out of a function's parameters. Only `prepared` has any from then on."""

    def __init__(self, function: FuncOp, target: str) -> None:
        self._source = self.prepared = function
        self.refusals: list[str] = []
        if any(op.is_bound for op in parameters_in(function)):
            self.prepared = function.clone()
            self._release_originals()
            with remarks.collect() as said, paused_collector():
                PrepareWeights(target).apply(Context(), ModuleOp([self.prepared]))
            self.prepared.detach()
            self.refusals = list(said.refusals.values())
            _return_free_memory()

    def _release_originals(self) -> None:
        bound = [op for op in parameters_in(self._source) if op.is_bound]
        arrays = {str(op.key): op.array for op in bound}
        is_small = sum(array.nbytes for array in arrays.values()) <= KEPT_BYTES
        self._survivors = arrays if is_small else WeakValueDictionary(arrays)
        self._rereads = {str(op.key): op.origin.reread for op in bound}
        for op in bound:
            op.unbind()

    def original(self) -> FuncOp:
        """The function as it was given, if its weights can still be had, and else `prepared`."""
        if self._source is self.prepared:
            return self._source
        store = dict(self._survivors)
        with suppress(FusecError):  # A file may have been changed or deleted.
            for key, reread in self._rereads.items():
                if key not in store:
                    if reread is None:
                        return self.prepared
                    store[key] = reread()
            bind(function := self._source.clone(), store)
            return function
        return self.prepared
