"""`fusec.compile`: graphs given as IR."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.api import saved
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, entry_function, result_names, set_port_names
from fusec.dialects.graph.parameters import bind, store_of
from fusec.dialects.parsing import parse, read_text
from fusec.dialects.printing import text_with_locations
from fusec.dialects.tensors import Spec
from fusec.dialects.verify import verify
from fusec.explain.analysis import explain
from fusec.explain.report import Report
from fusec.fusion.engine.planning import check_target
from fusec.fusion.engine.policy import Policy
from fusec.programs.cpu_dispatch import CpuDispatcher
from fusec.programs.cuda_dispatch import CudaDispatcher
from fusec.programs.dispatch import Dispatcher
from fusec.programs.executable import Executable, concrete_copy
from fusec.programs.numba_dispatch import NumbaDispatcher
from fusec.programs.placement import place_for
from fusec.runtime.arguments import Strided
from fusec.runtime.cuda.arrays import DeviceArray, describe, is_known, is_on_device
from fusec.transforms.control.inline import inline_calls
from fusec.transforms.raising.composites import raise_if_allowed
from fusec.transforms.reference import evaluate_concrete

Source = ModuleOp | str | os.PathLike[str]
DISPATCHERS: dict[str, Callable[[], Dispatcher]] = {
    "cpu": CpuDispatcher,
    "cuda": CudaDispatcher,
    "numba": NumbaDispatcher,
}


def new_dispatcher(target: str) -> Dispatcher:
    return DISPATCHERS[target]()


def example_of(argument: Any) -> Strided:
    return describe(argument).layout if is_known(argument) else np.asarray(argument)


def _read_module(path: Path) -> ModuleOp:
    if saved.is_saved(path):
        return saved.load(path)
    if path.suffix.lower() == ".onnx":
        from fusec.frontends.onnx.importer import import_model  # Only this needs onnx.

        return import_model(path)
    return parse(read_text(path), str(path))


def load_function(source: Source, parameters: Mapping[str, Array] = {}) -> FuncOp:
    """Returns a verified copy of the source's entry function, with its parameters."""
    if isinstance(source, ModuleOp):
        module = source
    elif isinstance(source, str):
        if source.endswith(".mlir") and "\n" not in source:
            raise FusecError(f"a str is IR text; to read a file, pass Path({source!r})")
        module = parse(source)
    elif isinstance(source, os.PathLike):
        module = _read_module(Path(source))
    else:
        raise FusecError(f"expected IR text, a Path or an xDSL module, got {type(source).__name__}")
    verify(module)
    module = module.clone() if module is source else module
    inline_calls(module)
    (function := entry_function(module)).detach()
    bind(function, parameters)
    return function


def as_array(value: Any, spec: Spec, label: str, target: str) -> Array | DeviceArray:
    """Returns an argument as an array.

    Python numbers and lists take the declared type if it can hold them, and arrays keep theirs.
    """
    if is_on_device(value):
        if target != "cuda":
            raise FusecError(f"{label} is on a GPU, but this runs on the CPU")
        return describe(value)
    if isinstance(value, np.ma.MaskedArray):
        raise FusecError(f"{label} is a masked array, whose mask would be ignored")
    try:
        array = np.asarray(value)
        is_plain = type(value) in (bool, int, float, complex, list, tuple)
        kinds = {"c": "biufc", "f": "biuf", "b": "b"}.get(spec.dtype.kind, "biu")
        if is_plain and (array.dtype.kind in kinds or array.size == 0):
            return np.asarray(value, spec.dtype.numpy)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise FusecError(f"{label} must be {spec}: {error}") from None
    return array


