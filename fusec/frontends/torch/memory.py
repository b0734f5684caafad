"""Allocates a part's results.

Those that only compiled code and autograd see lie in fusec's recycled memory. The caller's are
torch's own, since a tensor on foreign memory cannot be resized.
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fusec.dialects.dtypes import BF16, DType
from fusec.frontends.torch.values import TORCH_DTYPES
from fusec.runtime import recycling

SMALLEST_KEPT = 1 << 22
"""The C library soon reuses smaller blocks itself."""

_kept: dict[int, torch.UntypedStorage] = {}
"""The storage of the caller's recent results. Popping one claims it for this thread."""
_lent_since_sweep: set[int] = set()


def _sweep() -> None:
    for key in set(_kept) - _lent_since_sweep:
        _kept.pop(key, None)
    _lent_since_sweep.clear()


recycling.sweeps.append(_sweep)


def _new_storage(size: int) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def _references(storage: torch.UntypedStorage) -> tuple[int, int]:
    return sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)


def _storage(size: int) -> torch.UntypedStorage:
    """An earlier result's, if nothing else refers to it. Failing that, idle ones are freed."""
    storage: torch.UntypedStorage | None = _new_storage(0)
    assert storage is not None
    when_idle, idle = _references(storage), []
    for key in reversed([*_kept]):
        if (storage := _kept.pop(key, None)) is None:
            continue
        if _references(storage) == when_idle:
            if storage.nbytes() == size and storage.resizable() and not storage.is_shared():
                return storage
            idle.append(key)
        _kept[key] = storage
    for key in idle:
        _kept.pop(key, None)
    recycling.start_sweeper()
    return _new_storage(size)


def _lend(size: int, dtype: torch.dtype, *layout: tuple[int, ...]) -> torch.Tensor:
    storage = _storage(size)
    _kept[id(storage)] = storage
    _lent_since_sweep.add(id(storage))
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, *layout)


def allocator(
    shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], is_the_callers: bool
) -> Callable[[], torch.Tensor]:
    size, kind = math.prod(shape) * dtype.numpy.itemsize, TORCH_DTYPES[dtype]
    if size < (SMALLEST_KEPT if is_the_callers else recycling.SMALLEST_RECYCLED):
        return partial(torch.empty_strided, shape, strides, dtype=kind, device="cpu")
    if is_the_callers:
        return partial(_lend, size, kind, shape, strides)
    stored = np.dtype(np.int16) if dtype is BF16 else dtype.numpy
    new = recycling.allocator(shape, stored, tuple(step * stored.itemsize for step in strides))
    if dtype is BF16:
        return lambda: torch.from_numpy(new()).view(kind).detach()
    return lambda: torch.from_numpy(new())
