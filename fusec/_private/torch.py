"""What fusec needs of torch's tensors, ops and autograd engine beyond their public API."""

import ctypes
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "tree_leaves"]

_TENSOR_WORDS = 26
"""The most words in a TensorImpl, as its header asserts."""
_RESIZABLE_BYTE, _ALLOCATOR_WORD = 57, 9
"""Where a StorageImpl says whether it can be resized, and what allocates its next memory."""

_guards: Any = torch._C._dynamo.guards
empty_strided_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_strided_cpu = _guards._empty_strided_cpu
"""`torch.empty_strided` without the dispatcher, in half the time."""
profiler_range: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast
"""`record_function` in a twentieth of the time."""
encoder_layer_forward = torch._transformer_encoder_layer_fwd
"""What `nn.TransformerEncoderLayer` calls in inference."""
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""The number of changes in place that autograd has counted. An inference tensor has none."""


def bits_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Returns a tensor's memory as integers, unseen by any mode.

    `Tensor.numpy` would forbid resizing the tensor from then on.
    """
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    with _disable_current_modes():
        return np.from_dlpack(tensor.detach().view(kinds[tensor.element_size()]))


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def _storage_fields(storage: torch.UntypedStorage) -> tuple[ctypes.c_uint8, ctypes.c_uint64]:
    address = storage._cdata
    flag = ctypes.c_uint8.from_address(address + _RESIZABLE_BYTE)
    return flag, ctypes.c_uint64.from_address(address + 8 * _ALLOCATOR_WORD)


@cache
def resizing() -> Callable[[torch.Tensor], None] | None:
    """Returns a function that lets a new tensor on foreign memory be resized.

    A resize then moves it to torch's own memory, and drops the foreign. The result is None if
    storages are laid out otherwise.
    """
    own = empty_strided_cpu((1,), (1,), torch.uint8)
    with _disable_current_modes():  # This may run as a graph is traced.
        foreign = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    found = [[x.value for x in _storage_fields(each.untyped_storage())] for each in (own, foreign)]
    if not (allocator := found[0][1]) or found != [[1, allocator], [0, 0]]:
        return None

    def allow_resizing(tensor: torch.Tensor) -> None:
        is_resizable, next_allocator = _storage_fields(tensor.untyped_storage())
        next_allocator.value, is_resizable.value = allocator, 1

    return allow_resizing


def extension_path() -> str:
    """Returns the path of torch's extension module, which links its OpenMP runtime."""
    return str(torch._C.__file__)


class CudaFunctions(NamedTuple):
    """Only a build for CUDA has these. Each public counterpart takes as long as a launch."""

    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
    """It makes a plain tensor on the current device."""


def cuda_functions() -> CudaFunctions:
    return CudaFunctions(
        torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, _guards._empty_strided_cuda
    )


def unusual_keys() -> tuple[int, int] | None:
    """Returns where a tensor's dispatch keys lie, and those that give its memory another meaning.

    The place is a word of the TensorImpl, whose address follows the header of the Python object.
    The result is None if tensors are laid out otherwise.
    """
    sample, keys = torch._C.TensorBase.__new__(torch.Tensor), torch._C.DispatchKey
    if ctypes.c_int64.from_address(id(sample) + object.__basicsize__).value != sample._cdata:
        return None
    words = (ctypes.c_uint64 * _TENSOR_WORDS).from_address(sample._cdata)
    own = torch._C._dispatch_keys(sample)
    unusual = keys.Negative, keys.Conjugate, keys.ZeroTensor, keys.Python
    mask = sum(torch._C.DispatchKeySet(key).raw_repr() for key in unusual)
    return next(((n, mask) for n, word in enumerate(words) if word == own.raw_repr()), None)


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Returns whether torch multiplies the type in AMX's tiles on this processor."""
    if dtype is torch.bfloat16:
        return bool(torch.cpu._is_amx_tile_supported())
    return dtype is torch.float16 and bool(torch.cpu._is_amx_fp16_supported())


def schema_of_op(op: object) -> Any:
    """Returns the schema of an op's overload, or None for any other callable."""
    return getattr(op, "_schema", None)


def forget_dispatch(op: Any) -> None:
    """Makes an op look its Python kernels up again, after they have been changed."""
    op._dispatch_cache.clear()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor stands for zeros, and has no memory that holds them."""
    return tensor._is_zerotensor()


def is_fake_mode_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_forward_mode_active() -> bool:
    """Returns whether tensors may carry the tangents of forward-mode differentiation."""
    return forward_ad._current_level >= 0


def running_autograd_node() -> Any:
    """Returns the node whose backward function or hook is running, if there is one."""
    return torch._C._current_autograd_node()


def packed_saved_tensors(context: Any) -> tuple[Any, ...]:
    """Returns what an `autograd.Function` saved, as objects that each `unpack` by themselves."""
    return tuple(context._raw_saved_tensors)


def gradient_hooks(leaf: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Returns the live table of the hooks that `register_hook` added."""
    return leaf._backward_hooks or {}


def accumulation_hooks(leaf: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Returns the live table of the hooks that `register_post_accumulate_grad_hook` added."""
    return leaf._post_accumulate_grad_hooks or {}
