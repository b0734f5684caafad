"""`fusec.onnx.InferenceSession`."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.api.compiled import CompiledFunction, PickledGraph, load_function
from fusec.api.onnx.binding import IOBinding
from fusec.api.onnx.feeds import checked_feeds
from fusec.api.onnx.stored import StoredVariant
from fusec.api.onnx.values import OrtValue, array_of, is_ort_value
from fusec.api.onnx.variants import ModelVariant, Refuted
from fusec.api.saved import SavedFiles, is_saved
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, result_names, return_op
from fusec.dialects.graph import noise
from fusec.dialects.graph.control import WrongGuess
from fusec.dialects.tensors import spec_of
from fusec.explain.report import Report
from fusec.frontends.onnx.files import ModelFiles
from fusec.frontends.onnx.model import Interface, Metadata, Model, Port
from fusec.frontends.onnx.sizes import NeedsFeeds
from fusec.fusion.engine.planning import check_target
from fusec.fusion.engine.policy import Policy
from fusec.progress import progress
from fusec.runtime.cuda import devices
from fusec.targets.cpu.engine import compile_lock
from fusec.transforms.place import check_choices

MOST_VARIANTS = 32
PROVIDERS = {"CPUExecutionProvider": "cpu", "CUDAExecutionProvider": "cuda"}


def has_gpu(ordinal: int | None = None) -> bool:
    try:
        devices.device(devices.ordinal_of() if ordinal is None else ordinal)
    except FusecError:
        return False
    return True


def _device_id(options: Mapping[str, Any] | None) -> int | None:
    if (given := (options or {}).get("device_id")) is None:
        return None
    if not str(given).isdecimal():
        raise FusecError(f"device_id must be the number of a GPU, got {given!r}")
    if not has_gpu(ordinal := int(given)) and has_gpu():
        raise FusecError(f"device_id is {ordinal}, but there is no such GPU")
    return ordinal


def _provider_of(
    providers: Sequence[Any] | None, options: Sequence[Any] | None
) -> tuple[str, int | None]:
    """Returns the first usable provider's target, and any GPU that it names.

    As in onnxruntime, the CPU is the fallback.
    """
    listed = [providers] if isinstance(providers, str) else providers or ()
    apart = chain(options if isinstance(options, Sequence) else [options], repeat(None))
    pairs = [(x, y) if isinstance(x, str) else x for x, y in zip(listed, apart, strict=False)]
    for name, given in pairs:
        if PROVIDERS.get(name) == "cpu":
            return "cpu", None
        if name in PROVIDERS and has_gpu(ordinal := _device_id(given)):
            return "cuda", ordinal
    if names := [name for name, _ in pairs]:
        warnings.warn(f"none of the providers {names} can be used, so the CPU is", stacklevel=3)
    return "cpu", None


def _ports(names: Sequence[str], values: Sequence[SSAValue]) -> list[Port]:
    return [
        Port(name, spec.dtype, tuple(n if isinstance(n, int) else str(n) for n in spec.shape))
        for name, spec in zip(names, map(spec_of, values), strict=True)
    ]


def _interface_of(function: FuncOp) -> Interface:
    inputs = _ports(argument_names(function), function.args)
    outputs = _ports(result_names(function), return_op(function).operands)
    return Interface(inputs, [], outputs, Metadata())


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
        self._options = sess_options
        is_open = target is None or (target == "cuda" and has_gpu())
        chosen, self._ordinal = _provider_of(providers if is_open else None, provider_options)
        self.target = target or chosen
        check_target(self.target)
        check_choices(placement)
        self._compile = partial(
            CompiledFunction, policy=policy, target=self.target, placement={**placement}
        )
        self._model: Model | ModelFiles | None = None
        """The source of further variants. Files are read only once one is needed."""
        self._seeds = noise.new_series()
        self.general: ModelVariant | None = None
        """The model with symbolic sizes, unless it cannot be imported without feeds."""
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        if isinstance(path_or_bytes, ModuleOp):
            function = load_function(path_or_bytes)
            self._open_compiled(_interface_of(function), self._compile(function))
        elif is_path and is_saved(Path(path_or_bytes)):
            self._open_saved(SavedFiles(Path(path_or_bytes)))
        elif is_path:
            self._open_files(ModelFiles(Path(path_or_bytes)))
        else:
            self._open_in_memory(path_or_bytes)
        self._variants: list[ModelVariant] = [self.general] if self.general else []
        """The general variant, then the newest. Other threads read it, so it is only replaced."""
        self._positions = {port.name: at for at, port in enumerate(self._interface.outputs)}

    def _open_compiled(self, interface: Interface, compiled: CompiledFunction) -> None:
        self._name, self._interface, self.general = "the model", interface, ModelVariant(compiled)

    def _open_saved(self, files: SavedFiles) -> None:
        stored = StoredVariant(files, self._compile, self._compile.keywords)
        if (found := stored.read()) is None:
            interface = _interface_of(function := load_function(files.module()))
            found = interface, stored.compile_and_write(interface, function)
        self._open_compiled(*found)

    def _open_files(self, files: ModelFiles) -> None:
        self._name, self._model = str(files.path), files
        stored = StoredVariant(files, self._compile, self._compile.keywords)
        if (found := stored.read()) is not None:
            self._interface, self.general = found[0], ModelVariant(found[1])
            return
        self._interface = self._read(files).interface
        self._import_general(partial(stored.compile_and_write, self._interface))

    def _open_in_memory(self, source: object) -> None:
        model = self._read(source)
        self._name, self._interface = model.name, model.interface
        self._import_general(self._compile)
        # The import's own sizes will not do: it may have fixed one that the model leaves open.
        is_fixed = all(type(dim) is int for port in model.inputs for dim in port.shape)
        if self.general and not self.general.guesses and is_fixed and not model.overridable:
            self._model = None  # No other variant is needed, so the original weights can go.

    def _read(self, source: object) -> Model:
        from fusec.frontends.onnx.reader import read_model  # Only this needs onnx.

        self._model = model = source if isinstance(source, Model) else read_model(source)
        return model

    def _import_general(self, build: Callable[[FuncOp], CompiledFunction]) -> None:
        with suppress(NeedsFeeds), progress(f"reading {self._name}"):
            self.general = self._imported(None, build)

    def _imported(
        self,
        feeds: Mapping[str, Array] | None,
        build: Callable[[FuncOp], CompiledFunction],
        refuted: Refuted = (),
    ) -> ModelVariant:
        from fusec.frontends.onnx.importer import import_for

        imported = import_for(self._read(self._model), feeds, refuted)
        return ModelVariant(build(imported.function), imported.static_inputs, refuted)

    def __reduce__(self) -> tuple[Any, ...]:
        providers = [*self.get_provider_options().items()]
        reopen = partial(InferenceSession, providers=providers, **self._compile.keywords)
        if self._model is not None:
            return reopen, (self._read(self._model),)
        # Its ops are placed already.
        graph = PickledGraph(self._variants[0].compiled)
        return partial(reopen, placement={}), (graph,), {"_interface": self._interface}

    def get_inputs(self) -> list[Port]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        return list(self._interface.overridable)

    def get_providers(self) -> list[str]:
        device = "cpu" if self.target == "numba" else self.target
        return [name for name, target in PROVIDERS.items() if target == device]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options = {} if self._ordinal is None else {"device_id": str(self._ordinal)}
        return dict.fromkeys(self.get_providers(), options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Raises an error unless the providers give the target that the weights are packed for."""
        target, ordinal = _provider_of(providers, provider_options)
        if target != PROVIDERS[self.get_providers()[0]]:
            raise FusecError(f"this session runs on {self.target}; open another for {target}")
        if ordinal is not None and ordinal != (self._ordinal or 0):
            raise FusecError(f"this session has its GPU already; open another for GPU {ordinal}")

    def get_session_options(self) -> Any:
        return self._options

    def get_modelmeta(self) -> Metadata:
        return self._interface.metadata

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Runs the model in another thread, which calls `callback(results, user_data, error)`.

        The error is an empty string after a success.
        """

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
        """Returns the named outputs, or all of them."""
        results = self._results(output_names, input_feed)
        return self._select(output_names, results) if output_names else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values))]

    def io_binding(self) -> IOBinding:
        return IOBinding(self._interface)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Runs on the bound inputs. An output in the buffer of an input updates it in place."""
        if getattr(iobinding, "interface", None) is not self._interface:
            raise FusecError("the binding must come from this session's io_binding()")
        iobinding.store(self._results(None, iobinding.feeds, iobinding))

    def _results(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        binding: IOBinding | None = None,
    ) -> list[Any]:
        refuted: Refuted = ()
        while True:
            try:
                return self._run(output_names, feeds, binding, refuted)
            except WrongGuess as error:
                if self._model is None or refuted.count(str(error)) > 1:
                    raise
                refuted += (str(error),)

    def _run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        binding: IOBinding | None,
        refuted: Refuted,
    ) -> list[Any]:
        aliases, buffers = (binding.aliases(), binding.buffers) if binding else (None, {})
        for each in self._variants:
            variant = each.aliased.get(aliases) if aliases else each
            if variant is None or variant.refuted != refuted:
                continue
            if aliases and not variant.may_store(feeds, buffers):
                continue
            if variant.draws_noise:
                with noise.drawn_from(self._seeds):
                    results = variant.run_if_planned(feeds)
            else:
                results = variant.run_if_planned(feeds)
            if results is not None:
                return results
        if isinstance(feeds, Mapping) and any(map(is_ort_value, feeds.values())):
            arrays = {name: array_of(x) for name, x in feeds.items()}
            return self._run(output_names, arrays, binding, refuted)
        self._select(output_names, self._interface.outputs)
        # A plan for NumPy's arrays stays on the device that was current when it was made.
        device = nullcontext() if self._ordinal is None else devices.device(self._ordinal)
        with device, progress(f"compiling {self._name}"), noise.drawn_from(self._seeds):
            variant = self._variant_for(arrays := self._checked(feeds), refuted)
            if aliases:
                with compile_lock:
                    aliased = variant.with_aliases(aliases, partial(self._compile, placement={}))
                if aliased.suits(arrays) and aliased.may_store(arrays, buffers):
                    variant = aliased
            return variant.run(arrays)

    def _select(self, names: Sequence[str] | None, results: list[Any]) -> list[Any]:
        try:
            return [results[self._positions[name]] for name in names or ()]
        except (KeyError, TypeError):
            known = ", ".join(map(repr, self._positions))
            raise FusecError(f"{names!r} is not a list of outputs (there are: {known})") from None

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        inputs, overridable, *_ = self._interface
        return checked_feeds(feeds, inputs, overridable, self.target)

    def _variant_for(self, arrays: Mapping[str, Any], refuted: Refuted) -> ModelVariant:
        for variant in self._variants:
            if self._model is None or (variant.refuted == refuted and variant.suits(arrays)):
                break
        else:
            with compile_lock:
                variant = self._imported(arrays, self._compile, refuted)
                others = [each for each in self._variants if each is not self.general]
                self._variants = [*filter(None, [self.general]), variant, *others][:MOST_VARIANTS]
        return variant

    def compiled_for(
        self, feeds: Mapping[str, Any], refuted: Refuted = ()
    ) -> tuple[CompiledFunction, list[Any]]:
        """Returns the function that runs these feeds, and its arguments."""
        variant = self._variant_for(arrays := self._checked(feeds), refuted)
        return variant.compiled, [arrays[name] for name in variant.names]

    def explain(self, feeds: Mapping[str, Any]) -> Report:
        """Returns a report of what is fused for feeds like these, and why the rest is not."""
        compiled, arguments = self.compiled_for(feeds)
        return compiled.explain(*arguments)
