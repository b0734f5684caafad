"""`fusec-opt`: runs passes over textual IR."""

import argparse
import difflib
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.targets import get_all_targets
from xdsl.transforms import get_all_passes
from xdsl.universe import Universe
from xdsl.utils.arg_spec import parse_pipeline, parse_spec
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException
from xdsl.xdsl_opt_main import xDSLOptMain

from fusec import extend
from fusec.cli import parameters
from fusec.cli.diagnostics import Diagnostic, Expectations
from fusec.cli.errors import exit_with
from fusec.cli.outputs import output_file, protect_inputs
from fusec.dialects.errors import FusecError, places
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.parsing import decode, load_user_ops, parse, read_text
from fusec.dialects.verify import verify
from fusec.fusion.named import plugins
from fusec.transforms import remarks

STOCK_PASSES = ("canonicalize", "cse", "dce")
SPLIT_MARKER = "// -----"
STDIN = 0


def flatten_pipeline(text: str) -> str:
    """Returns xDSL's spelling of a pipeline such as MLIR's `builtin.module(a, func.func(b))`."""
    while (
        unwrapped := re.sub(r"(?:builtin\.module|func\.func)\s*\(([^()]*)\)", r"\1", text)
    ) != text:
        text = unwrapped
    return re.sub(r"\s*,\s*", ",", text).strip()


def _is_graph(module: ModuleOp) -> bool:
    known = GraphOp, FusionRegion, Yield, FuncOp, ReturnOp, ModuleOp
    return all(isinstance(op, known) for op in module.walk())


def _op_in_hand(error: Exception) -> Operation | None:
    """Returns the last op with a location that the failing code was looking at."""
    frames = reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    held = (x for frame in frames for x in frame.f_locals.values() if isinstance(x, Operation))
    return next((op for op in held if places(op.location)), None)


@contextmanager
def _reporting(module: ModuleOp, kind: str, step: str, is_trusted: bool) -> Iterator[None]:
    """Reports a failure of a step as a FusecError with its place, or else with the step's name.

    A pass can take any graph that verifies, but a kernel only as the pass before it leaves one.
    So on kernels that were read from text, whatever goes wrong is blamed on that text.
    """
    try:
        yield
    except DiagnosticException as error:
        raise FusecError(f"{step} failed: {error}", module.location) from None
    except MemoryError:
        raise
    except FusecError as error:
        raise FusecError(error.cause, error.place or f"the {kind} {step}") from None
    except Exception as error:
        if is_trusted:
            raise
        op = _op_in_hand(error) or module
        raise FusecError(f"{op.name}: {step} cannot take this ({error!r})", op.location) from None


