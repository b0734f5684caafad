"""Fourier transforms, as products with a table. Complex numbers are pairs along the last axis."""

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, narrowed
from fusec.dialects.graph.windows import Windows
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import axis_of, converts

LONGEST_TRANSFORM = 4096


def _transformed(c: Context, x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Returns the DFT along the last axis but one, which is cut or zero-padded to `length`."""
    if length > LONGEST_TRANSFORM:
        raise Unsupported(f"unsupported ops: transforms of more than {LONGEST_TRANSFORM} points")
    if length < 1 or (parts := c.sizes.fix(x.shape[-1])) not in (1, 2):
        raise FusecError(f"cannot take a transform of {length} points of {x.spec}")
    half = length // 2 + 1
    reads = min(c.sizes.fix(x.shape[-2]), half if onesided and inverse else length)
    writes = half if onesided and not inverse else length
    quarters = 4 * (np.outer(np.arange(reads), np.arange(writes)) % length) / length
    turns = np.exp((0.5j if inverse else -0.5j) * np.pi * quarters)
    turns = np.where(quarters % 1 == 0, turns.round(), turns) / (length if inverse else 1)
    if onesided and inverse:  # A bin stands for its mirror image too.
        turns *= np.where(2 * np.arange(reads) % length == 0, 1, 2)[:, None]
    turns = np.stack([turns, 1j * turns][:parts], 1)
    table = np.stack([turns.real] if onesided and inverse else [turns.real, turns.imag], -1)
    rows = narrowed(x.widen(), x.rank - 2, 0, reads).reshape((*x.shape[:-2], reads * parts))
    matrix = c.constant(table.reshape(reads * parts, -1).astype(rows.dtype.numpy))
    return matmul(c, rows, matrix).reshape((*x.shape[:-2], *table.shape[2:])).cast(x.dtype)


@converts("DFT")
def dft(
    c: Context,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    given = c.number(axis) if isinstance(axis, Tensor) else axis
    along = axis_of(x, (1 if c.opset < 20 else -2) if given is None else given)
    size = c.sizes.fix(x.shape[along])
    count = c.number(length) if length else 2 * (size - 1) if inverse and onesided else size
    y = _transformed(c, moved(x, along, x.rank - 2), count, bool(inverse), bool(onesided))
    return moved(y, x.rank - 2, along)


@converts("STFT")
def stft(
    c: Context,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x
    size = c.number(length) if length else c.sizes.fix(window.shape[0] if window else x.shape[1])
    frames = x.apply(Windows, axes=(1,), size=(size,), step=(c.number(step),), dilation=(1,))
    if window is not None:
        frames, window = c.aligned(frames, window)
        frames = frames.widen() * window.widen()
    return _transformed(c, moved(frames, 3, 2), size, False, bool(onesided)).cast(x.dtype)