def _as_arrays(executable: Executable, arguments: Sequence[Any], target: str) -> list[Any]:
    place = executable.function.location
    if len(arguments) != len(executable.specs):
        raise FusecError(f"takes {len(executable.specs)} arguments, got {len(arguments)}", place)
    for position in executable.assigned:
        if not isinstance(arguments[position], np.ndarray) and not is_on_device(
            arguments[position]
        ):
            raise FusecError(
                f"{executable.labels[position]} is assigned to, so must be an array", place
            )
    try:
        return list(map(as_array, arguments, executable.specs, executable.labels, repeat(target)))
    except FusecError as error:
        raise FusecError(error.cause, place) from None


def as_tuple(result: Any) -> tuple[Array, ...]:
    return result if isinstance(result, tuple) else (result,)


class CompiledFunction:
    """A compiled graph, which is called with arrays.

    It returns one result bare, and several as a tuple.
    """

    def __init__(
        self, function: FuncOp, policy: str, target: str, placement: Mapping[str, str] = {}
    ) -> None:
        self.target = target
        self._refusals = place_for(function, placement, target)
        raise_if_allowed(function)
        # On a GPU, how many threads share a row depends on its length.
        self.executable = Executable(function, policy, uses_hints=target == "cuda", target=target)
        self._dispatcher = new_dispatcher(target)
        self.run_planned = self._dispatcher.run
        """The fast path.

        It returns None unless arguments of these types and layouts have been run before.
        """

    def __call__(self, *arguments: Any) -> Any:
        result = self.run_planned(*arguments)
        return self._prepare_and_run(arguments) if result is None else result

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(compile, policy=self.executable.policy), (PickledGraph(self), self.target)

    def explain(self, *arguments: Any) -> Report:
        """Returns a report of what is fused for arguments like these, and why the rest is not."""
        arrays = [*map(example_of, _as_arrays(self.executable, arguments, self.target))]
        refusals = [*self._refusals, *self.executable.weights.refusals]
        function, sizes = self.executable.source_for(arrays)
        return explain(function, sizes, self.executable.policy, refusals, self.target)

    def reference(self, *arguments: Any, widens: bool = True) -> Any:
        """Runs the unfused graph op by op in NumPy, and returns what a call should.

        Matrix products and convolutions of f32 are worked out in f64, if it `widens` them.
        If the original weights have since been changed or released, it uses the folded ones.
        """
        arrays = _as_arrays(self.executable, arguments, "cpu")
        function = concrete_copy(self.executable.weights.original(), self.executable.bind(arrays))
        results = evaluate_concrete(function, arrays, widens)
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare_and_run(self, arguments: Sequence[Any]) -> Any:
        arrays = _as_arrays(self.executable, arguments, self.target)
        result = self.run_planned(*arrays)
        if result is None:
            result = self._dispatcher.plan_and_run(self.executable, arrays)
        return self._dispatcher.run_on_copies(self.executable, arrays) if result is None else result


class PickledGraph:
    """The pickled form of a compiled function: its module and weights.

    It needs no file, and suits any processor.
    """

    def __init__(self, compiled: CompiledFunction) -> None:
        self._weights = compiled.executable.weights

    def __reduce__(self) -> tuple[Any, ...]:
        function = self._weights.original().clone()
        set_port_names(function, argument_names(function), result_names(function))
        return _bound_module, (text_with_locations(function), store_of(function))


def _bound_module(text: str, parameters: Mapping[str, Array]) -> ModuleOp:
    bind(module := parse(text), parameters)
    return module


def compile(
    source: Source,
    target: str = "cpu",
    *,
    policy: str = Policy.name,
    parameters: Mapping[str, Array] = {},
    placement: Mapping[str, str] = {},
) -> CompiledFunction:
    """Makes a callable of an xDSL module, IR text, or the file or saved model at a `Path`.

    `parameters` has the value of each `graph.parameter`. Later changes to them have no effect.
    `placement` maps ops' names to "native", "library" or "unfused".
    Kernels are compiled on the first call, when the layout of the arguments is known.
    """
    check_target(target)
    return CompiledFunction(load_function(source, parameters), policy, target, placement)
