"""What fusec needs of torch's tensors, ops and autograd engine beyond their public API."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "tree_leaves"]


def extension_path() -> str:
    """Returns the path of torch's extension module, which links its OpenMP runtime."""
    return str(torch._C.__file__)


def current_raw_stream(device: int) -> int:
    """Returns the handle of a GPU's current stream. The public way takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def has_float16_instructions() -> bool:
    return bool(torch.cpu._is_amx_fp16_supported())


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
