"""The `--parameters` option, which the commands share."""

import argparse
import zlib
from pathlib import Path

import numpy as np
from xdsl.ir import Operation

from fusec.api import safetensors
from fusec.dialects.dtypes import Array, as_complex
from fusec.dialects.graph.base import concrete
from fusec.dialects.graph.parameters import Origin, Parameter, bind, parameters_in

RANDOM = "random"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parameters",
        metavar="FILE",
        help=f"a .safetensors file with the value of each graph.parameter, or '{RANDOM}'",
    )


def _random(op: Parameter) -> Array:
    """Returns a random value, seeded by the parameter's key.

    Floats are positive, so that any may be a variance or a scale.
    """
    generator = np.random.default_rng(zlib.crc32(op.key.encode(errors="replace")))
    shape, dtype = concrete(op.spec.shape), op.spec.dtype
    if dtype.is_complex:
        return as_complex(generator.uniform(-1, 1, (*shape, 2)).astype(dtype.real.numpy))
    if dtype.is_float:
        return np.asarray(generator.uniform(0.25, 1, shape), dtype.numpy)
    return np.asarray(generator.integers(2, size=shape), dtype.numpy)


def files_of(option: str | None) -> list[Path]:
    return [] if option is None or option == RANDOM else [Path(option)]


def bind_option(root: Operation, option: str | None) -> None:
    if option == RANDOM:
        store = {op.key: _random(op) for op in parameters_in(root) if not op.is_bound}
        bind(root, store, {key: Origin() for key in store})
    for path in files_of(option):
        safetensors.bind_file(root, path)
