"""`fusec-opt`: runs passes over textual IR."""

import argparse
import difflib
import re
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.targets import get_all_targets
from xdsl.transforms import get_all_passes
from xdsl.universe import Universe
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException
from xdsl.xdsl_opt_main import xDSLOptMain

from fusec import extend
from fusec.cli import parameters
from fusec.cli.errors import exit_with
from fusec.dialects.errors import FusecError
from fusec.dialects.parsing import decode, load_user_ops, parse, read_text
from fusec.dialects.verify import verify
from fusec.fusion import plugins
from fusec.transforms import remarks

STOCK_PASSES = ("canonicalize", "cse", "dce")
SPLIT_MARKER = "// -----"


def flatten_pipeline(text: str) -> str:
    """xDSL's spelling of a pipeline that may be in MLIR's: `builtin.module(a, func.func(b))`."""
    while (
        unwrapped := re.sub(r"(?:builtin\.module|func\.func)\s*\(([^()]*)\)", r"\1", text)
    ) != text:
        text = unwrapped
    return re.sub(r"\s*,\s*", ",", text).strip()


class FusecOpt(xDSLOptMain):
    version_format = "fusec-opt, on xDSL {xdsl_version}"

    def register_all_passes(self) -> None:
        """fusec's passes and other plug-ins', but only the few of xDSL's that apply."""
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
        try:
            for spec in parse_pipeline(flatten_pipeline(self.args.passes or "")):
                if spec.name not in self.available_passes:
                    raise FusecError(self._unknown_pass(spec.name), "--pass-pipeline")
                self.passes.append(self.available_passes[spec.name]().from_spec(spec))
        except (ArgSpecParseError, ValueError) as error:
            raise FusecError(str(error).strip(), "--pass-pipeline") from None

    def _unknown_pass(self, name: str) -> str:
        near = difflib.get_close_matches(name, self.available_passes, n=1)
        hint = (
            f"did you mean '{near[0]}'?"
            if near
            else f"there are: {', '.join(self.available_passes)}"
        )
        return f"unknown pass '{name}' ({hint})"

    def apply_passes(self, prog: ModuleOp) -> None:
        self._verify(prog)
        parameters.bind_option(prog, self.args.parameters)
        for each in self.passes:
            started = time.perf_counter()
            try:
                each.apply(self.ctx, prog)
            except DiagnosticException as error:
                raise FusecError(f"{each.name} failed: {error}") from None
            if self.args.time_passes:
                print(f"{each.name}: {time.perf_counter() - started:.4f} s", file=sys.stderr)
            self._verify(prog)
            if self.args.print_between_passes and each is not self.passes[-1]:
                print(f"// IR after {each.name}:\n{prog!s}\n")

    def _verify(self, module: ModuleOp) -> None:
        if not self.args.disable_verify:
            verify(module)

    def _process(self, text: str, name: str, first_line: int) -> str:
        try:
            module = parse(text, name, self.ctx, first_line)
            self.apply_passes(module)
            return self.output_resulting_program(module)
        except FusecError as error:
            if self.args.verify_diagnostics or self.args.parsing_diagnostics:
                return f"error: {error}\n"
            raise

    def run(self) -> None:
        """The output is written last, so an error never truncates a file."""
        if self.args.input_file in (None, "-"):
            name, text = "<stdin>", decode(sys.stdin.buffer.read(), "<stdin>")
        else:
            name, text = self.args.input_file, read_text(Path(self.args.input_file))
        outputs: list[str] = []
        first_line = 1
        with remarks.collect() as statistics:
            for chunk in text.split(SPLIT_MARKER) if self.args.split_input_file else [text]:
                outputs.append(self._process(chunk, name, first_line))
                first_line += chunk.count("\n")
        output = f"{SPLIT_MARKER}\n".join(outputs)
        if self.args.output_file in (None, "-"):
            print(output, end="", flush=True)
        else:
            Path(self.args.output_file).write_text(output, encoding="utf-8")
        if self.args.pass_statistics:
            print(f"Pass statistics:\n{statistics}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    def command() -> int:
        FusecOpt("Runs fusec's passes over textual IR.", arguments).run()
        return 0

    exit_with(command)
