"""`fusec optimize --quantize`: runs a model before and after it is quantised, and compares."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, printable
from fusec.dialects.function import argument_names, entry_function, result_names
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.tensors import spec_of
from fusec.programs.executable import concrete_copy
from fusec.runtime.arguments import bind_sizes
from fusec.transforms.parameters.layers import layer_of
from fusec.transforms.parameters.quantizing import BLOCK_SIZES, Outcome, QuantizeWeights
from fusec.transforms.parameters.rounding import norm_of
from fusec.transforms.reference import Evaluator

BITS = {"int8": 8, "int4": 4}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("quantisation").add_argument
    add("--quantize", choices=BITS, help="store the weights as integers of this size")
    add("--activations", choices=["int8"], help="also round the inputs of matrix products")
    add("--block-size", type=int, choices=BLOCK_SIZES, help="the weights that share a scale")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="NAME",
        help="a node or weight that is not quantised; it may hold * and ?",
    )


def chosen_pass(options: argparse.Namespace) -> QuantizeWeights | None:
    if options.quantize is None:
        for name in ("activations", "block_size", "keep", "inputs", "size"):
            if getattr(options, name):
                given = "input files" if name == "inputs" else f"--{name.replace('_', '-')}"
                raise FusecError(f"{given} can only be used with --quantize")
        return None
    bits, keep = BITS[options.quantize], tuple(options.keep)
    return QuantizeWeights(bits, options.block_size, bool(options.activations), keep)


class _Observer(Evaluator):
    """Evaluates a function, and adds up the squares of each term of the inputs of its layers."""

    def __init__(self) -> None:
        super().__init__({}, widens=False)
        self.squares: dict[Operation, Array] = {}

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if isinstance(op, MatMul) and (layer := layer_of(op)) is not None:
                x = self.values[layer.x].astype(np.float64)
                x = x if layer.weight_position else x.swapaxes(-1, -2)
                with np.errstate(all="ignore"):
                    total = np.square(x).sum(tuple(range(x.ndim - 1)))
                self.squares[op] = self.squares.get(op, 0) + total
            super().run([op])


def _observed(
    function: FuncOp, arrays: Sequence[Array]
) -> tuple[list[Any], dict[Operation, Array]]:
    """Returns the function's results, and the importance of each layer's terms."""
    specs = [spec_of(argument) for argument in function.args]
    copy = concrete_copy(function, bind_sizes(specs, arrays, argument_names(function)))
    results = (observer := _Observer()).run_block(copy.body.block, arrays)
    written = dict(zip(copy.walk(), function.walk(), strict=True))
    importance = {written[op]: squares for op, squares in observer.squares.items()}
    results = [x.copy() for x in results]
    copy.drop_all_references()
    return results, importance


def _difference(before: Array, after: Array) -> str:
    if before.shape != after.shape:
        return f"the shape is {list(after.shape)}, from {list(before.shape)}"
    if before.dtype.kind in "biu":
        return f"{np.count_nonzero(before != after)} of {before.size} elements differ"
    before, after = before.astype(np.float64), after.astype(np.float64)
    is_finite = np.isfinite(before) & np.isfinite(after)
    error = norm_of(after[is_finite] - before[is_finite]) / (norm_of(before[is_finite]) or 1)
    is_same = (before == after) | (np.isnan(before) & np.isnan(after))
    changed = np.count_nonzero(~is_finite & ~is_same)
    return f"{error:.2%}" + f", and {changed} NaN or infinite elements differ" * bool(changed)


def _table(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [title, *(f"  {line}" for line in lines)] if rows else []


def _weight_report(outcomes: Sequence[Outcome]) -> list[str]:
    rows = [(x.name, "x".join(map(str, x.shape)), x.form, f"{x.error:.2%}") for x in outcomes]
    return _table("relative error of each weight:", rows) or ["no weight could be quantised"]


@dataclass(frozen=True)
class Quantization:
    chosen: QuantizeWeights
    inputs: Sequence[Sequence[Array]]
    """The arguments of calls. The first call guides the rounding, and the last shows its error."""
    are_given: bool

    def apply(self, module: ModuleOp) -> list[str]:
        """Quantises a model, and returns the lines of a report."""
        function = entry_function(module)
        try:
            runs = [_observed(function, arrays) for arrays in self.inputs]
        except FusecError as error:
            if self.are_given:
                raise
            advice = f"the outputs were not compared, as random inputs fail, so give some: {error}"
            return [*_weight_report(self.chosen.quantize(module, {})), advice]
        outcomes = self.chosen.quantize(module, runs[0][1])
        differences = map(_difference, runs[-1][0], _observed(function, self.inputs[-1])[0])
        rows = list(zip(map(printable, result_names(function)), differences, strict=True))
        title = (
            f"relative error of each output, on {'given' if self.are_given else 'random'} inputs:"
        )
        return [*_weight_report(outcomes), *_table(title, rows)]
