"""`fusec.onnx.InferenceSession`."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.api.compiled import CompiledFunction, PickledGraph, as_tuple, check_target, load_function
from fusec.api.saved import is_saved
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, result_names, return_op
from fusec.dialects.tensors import spec_of
from fusec.explain.report import Report
from fusec.frontends.onnx.feeds import checked_feeds
from fusec.frontends.onnx.looping import LoopingFunction
from fusec.frontends.onnx.model import Metadata, Model, Port
from fusec.frontends.onnx.observations import Call
from fusec.frontends.onnx.sizes import NeedsFeeds
from fusec.frontends.onnx.variant import Import, Variant
from fusec.fusion.engine.policy import Policy
from fusec.progress import progress
from fusec.runtime.cuda import devices
from fusec.targets.cpu.engine import compile_lock
from fusec.transforms.place import check_choices

MOST_VARIANTS = 32
PROVIDERS = {"CPUExecutionProvider": "cpu", "CUDAExecutionProvider": "cuda"}


def has_gpu() -> bool:
    try:
        devices.device(devices.ordinal_of())
    except FusecError:
        return False
    return True


def _target_of(providers: Sequence[Any] | None) -> str:
    """That of the first provider that can be used. As in onnxruntime, the CPU is the last."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [each if isinstance(each, str) else each[0] for each in listed]
    for target in (PROVIDERS[name] for name in names if name in PROVIDERS):
        if target == "cpu" or has_gpu():
            return target
    if names:
        warnings.warn(f"none of the providers {names} can be used, so the CPU is", stacklevel=3)
    return "cpu"


def _ports(names: Sequence[str], values: Sequence[SSAValue]) -> list[Port]:
    return [
        Port(name, spec.dtype, tuple(n if isinstance(n, int) else str(n) for n in spec.shape))
        for name, spec in zip(names, map(spec_of, values), strict=True)
    ]


class InferenceSession:
    """Runs an ONNX model, and is called as onnxruntime's class of this name is.

    The model is a path, bytes, a ModelProto, an xDSL module, or a folder from `fusec optimize`.
    Kernels are compiled on the first run. onnxruntime's options are accepted and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        target: str | None = None,
        policy: str = Policy.name,
        placement: Mapping[str, str] = {},
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
    ) -> None:
        self._options, self._metadata = sess_options, Metadata()
        self.target = target or _target_of(providers)
        check_target(self.target)
        check_choices(placement)
        self._variant = partial(Variant, policy=policy, target=self.target, placement={**placement})
        self._model: Model | None = None
        self._runs = itertools.count()
        self._import: Callable[[Call | None], Import] | None = None
        self.general: Variant | None = None
        """The model with symbolic sizes, unless it cannot be imported without feeds."""
        if isinstance(path_or_bytes, str | os.PathLike) and is_saved(Path(path_or_bytes)):
            self._open_function(load_function(Path(path_or_bytes)))
        elif isinstance(path_or_bytes, ModuleOp):
            self._open_function(load_function(path_or_bytes))
        else:
            self._open_model(path_or_bytes)
        self._variants: list[Variant] = [self.general] if self.general else []
        """The general one, then the newest. Other threads read the list, so it is only replaced."""
        self._positions = {port.name: at for at, port in enumerate(self._outputs)}

    def _open_function(self, function: FuncOp) -> None:
        self._name = "the model"
        self._inputs = _ports(argument_names(function), function.args)
        self._overridable: list[Port] = []
        self._outputs = _ports(result_names(function), return_op(function).operands)
        self.general = self._variant(Import(function))

    def _open_model(self, source: object) -> None:
        from fusec.frontends.onnx.importer import import_for
        from fusec.frontends.onnx.reader import read_model

        model = self._model = source if isinstance(source, Model) else read_model(source)
        self._name, self._inputs, self._outputs = model.name, model.inputs, model.outputs
        self._overridable, self._metadata = model.overridable, model.metadata
        self._import = partial(import_for, model, keeps_loops=self.target == "cpu")
        with suppress(NeedsFeeds), progress(f"reading {model.name}"):
            self.general = self._variant(self._import(None))
        # From a file, weights are read again when they are needed. These would be kept for that.
        if not isinstance(source, str | os.PathLike) and self._has_one_form():
            self._model = self._import = None

    def _has_one_form(self) -> bool:
        if self.general is None or isinstance(self.general.compiled, LoopingFunction):
            return False
        # The import's own sizes will not do: it may have fixed one that the model leaves open.
        is_fixed = all(type(dim) is int for port in self._inputs for dim in port.shape)
        return is_fixed and not self._overridable

    def __reduce__(self) -> tuple[Any, ...]:
        reopen = partial(InferenceSession, **self._variant.keywords)
        if self._model is not None:
            return reopen, (self._model,)
        # Its ops are placed already.
        graph = PickledGraph(self._variants[0].compiled)
        described = {name: vars(self)[name] for name in ("_inputs", "_outputs", "_metadata")}
        return partial(reopen, placement={}), (graph,), described

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[Port]:
        return list(self._overridable)

    def get_providers(self) -> list[str]:
        return [name for name, target in PROVIDERS.items() if target == self.target]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Weights are prepared for one target, so the providers must lead to that."""
        if (target := _target_of(providers)) != self.target:
            raise FusecError(f"this session runs on {self.target}; open another for {target}")

    def get_session_options(self) -> Any:
        return self._options

    def get_modelmeta(self) -> Metadata:
        return self._metadata

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, with "" for no error."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results, complaint = self.run(output_names, feeds), ""
            except Exception as error:  # The caller waits for the callback, whatever happens.
                results, complaint = [], str(error) or repr(error)
            callback(results, user_data, complaint)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them."""
        for variant in self._variants:
            if (results := variant.run_if_planned(input_feed)) is not None:
                break
        else:
            self._select(output_names, self._outputs)
            with progress(f"compiling {self._name}"):
                compiled, arguments = self.compiled_for(input_feed, next(self._runs))
                results = list(as_tuple(compiled(*arguments)))
        return self._select(output_names, results) if output_names else results

    def _select(self, names: Sequence[str] | None, results: list[Any]) -> list[Any]:
        try:
            return [results[self._positions[name]] for name in names or ()]
        except (KeyError, TypeError):
            known = ", ".join(map(repr, self._positions))
            raise FusecError(f"{names!r} is not a list of outputs (there are: {known})") from None

    def _new_variant(self, imported: Import) -> Variant:
        variant = self._variant(imported)
        others = [each for each in self._variants if each is not self.general]
        self._variants = [*filter(None, [self.general]), variant, *others][:MOST_VARIANTS]
        return variant

    def compiled_for(
        self, feeds: Mapping[str, Any], run: int = 0
    ) -> tuple[CompiledFunction, list[Any]]:
        """The function that runs these feeds, and its arguments. Seeded noise depends on `run`."""
        arrays = checked_feeds(feeds, self._inputs, self._overridable, self.target)
        if self._import is None:
            (only,) = self._variants
            return only.compiled, [arrays[name] for name in only.names]
        seed = np.array([int.from_bytes(os.urandom(7)), run])
        for variant in self._variants:
            if (arguments := variant.arguments_for(arrays, seed)) is not None:
                return variant.compiled, arguments
        with compile_lock:
            variant = self._new_variant(self._import(Call(arrays, seed)))
        return variant.compiled, [*(arrays[name] for name in variant.names), *variant.examples]

    def explain(self, feeds: Mapping[str, Any]) -> Report:
        """What is fused for feeds like these, and why the rest is not."""
        compiled, arguments = self.compiled_for(feeds)
        return compiled.explain(*arguments)
