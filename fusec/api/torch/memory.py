"""Allocates a part's results.

Those that only compiled code reads lie in fusec's recycled memory. The caller's results and
gradients are torch's own, since a tensor on foreign memory cannot be resized.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fusec.dialects.dtypes import BF16, DType
from fusec.frontends.torch.values import TORCH_DTYPES
from fusec.runtime.cpu import recycling

SMALLEST_ON_HUGE_PAGES = 1 << 22
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


Shape = tuple[int, ...]


def _own(new: Callable[..., torch.Tensor], shape: Shape, strides: Shape, size: int) -> torch.Tensor:
    """Returns a tensor in torch's own memory.

    A large one gets huge pages, as touching fresh small ones costs more than most kernels do.
    """
    tensor = new(shape, strides)
    if size >= SMALLEST_ON_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def _recycled(dtype: DType, shape: Shape, strides: Shape, size: int) -> torch.Tensor:
    stored = np.dtype(np.int16) if dtype is BF16 else dtype.numpy
    steps = [step * stored.itemsize for step in strides]
    tensor = torch.from_numpy(np.ndarray(shape, stored, recycling.lease(size), 0, steps))
    return tensor.view(TORCH_DTYPES[dtype]).detach() if dtype is BF16 else tensor


def allocators(
    dtype: DType, is_the_callers: bool
) -> tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]:
    """Returns the functions that make a small result and a large one."""
    small = partial(torch.empty_strided, dtype=TORCH_DTYPES[dtype], device=torch.device("cpu"))
    return small, partial(_own, small) if is_the_callers else partial(_recycled, dtype)
