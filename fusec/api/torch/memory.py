"""Allocates a part's results. Large ones lie in fusec's recycled memory.

torch would put them on fresh pages, and touching those costs more than most kernels do.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fusec import recycling
from fusec._private.torch import empty_strided_cpu, resizing
from fusec.dialects.dtypes import BF16, DType
from fusec.frontends.torch.parts import Result
from fusec.frontends.torch.values import TORCH_DTYPES
from fusec.runtime.cpu.translation import ForeignResult

Shape = tuple[int, ...]
NewLarge = Callable[[Shape, Shape, int], torch.Tensor]


def _recycling(dtype: DType, finish: Callable[[torch.Tensor], None] | None) -> NewLarge:
    stored = np.dtype(np.int16) if dtype is BF16 else dtype.numpy
    in_bytes = stored.itemsize.__mul__

    def new(shape: Shape, strides: Shape, size: int) -> torch.Tensor:
        array = np.ndarray(shape, stored, recycling.lease(size), 0, [*map(in_bytes, strides)])
        tensor = torch.from_numpy(array)
        if finish is not None:
            finish(tensor)
        return tensor.view(torch.bfloat16).detach() if dtype is BF16 else tensor

    return new


def _in_torch(dtype: torch.dtype, shape: Shape, strides: Shape, size: int) -> torch.Tensor:
    return empty_strided_cpu(shape, strides, dtype)


def foreign_result(result: Result, dtype: DType) -> ForeignResult:
    """Returns how a result is made. One that the caller gets must be resizable, as in eager."""
    finish = resizing() if result.is_the_callers else None
    large = _recycling(dtype, finish)
    if result.is_the_callers and finish is None:
        large = partial(_in_torch, TORCH_DTYPES[dtype])
    return ForeignResult(result.strides, TORCH_DTYPES[dtype], empty_strided_cpu, large)
