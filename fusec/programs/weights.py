"""Folds and packs a function's weights once, for all its programs, and lets the originals go."""

import ctypes
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec import recycling
from fusec.collector import paused_collector
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import concrete
from fusec.dialects.graph.parameters import Origin, Parameter, bind, parameters_in
from fusec.pipelines import PREPARED, PrepareWeights
from fusec.programs.loading import load_parameters
from fusec.transforms import remarks
from fusec.transforms.constants import Sources, aligned_copy, deferred_folds, digest_of
from fusec.transforms.parameters.sharing import ShareParameters

KEPT_BYTES = 1 << 20
"""The total size up to which the original weights are kept, for the reference evaluator."""


def _return_free_memory() -> None:
    """Trims the heaps, which would keep holes of up to half the size of the weights."""
    recycling.release_idle_memory()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _borrowed(function: FuncOp) -> list[Parameter]:
    return [op for op in parameters_in(function) if op.is_bound and op.origin.is_borrowed]


def _renew_origins(function: FuncOp) -> None:
    """Gives borrowed arrays new origins. They may have changed, so old folds must not be reused."""
    origins: dict[Origin, Origin] = {}
    for op in _borrowed(function):
        op.rebind(op.array, origins.setdefault(op.origin, Origin(is_borrowed=True)))


def _copy_borrowed(function: FuncOp) -> dict[str, Array]:
    """Gives each borrowed parameter a copy of its array, and returns the copies by key."""
    borrowed = _borrowed(function)
    arrays = {id(op.array): op.array for op in borrowed}
    copies = {address: (aligned_copy(array), Origin()) for address, array in arrays.items()}
    for op in borrowed:
        op.rebind(*copies[id(op.array)])
    return {str(op.key): op.array for op in borrowed}


def _while_unchanged(array: Array) -> Callable[[], Array]:
    """Returns a function that reads a borrowed array again, and does not keep it alive."""
    reference, digest = weakref.ref(array), digest_of(array)

    def reread() -> Array:
        if (found := reference()) is None or digest_of(found) != digest:
            raise FusecError("the array has been changed or released")
        return found

    return reread


class Prepared(NamedTuple):
    """The outcome of preparing a function's weights, which a cache has kept."""

    function: FuncOp
    refusals: list[str]
    sources: Sources


class Weights:
    """Takes the values out of a function's parameters. Only `prepared` has any from then on.

    They are the values of this moment: `prepared` shares no memory with a caller's arrays.
    """

    def __init__(self, function: FuncOp, target: str) -> None:
        self._source = self.prepared = function
        self.refusals: list[str] = []
        self._survivors: MutableMapping[str, Array] = {}
        self._rereads: dict[str, Callable[[], Array] | None] = {}
        bound = [op for op in parameters_in(function) if op.is_bound]
        are_settled = not any(op.is_deferred or op.origin.is_borrowed for op in bound)
        if bound and not (are_settled and PREPARED in function.attributes):
            self._prepare(bound, target)

    def restore(self, prepared: Prepared) -> None:
        """Takes the outcome of an earlier preparation, for a function that was given no values."""
        self.prepared, self.refusals, sources = prepared
        for key in (op.key for op in parameters_in(self._source)):
            if isinstance(source := sources[key], np.ndarray):
                self._survivors[key] = source
            self._rereads[key] = source if callable(source) else None

    def _prepare(self, bound: list[Parameter], target: str) -> None:
        is_small = sum(concrete([*{op.key: op.spec.nbytes for op in bound}.values()])) <= KEPT_BYTES
        if is_small:
            load_parameters(self._source)
            _copy_borrowed(self._source)
        _renew_origins(self._source)
        self.prepared = self._source.clone()
        borrowed = WeakValueDictionary({str(op.key): op.array for op in _borrowed(self._source)})
        self._survivors = {} if is_small else WeakValueDictionary()
        self._rereads = {str(op.key): op.origin.reread for op in bound}
        for op in bound:
            if not op.origin.is_borrowed and not op.is_deferred:
                self._survivors[str(op.key)] = op.array
            op.unbind()
        with remarks.collect() as said, paused_collector():
            with deferred_folds():
                PrepareWeights(target).apply(Context(), module := ModuleOp([self.prepared]))
            load_parameters(module)
            kept = (op for op in parameters_in(module) if op.is_bound and op.origin.reread)
            self._survivors.update({str(op.key): op.array for op in kept})
            ShareParameters().apply(Context(), module)
        self.prepared.detach()
        self.refusals = list(said.refusals.values())
        # Folding and packing have copied most arrays already, and those are not copied again.
        self._survivors.update(_copy_borrowed(self.prepared))
        for key, array in borrowed.items():
            if key not in self._survivors:
                self._rereads[key] = _while_unchanged(array)
        _return_free_memory()

    def original(self) -> FuncOp:
        """Returns the function as it was given, or `prepared` if its weights are gone."""
        if self._source is self.prepared:
            return self._source
        store = dict(self._survivors)
        with suppress(FusecError):  # A file or an array may have been changed or deleted.
            for key, reread in self._rereads.items():
                if key not in store:
                    if reread is None:
                        return self.prepared
                    store[key] = reread()
            bind(function := self._source.clone(), store)
            return function
        return self.prepared
