"""Allocates a part's results.

Those that only compiled code reads lie in fusec's recycled memory. The caller's results and
gradients are torch's own, since a tensor on foreign memory cannot be resized.
"""

import ctypes
import math
import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fusec.dialects.dtypes import BF16, DType
from fusec.frontends.torch.values import TORCH_DTYPES
from fusec.runtime import recycling

SMALLEST_ON_HUGE_PAGES = 1 << 22
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def _on_huge_pages(new: Callable[[], torch.Tensor], size: int) -> torch.Tensor:
    """Touching fresh pages of the usual size costs more than most kernels do."""
    tensor = new()
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(tensor.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def allocator(
    shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], is_the_callers: bool
) -> Callable[[], torch.Tensor]:
    size, kind = math.prod(shape) * dtype.numpy.itemsize, TORCH_DTYPES[dtype]
    if is_the_callers or size < recycling.SMALLEST_RECYCLED:
        own = partial(torch.empty_strided, shape, strides, dtype=kind, device="cpu")
        is_huge = size >= SMALLEST_ON_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE")
        return partial(_on_huge_pages, own, size) if is_huge else own
    stored = np.dtype(np.int16) if dtype is BF16 else dtype.numpy
    new = recycling.allocator(shape, stored, tuple(step * stored.itemsize for step in strides))
    if dtype is BF16:
        return lambda: torch.from_numpy(new()).view(kind).detach()
    return lambda: torch.from_numpy(new())
