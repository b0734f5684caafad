"""Traces `F.interpolate` as the ops that eager runs.

torch would trace it as indexing, whose gradient is a scatter.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fusec._private.aot_autograd import (
    DispatchKey,
    suggest_memory_format,
    upsample_compute_output_size,
)
from fusec.dialects.nn.separable import LONGEST_AXIS
from fusec.frontends.torch.nodes import aten

MODES = {
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    **{f"upsample_{name}d": "linear" for name in ("linear1", "bilinear2", "trilinear3")},
    "upsample_bicubic2d": "cubic",
}
_DECOMPOSING = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


def _with_sizes(op: Any, x: torch.Tensor, size: Any, *options: Any) -> Any:
    """Calls the op for a size or for scales. torch's own code for that would fix symbolic sizes."""
    *flags, scales = options
    size = upsample_compute_output_size(x.shape, size, scales)  # type: ignore[no-untyped-call]
    return op(x, size, *flags, *(scales or [None] * len(size)))


def _empty_gradient(dy: torch.Tensor, size: Any, shape: Sequence[int], *_: Any) -> torch.Tensor:
    """Describes a gradient, also for symbolic sizes. It lies in memory as eager's does."""
    for length in size:
        bool(length <= LONGEST_AXIS)  # Dynamo guards this, as the op stays in torch if it fails.
    layout = suggest_memory_format(dy)
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=layout)


def _empty_result(describe: Callable[..., Any], x: torch.Tensor, size: Any, *options: Any) -> Any:
    """Describes a result, also for an empty batch, on which torch's own code fails."""
    if x.numel() == 0:
        return x.new_empty((*x.shape[:2], *size))
    return describe(x, size, *options)


def python_kernels() -> Iterator[tuple[Any, Any, Callable[..., Any] | None]]:
    """Yields an op, a dispatch key and the kernel to trace with, or None for the native one."""
    for name in MODES:
        packet = getattr(aten, name)
        for key in _DECOMPOSING:
            yield packet.default, key, None
            yield packet.vec, key, partial(_with_sizes, packet.default)
        if (describe := packet.default.py_kernels.get(DispatchKey.Meta)) is not None:
            yield packet.default, DispatchKey.Meta, partial(_empty_result, describe)
        yield getattr(aten, f"{name}_backward").default, DispatchKey.Meta, _empty_gradient
