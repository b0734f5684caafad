"""The arrays that a command runs a graph on: read from files, or drawn at random."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from fusec.dialects.control import LOOPS, inner_blocks
from fusec.dialects.dtypes import BF16, Array, as_complex
from fusec.dialects.errors import FusecError, printable
from fusec.dialects.function import argument_names
from fusec.dialects.index import evaluate, names
from fusec.dialects.limits import MAX_ELEMENTS
from fusec.dialects.ports import argument_specs
from fusec.dialects.tensors import Spec, pairs_spec

DEFAULT_ELEMENTS = 1 << 20
"""The rough limit on an argument's elements, which sets the symbolic sizes that are not given."""
DEFAULT_STEPS = 1 << 10
"""The rough limit on the steps of loops over such sizes, which `--check` runs one by one."""
SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK\x03\x04", b"PK\x05\x06")
"""The first bytes of a .npy file, a .npz file and an empty .npz file."""


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            # NumPy takes any other file for a pickle, and advises loading it unsafely.
            if not file.peek().startswith(SIGNATURES):
                raise ValueError("it is in another format; write it with numpy.save")
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:  # An entry that is no array comes as bytes.
                return {name: x for name, x in loaded.items() if isinstance(x, np.ndarray)}
    except Exception as error:  # Damage raises a dozen kinds, from zipfile, zlib and ast.
        raise FusecError(f"cannot be read as a .npy or .npz file: {error}", str(path)) from None


def _native(array: Array) -> Array:
    """Returns the array in native byte order.

    NumPy's files keep bfloat16 as two raw bytes, which get their type back.
    """
    if array.dtype == "V2":
        return array.view(BF16.numpy)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_inputs(function: FuncOp, paths: Sequence[Path]) -> list[Array]:
    """Returns the files' arrays in order, but an .npz entry goes to the argument of its name."""
    positions = {printable(name): i for i, name in enumerate(argument_names(function))}
    named: dict[int, Array] = {}
    unnamed: list[Array] = []
    for path in paths:
        loaded = _load(path)
        for name, array in loaded.items() if isinstance(loaded, dict) else [("arr_0", loaded)]:
            if (name := printable(name)) in positions:
                if named.setdefault(positions[name], array) is not array:
                    raise FusecError(f"'{name}' is given twice", str(path))
            elif name.startswith("arr_"):
                unnamed.append(array)
            else:
                raise FusecError(
                    f"'{name}' is not one of the arguments: {', '.join(positions)}", str(path)
                )
    if len(named) + len(unnamed) != len(function.args):
        given = len(named) + len(unnamed)
        raise FusecError(f"takes {len(function.args)} arguments, got {given}", function.location)
    arrays = [named[i] if i in named else unnamed.pop(0) for i in range(len(function.args))]
    return list(map(_native, arrays))


def _loop_depth(block: Block) -> int:
    depths = (isinstance(op, LOOPS) + _loop_depth(x) for op in block.ops for x in inner_blocks(op))
    return max(depths, default=0)


def choose_sizes(function: FuncOp, given: Mapping[str, int]) -> dict[str, int]:
    specs = argument_specs(function)
    symbols = sorted({name for spec in specs for size in spec.shape for name in names(size)})
    for name in sorted(given.keys() - set(symbols)):
        raise FusecError(
            f"there is no size '{name}' (there are: {', '.join(symbols) or 'none'})", "--size"
        )
    depth = _loop_depth(function.body.block)
    # Odd sizes exercise the tails of vector loops.
    for default in (1_000_003, 100_003, 10_007, 1009, 101, 33, 5):
        sizes = dict.fromkeys(symbols, default) | dict(given)
        open_specs = [spec for spec in specs if names(spec.size) - given.keys()]
        elements = sum(evaluate(spec.size, sizes) for spec in open_specs)
        if elements <= DEFAULT_ELEMENTS * 4 and default**depth <= DEFAULT_STEPS * 4:
            break
    return sizes


def _random(spec: Spec, sizes: Mapping[str, int], generator: np.random.Generator) -> Array:
    shape = tuple(evaluate(size, sizes) for size in spec.shape)
    if min(shape, default=0) < 0:
        raise FusecError(f"{spec} would have the shape {list(shape)}", "--size")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise FusecError(f"{spec} would be past the limit of 2^47 elements", "--size")
    if spec.dtype.is_complex:
        return as_complex(_random(pairs_spec(spec), sizes, generator))
    if spec.dtype.is_float:
        return np.asarray(generator.standard_normal(shape), spec.dtype.numpy)
    # 0 and 1 are valid as indices into nearly any table.
    return np.asarray(generator.integers(2, size=shape), spec.dtype.numpy)


def random_inputs(function: FuncOp, sizes: Mapping[str, int], seed: int) -> list[Array]:
    generator = np.random.default_rng(seed)
    return [_random(spec, sizes, generator) for spec in argument_specs(function)]
