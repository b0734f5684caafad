"""Caches a model's general variant, so that a later session repeats no import, parse or pass.

An entry has the imported graph, the graph with its weights prepared, and how to make each prepared
weight from the model's own. The weights themselves stay in the model's files. The key covers the
rest of the model, and the entry applies only if each weight still has the checksum that it had.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.api.compiled import CompiledFunction
from fusec.api.saved import SavedFiles
from fusec.collector import paused_collector
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import parameters_in
from fusec.dialects.listing import Listing, built, is_listable, listed
from fusec.frontends.onnx.files import ModelFiles, Span, Stored
from fusec.frontends.onnx.model import Interface
from fusec.fusion.named import plugins
from fusec.programs.loading import load_parameters
from fusec.programs.weights import Prepared
from fusec.targets import cache
from fusec.targets.cpu.engine import environment
from fusec.transforms.constants import Derivation, Sources, add_leaves, recorded_sources, remade

MOST_INLINE_BYTES = 16 << 20
"""The most bytes that an entry holds of weights that cannot be read from the model's files."""


class _Entry(NamedTuple):
    interface: Interface
    source: Listing
    prepared: Listing
    refusals: list[str]
    weights: dict[str, Derivation | Span | Array]
    checksums: dict[Span, int]


class StoredVariant:
    """A model's cache entry. `options` are all the choices that `build` depends on."""

    def __init__(
        self,
        files: ModelFiles | SavedFiles,
        build: Callable[[FuncOp], CompiledFunction],
        options: Any,
    ) -> None:
        self.files, self.build, self.key = files, build, None
        with suppress(metadata.PackageNotFoundError):
            versions = isinstance(files, ModelFiles) and metadata.version("onnx"), np.__version__
            if not plugins.PASSES:  # No key covers the code of users' fusions.
                self.key = cache.key_of(environment(), versions, options, files.digest())

    def compile_and_write(self, interface: Interface, function: FuncOp) -> CompiledFunction:
        with recorded_sources() as sources:
            add_leaves(sources, parameters_in(function))
            compiled = self.build(function)
        weights = compiled.executable.weights
        add_leaves(sources, parameters_in(weights.prepared))
        inline = sum(x.nbytes for x in sources.values() if isinstance(x, np.ndarray))
        if self.key is not None and inline <= MOST_INLINE_BYTES and is_listable(function):
            spans: Any = {key: x.span if isinstance(x, Stored) else x for key, x in sources.items()}
            graphs = listed(function), listed(weights.prepared)
            entry = _Entry(interface, *graphs, weights.refusals, spans, self.files.checksums)
            cache.write(self.key, pickle.dumps(entry))
        return compiled

    def read(self) -> tuple[Interface, CompiledFunction] | None:
        if self.key is None or (payload := cache.read(self.key)) is None:
            return None
        with paused_collector():
            entry: _Entry = pickle.loads(payload)
            try:
                prepared = self._prepared(entry)
            except FusecError:  # A weight has changed, or its file has gone.
                self.files.checksums.clear()
                return None
            compiled = self.build(built(entry.source))
        compiled.executable.weights.restore(prepared)
        return entry.interface, compiled

    def _prepared(self, entry: _Entry) -> Prepared:
        self.files.checksums.update(entry.checksums)
        spans = [*entry.checksums, *(x for x in entry.weights.values() if isinstance(x, Span))]
        stored = {span: self.files.stored(span) for span in spans}
        sources: Sources = {
            key: stored[x] if isinstance(x, Span) else x for key, x in entry.weights.items()
        }
        origins = {key: x.origin for key, x in sources.items() if isinstance(x, Stored)}
        function = built(entry.prepared)
        for op in parameters_in(function):
            op.key = remade(op.key, sources, origins)
        load_parameters(function)
        for span in entry.checksums:
            stored[span].check()
        return Prepared(function, entry.refusals, sources)
