"""Fourier transforms, as products with a table. Complex numbers are pairs along the last axis."""

from collections.abc import Callable

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.graph.products import matmul
from fusec.dialects.solver import Solver


def transformed(
    x: Tensor,
    length: int,
    inverse: bool,
    onesided: bool,
    sizes: Solver,
    constant: Callable[[Array], Tensor],
) -> Tensor:
    """Returns the DFT along the last axis but one, which is cut or zero-padded to `length`.

    `constant` makes a tensor of the table.
    """
    if length < 1 or (parts := sizes.fix(x.shape[-1])) not in (1, 2):
        raise FusecError(f"cannot take a transform of {length} points of {x.spec}")
    half = length // 2 + 1
    reads = min(sizes.fix(x.shape[-2]), half if onesided and inverse else length)
    writes = half if onesided and not inverse else length
    quarters = 4 * (np.outer(np.arange(reads), np.arange(writes)) % length) / length
    turns = np.exp((0.5j if inverse else -0.5j) * np.pi * quarters)
    turns = np.where(quarters % 1 == 0, turns.round(), turns) / (length if inverse else 1)
    if onesided and inverse:  # A bin stands for its mirror image too.
        turns *= np.where(2 * np.arange(reads) % length == 0, 1, 2)[:, None]
    turns = np.stack([turns, 1j * turns][:parts], 1)
    table = np.stack([turns.real] if onesided and inverse else [turns.real, turns.imag], -1)
    rows = narrowed(x.widen(), x.rank - 2, 0, reads).reshape((*x.shape[:-2], reads * parts))
    matrix = constant(table.reshape(reads * parts, -1).astype(rows.dtype.numpy))
    return matmul(rows, matrix, sizes).reshape((*x.shape[:-2], *table.shape[2:])).cast(x.dtype)