class FusecOpt(xDSLOptMain):
    version_format = "fusec-opt, on xDSL {xdsl_version}"

    def register_all_passes(self) -> None:
        """Registers fusec's passes and other plug-ins', but only the few of xDSL's that apply."""
        hidden = get_all_passes().keys() - set(STOCK_PASSES)
        for name, factory in Universe.get_multiverse().all_passes.items():
            if name not in hidden:
                self.register_pass(name, factory)

    def register_all_targets(self) -> None:
        hidden = get_all_targets().keys() - {"mlir"}
        self.available_targets = {
            n: t for n, t in Universe.get_multiverse().all_targets.items() if n not in hidden
        }

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.add_argument(
            "--pass-pipeline",
            dest="passes",
            help="The passes to run, as 'a,b{key=value}' or 'builtin.module(a, b)'. Same as -p",
        )
        arg_parser.add_argument(
            "--load",
            type=Path,
            action="append",
            default=[],
            help="A Python file of ops and fusions",
        )
        parameters.add_option(arg_parser)
        arg_parser.add_argument(
            "--pass-statistics",
            action="store_true",
            help="Print to stderr how often each pattern fired, and why any that matched did not",
        )

    def setup_pipeline(self) -> None:
        for path in self.args.load:
            extend.load(path)
        load_user_ops(self.ctx)
        for each in plugins.PASSES:
            self.available_passes[each.name] = partial(lambda x: x, each)
        self.passes: list[ModulePass] = []
        self.option_error: FusecError | None = None
        """The error in the options, which each piece reports if its comments may expect it."""
        try:
            self._read_options()
        except FusecError as error:
            if not self.args.verify_diagnostics:
                raise
            self.option_error = error

    def _read_options(self) -> None:
        try:
            for spec in parse_pipeline(flatten_pipeline(self.args.passes or "")):
                if spec.name not in self.available_passes:
                    raise FusecError(self._unknown_pass(spec.name), "--pass-pipeline")
                self.passes.append(self.available_passes[spec.name]().from_spec(spec))
        except (ArgSpecParseError, ValueError) as error:
            raise FusecError(str(error).strip(), "--pass-pipeline") from None
        try:
            target = parse_spec(self.args.target)
            self.available_targets[target.name]().from_spec(target)  # type: ignore[call-arg,union-attr]
        except (ArgSpecParseError, ValueError) as error:
            raise FusecError(str(error).strip(), "--target") from None

    def _unknown_pass(self, name: str) -> str:
        near = difflib.get_close_matches(name, self.available_passes, n=1)
        hint = (
            f"did you mean '{near[0]}'?"
            if near
            else f"there are: {', '.join(self.available_passes)}"
        )
        return f"unknown pass '{name}' ({hint})"

    def apply_passes(self, prog: ModuleOp) -> None:
        is_trusted = _is_graph(prog)
        self._verify(prog)
        parameters.bind_option(prog, self.args.parameters)
        for each in self.passes:
            started = time.perf_counter()
            with _reporting(prog, "pass", each.name, is_trusted):
                each.apply(self.ctx, prog)
            if self.args.time_passes:
                print(f"{each.name}: {time.perf_counter() - started:.4f} s", file=sys.stderr)
            self._verify(prog)
            if self.args.print_between_passes and each is not self.passes[-1]:
                print(f"// IR after {each.name}:\n{prog!s}\n")

    def _verify(self, module: ModuleOp) -> None:
        if not self.args.disable_verify:
            verify(module)

    def _compile(self, text: str, name: str, first_line: int) -> str:
        if self.option_error:
            raise self.option_error
        module = parse(text, name, self.ctx, first_line)
        is_trusted = _is_graph(module)
        self.apply_passes(module)
        with _reporting(module, "option", f"-t {self.args.target}", is_trusted):
            return self.output_resulting_program(module)

    def _process(self, text: str, name: str, first_line: int, said: remarks.Remarks) -> str:
        if self.args.verify_diagnostics:
            return self._verify_diagnostics(text, name, first_line, said)
        try:
            return self._compile(text, name, first_line)
        except FusecError as error:
            if self.args.parsing_diagnostics:
                return f"error: {error}\n"
            raise

    def _verify_diagnostics(
        self, text: str, name: str, first_line: int, said: remarks.Remarks
    ) -> str:
        """Compiles the text and compares its diagnostics with its comments.

        A refusal counts as a remark if it is to be printed, or if the text expects any.
        """
        expected, earlier = Expectations(text, name, first_line), len(said.refusals)
        output, found = "", list[Diagnostic]()
        try:
            output = self._compile(text, name, first_line)
        except FusecError as error:
            found.append(Diagnostic("error", error.cause, error.place))
        if self.args.pass_statistics or any(each.kind == "remark" for each in expected.all):
            for op, refusal in [*said.refusals.items()][earlier:]:
                place = next(iter(places(op.location)), None)
                found.append(Diagnostic("remark", refusal.removeprefix(f"{place}: "), place))
        self.mismatches += expected.mismatches(found)
        return output

    def run(self) -> None:
        """Runs the passes. The output is written last, so an error never truncates a file."""
        source = None if self.args.input_file in (None, "-") else Path(self.args.input_file)
        destination = None if self.args.output_file in (None, "-") else Path(self.args.output_file)
        if destination is not None:
            inputs = [source or STDIN, *self.args.load, *parameters.files_of(self.args.parameters)]
            protect_inputs(inputs, [destination])
        if source is None:
            name, text = "<stdin>", decode(sys.stdin.buffer.read(), "<stdin>")
        else:
            name, text = self.args.input_file, read_text(source)
        outputs: list[str] = []
        first_line = 1
        self.mismatches: list[FusecError] = []
        with remarks.collect() as statistics:
            for chunk in text.split(SPLIT_MARKER) if self.args.split_input_file else [text]:
                outputs.append(self._process(chunk, name, first_line, statistics))
                first_line += chunk.count("\n")
        if self.mismatches:
            raise FusecError("\nerror: ".join(map(str, self.mismatches)))
        output = f"{SPLIT_MARKER}\n".join(outputs)
        if destination is None:
            print(output, end="", flush=True)
        else:
            with output_file(destination) as file:
                file.write(output.encode())
        if self.args.pass_statistics:
            print(f"Pass statistics:\n{statistics}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    def command() -> int:
        FusecOpt("Runs fusec's passes over textual IR.", arguments).run()
        return 0

    exit_with(command)
