"""`fusec run`, `fusec explain`, `fusec bench` and `fusec optimize`."""

import argparse
import sys
import zipfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec import extend
from fusec.api import saved
from fusec.api.compiled import CompiledFunction, as_tuple, load_function
from fusec.api.onnx.session import InferenceSession
from fusec.cli import models, parameters, quantize
from fusec.cli.bench import bench
from fusec.cli.errors import exit_with
from fusec.cli.inputs import choose_sizes, random_inputs, read_inputs
from fusec.cli.optimize import optimize
from fusec.cli.outputs import output_file, protect_inputs
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, printable
from fusec.dialects.function import argument_names, result_names
from fusec.dialects.graph import noise
from fusec.fusion.engine.planning import check_target
from fusec.fusion.engine.policy import POLICIES, Policy
from fusec.progress import progress
from fusec.runtime.compare import mismatch


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, got '{text}'")
    return name, int(value)


def _placement(text: str) -> tuple[str, str]:
    name, _, placement = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected OP=PLACEMENT, got '{text}'")
    return name, placement


def _parser() -> argparse.ArgumentParser:
    model = argparse.ArgumentParser(add_help=False)
    add = model.add_argument
    add("file", type=Path, help="a .mlir or .onnx file, or a folder that optimize saved")
    add("--load", type=Path, action="append", default=[], help="a Python file of ops and fusions")
    parameters.add_option(model)
    add("inputs", type=Path, nargs="*", help=".npy or .npz files; random data if there are none")
    add("--size", type=_size, action="append", default=[], metavar="N=32", help="for random data")
    add("--seed", type=int, default=0, help="for random data")

    common = argparse.ArgumentParser(add_help=False, parents=[model])
    add = common.add_argument
    add("--target", default="cpu", help="where to run: cpu, cuda or numba")
    add("--policy", default=Policy.name, choices=POLICIES, help="how much to fuse")
    add(
        "--place",
        type=_placement,
        action="append",
        default=[],
        metavar="matmul=library",
        help="where an op runs: native, library or unfused",
    )

    parser = argparse.ArgumentParser("fusec", description="Compiles and runs tensor graphs.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[common], help="run a graph")
    run.add_argument("--check", action="store_true", help="compare with the NumPy reference")
    run.add_argument("-o", "--output", type=Path, help="save the results in this .npz or .npy file")
    explain = commands.add_parser("explain", parents=[common], help="say what fused, and why not")
    explain.add_argument("--dot", action="store_true", help="print the graph for Graphviz")
    commands.add_parser("bench", parents=[common], help="time each kernel beside its floor")
    saving = commands.add_parser("optimize", parents=[model], help="fold the weights, and save")
    saving.add_argument("-o", "--output", type=Path, required=True, help="the folder to save in")
    quantize.add_options(saving)
    return parser


def _summary(array: Array) -> str:
    shown = ", ".join(map(str, array.flat[:4])) + (", ..." if array.size > 4 else "")
    return f"{array.dtype}{list(array.shape)} = [{shown}]"


def _distinct(names: Sequence[str]) -> list[str]:
    """Returns the labels under which outputs are shown and saved. A repeated name gets a prime."""
    labels: dict[str, None] = {}
    for name in map(printable, names):
        while name in labels:
            name += "'"
        labels[name] = None
    return list(labels)


def _save(path: Path, outputs: dict[str, Array]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise FusecError(f"a .npy file holds one array, not {len(outputs)}; use .npz", str(path))
    with output_file(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
        else:
            # np.savez takes names as keywords, among its own.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array)


def _run(compiled: CompiledFunction, arrays: list[Array], options: argparse.Namespace) -> int:
    function = compiled.executable.function
    names = argument_names(function)

    def outputs(result: object, arguments: list[Array]) -> dict[str, Array]:
        assigned = compiled.executable.assigned
        labels = _distinct([*result_names(function), *(names[i] for i in assigned)])
        values = [*as_tuple(result), *(arguments[i] for i in assigned)]
        return dict(zip(labels, values, strict=True))

    def before_assignment(arguments: list[Array]) -> list[Array]:
        assigned = compiled.executable.assigned
        return [x.copy() if i in assigned else x for i, x in enumerate(arguments)]

    originals = before_assignment(arrays)
    with progress(f"compiling {options.file}"):
        actual = outputs(compiled(*arrays), arrays)
    for name, array in actual.items():
        print(f"{name}: {_summary(array)}")
    if options.output is not None:
        _save(options.output, actual)
    if not options.check:
        return 0

    @cache
    def reference(widens: bool) -> dict[str, Array]:
        arguments = before_assignment(originals)
        return outputs(compiled.reference(*arguments, widens=widens), arguments)

    faults = [
        f"{name} {fault}"
        for name, array in actual.items()
        if mismatch(array, reference(True)[name])
        and (fault := mismatch(array, reference(True)[name], reference(False)[name]))
    ]
    for fault in faults:
        print(f"check failed: {fault}", file=sys.stderr)
    if not faults:
        print("check passed: the results match the reference")
    return 1 if faults else 0


def _function(options: argparse.Namespace) -> FuncOp:
    function = load_function(options.file)
    parameters.bind_option(function, options.parameters)
    return function


def _arrays(
    function: FuncOp, options: argparse.Namespace, is_model: bool, draw: int = 0
) -> list[Array]:
    if options.inputs:
        return read_inputs(function, options.inputs)
    sizes, seed = dict(options.size), abs(options.seed) + draw
    if is_model:
        return models.random_feeds(function, sizes, seed)
    return random_inputs(function, choose_sizes(function, sizes), seed)


def _call(options: argparse.Namespace) -> tuple[CompiledFunction, list[Array]]:
    placement = dict(options.place)
    compiled = CompiledFunction(_function(options), options.policy, options.target, placement)
    return compiled, _arrays(compiled.executable.function, options, options.file.is_dir())


def _onnx_call(options: argparse.Namespace) -> tuple[CompiledFunction, list[Array]]:
    """Returns an ONNX model's compiled function and inputs.

    It goes through a session, as the model may have to be imported for its inputs.
    """
    if parameters.files_of(options.parameters):
        raise FusecError("an ONNX model has its own weights", "--parameters")
    session = InferenceSession(
        options.file, target=options.target, policy=options.policy, placement=dict(options.place)
    )
    for port in session.get_inputs():
        if port.dims is None and not options.inputs:
            cause = f"the rank of the input {port.name!r} is not declared, so give input files"
            raise FusecError(cause, str(options.file))
    function = models.signature(session)
    arrays = _arrays(function, options, is_model=True)
    return session.compiled_for(dict(zip(argument_names(function), arrays, strict=True)))


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _files_read(options: argparse.Namespace) -> Iterator[Path]:
    """Yields the files that the command reads.

    The model comes last, since an ONNX model must be read to find its external data.
    """
    given = parameters.files_of(options.parameters)
    yield from (*options.load, *given, *options.inputs)
    if saved.is_saved(options.file):
        # Optimising a saved model in place gives the same model, unless it gets other weights.
        is_in_place = options.command == "optimize" and not given
        if not (is_in_place and (options.file.is_dir() or options.file.name == saved.GRAPH_FILE)):
            yield from saved.files_of(options.file)
        return
    yield options.file
    if _is_onnx(options.file):
        from fusec.frontends.onnx.reader import read_model  # Only this needs onnx.

        yield from read_model(options.file).external_files


def _optimize(options: argparse.Namespace) -> None:
    chosen, quantization = quantize.chosen_pass(options), None
    saved.check_destination(options.output)
    protect_inputs(_files_read(options), saved.replaced_in(options.output))
    function = _function(options)
    if chosen is not None:
        draws = range(1 if options.inputs else 2)
        inputs = [_arrays(function, options, is_model=True, draw=draw) for draw in draws]
        quantization = quantize.Quantization(chosen, inputs, bool(options.inputs))
    optimize(function, options.output, quantization)


def _command(options: argparse.Namespace) -> int:
    for path in options.load:
        extend.load(path)
    if options.command == "optimize":
        _optimize(options)
        return 0
    check_target(options.target)
    if options.command == "run" and options.output is not None:
        protect_inputs(_files_read(options), [options.output])
    compiled, arrays = (_onnx_call if _is_onnx(options.file) else _call)(options)
    if options.command == "run":
        # The reference has to draw the same noise.
        with noise.drawn_from(cache(noise.new_series())):
            return _run(compiled, arrays, options)
    if options.command == "bench":
        bench(compiled, arrays)
    else:
        with progress(f"fusing {options.file}"):
            report = compiled.explain(*arrays)
        print(report.dot() if options.dot else report)
    return 0


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    # argparse stops collecting the input files at the first option.
    options, rest = parser.parse_known_args(arguments)
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.inputs += map(Path, rest)
    exit_with(lambda: _command(options), str(options.file))
