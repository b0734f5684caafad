"""Decompositions for the ops where torch's own depart from its CPU kernels at NaN or at zero.

In those of `TAIL_DIFFERS`, the kernel's vector loop and its scalar tail disagree with each other.
These follow the vector loop, which does all of a large tensor but its last few elements.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, where

from fusec._private.aot_autograd import DispatchKey, pw_cast_for_opmath
from fusec._private.torch import forget_dispatch
from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.upsampling import python_kernels
from fusec.frontends.torch.values import example

LONGEST_STEP = 64
"""The most elements that a step of torch's vector loop takes."""
SMALLEST_WITH_TAIL = 1 << 12


def has_notable_tail(x: Tensor) -> bool:
    """Returns whether a tensor is small and has a scalar tail.

    It is then left to torch's kernel, which costs next to nothing.
    """
    count = example(x.numel())
    return count < SMALLEST_WITH_TAIL and count % LONGEST_STEP != 0


def _elu_backward(
    dy: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    floor = alpha * scale
    slope = x + floor if is_result else floor * (x * input_scale).exp()
    return where(x > 0, dy * scale, dy * input_scale * slope)


def _hardswish_backward(dy: Tensor, x: Tensor) -> Tensor:
    return where(x <= -3, 0, where(x >= 3, dy, dy * (x / 3 + 0.5)))


def _hardtanh_backward(dy: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return where((x > low) & (x < high), dy, 0)


def _softshrink(x: Tensor, width: float = 0.5) -> Tensor:
    return where(x.abs() <= width, 0, where(x > 0, x - width, x + width))


def _shrink_backward(dy: Tensor, x: Tensor, width: float) -> Tensor:
    return where(x.abs() > width, dy, 0)


def _smooth_l1_loss_backward(
    dy: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    error = x - target
    slope = where(error >= beta, 1, where(error <= -beta, -1, error / beta))
    return slope * dy / (error.numel() if reduction == 1 else 1)


TAIL_DIFFERS: dict[Any, Callable[..., Any]] = {
    aten.elu_backward.default: _elu_backward,
    aten.hardswish_backward.default: _hardswish_backward,
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.softshrink.default: _softshrink,
    aten.softshrink_backward.default: _shrink_backward,
    aten.hardshrink_backward.default: _shrink_backward,
}
_ALL = {**TAIL_DIFFERS, aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward}
DECOMPOSITIONS = {op: pw_cast_for_opmath(each) for op, each in _ALL.items()}


@contextmanager
def eager_derivatives() -> Iterator[None]:
    """Makes tracing use eager's derivatives for the shrinks and upsampling, which it decomposes."""
    shrinks = (
        (op.default, DispatchKey.Autograd, None) for op in (aten.hardshrink, aten.softshrink)
    )
    with ExitStack() as stack:
        for op, key, kernel in (*shrinks, *python_kernels()):
            stack.callback(forget_dispatch, op)
            stack.enter_context(patch.dict(op.py_kernels))
            op.py_kernels.pop(key, None)
            op.py_kernels.update({key: kernel} if kernel else {})
            forget_dispatch(op)
        yield
