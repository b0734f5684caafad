"""Fourier transforms."""

from fusec.dialects.graph import fourier
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, taken
from fusec.dialects.graph.windows import Windows
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops.registry import axis_of, converts

LONGEST_TRANSFORM = 4096


def _transformed(c: Context, x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    if length > LONGEST_TRANSFORM:
        raise Unsupported(f"unsupported ops: transforms of more than {LONGEST_TRANSFORM} points")
    return fourier.transformed(x, length, inverse, onesided, c.sizes, c.constant)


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
    (hop,) = c.indices(step)
    if isinstance(hop, int):
        frames = x.apply(Windows, axes=(1,), size=(size,), step=(hop,), dilation=(1,))
    else:
        c.require(hop - 1, "the step between frames must be at least 1")
        starts = c.iota(c.sizes.named((x.shape[1] - size) // hop + 1)) * hop
        frames = moved(taken(x, 1, starts.along(0, 2) + c.iota(size)), 2, 3)
    if window is not None:
        frames, window = c.aligned(frames, window)
        frames = frames.widen() * window.widen()
    return _transformed(c, moved(frames, 3, 2), size, False, bool(onesided)).cast(x.dtype)
