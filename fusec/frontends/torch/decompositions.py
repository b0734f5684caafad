"""The ops that are traced as simpler ones, all of which fusec has."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fusec._private.aot_autograd import decomposition_table, get_decompositions
from fusec._private.torch import schema_of_op
from fusec.frontends.torch import kinks, layers
from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.scalars import has_unfit_number

_TORCHS_OWN = """
addcdiv addcmul addr aminmax binary_cross_entropy_backward binary_cross_entropy_with_logits celu
count_nonzero deg2rad dot elu floor_divide frac glu glu_backward hardshrink hardsigmoid
hardsigmoid_backward hardswish heaviside huber_loss huber_loss_backward isneginf isposinf leaky_relu
leaky_relu_backward lerp log_sigmoid_backward logaddexp logit logit_backward masked_fill mish
mish_backward mse_loss mse_loss_backward mv nan_to_num nansum new_full
new_ones new_zeros norm _prelu_kernel _prelu_kernel_backward rad2deg roll rsub select_backward sgn
sigmoid_backward silu_backward slice_backward smooth_l1_loss softplus softplus_backward stack std
std_mean tanh_backward threshold xlogy _fused_rms_norm _fused_rms_norm_backward pixel_shuffle
pixel_unshuffle channel_shuffle new_empty new_empty_strided
"""
_FOR_EACH = """
abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum mul neg pow
reciprocal rsqrt sigmoid sign sqrt sub zero
"""
_REFUSING_BOOLS = {aten.addcmul, aten.rsub, aten.threshold}
_ON_NUMBERS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _for_each(name: str, *arguments: Any, **options: Any) -> Any:
    """Decomposes a `_foreach` op into the same op on each tensor of its lists."""
    count = max(len(each) for each in arguments if isinstance(each, list | tuple))
    rows = [[x[i] if isinstance(x, list | tuple) else x for x in arguments] for i in range(count)]
    if name in ("addcdiv", "addcmul"):
        if isinstance(arguments[-1], torch.Tensor):
            return NotImplemented
        return [getattr(aten, name)(*row[:3], value=(*row, 1)[3]) for row in rows]
    return [getattr(aten, _ON_NUMBERS.get(name, name))(*row, **options) for row in rows]


def _norm_of_each(tensors: Any, ord: Any = 2, dtype: Any = None) -> Any:
    return [aten.linalg_vector_norm(x, ord, dtype=dtype) for x in tensors]


def _convolution_backward(dy: torch.Tensor, *arguments: Any) -> Any:
    """Decomposes the op into one for each gradient, since the faster place for each may differ."""
    *shared, wanted = arguments
    if not dy.is_cpu or (sum(wanted) == 1 and not wanted[2]):
        return NotImplemented
    alone = partial(aten.convolution_backward, dy, *shared)
    return (
        alone([True, False, False])[0] if wanted[0] else None,
        alone([False, True, False])[1] if wanted[1] else None,
        dy.sum([0, *range(2, dy.ndim)]) if wanted[2] else None,
    )


def _must_stay_whole(op: Any, arguments: Any, options: Any) -> bool:
    """Returns whether only torch's kernel for the op gives eager's result or error."""
    if op is aten.masked_fill.Tensor:  # The kernel checks its value as it would a Python number.
        return bool(arguments[0].dtype != arguments[2].dtype)
    if op in kinks.TAIL_DIFFERS and arguments[0].is_cpu and kinks.has_notable_tail(arguments[0]):
        return True
    if op.overloadpacket in _REFUSING_BOOLS and arguments[0].dtype is torch.bool:
        return True
    if op is aten.addcdiv.default and not any(x.is_floating_point() for x in arguments[1:3]):
        return True
    return has_unfit_number(op, arguments, options)


def _if_fusible(op: Any, decomposition: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Applies a decomposition, unless the op will run in torch, where it is faster whole."""
    is_foreign = any(
        isinstance(x, torch.Tensor) and (x.is_complex() or x.layout is not torch.strided)
        for x in arguments
    )
    if is_foreign or _must_stay_whole(op, arguments, options):
        return NotImplemented
    if op in kinks.TAIL_DIFFERS and not arguments[0].is_cpu:
        decomposition = decomposition_table.get(op, decomposition)
    return decomposition(*arguments, **options)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    own = get_decompositions([getattr(aten, name) for name in _TORCHS_OWN.split()])
    own |= kinks.DECOMPOSITIONS | layers.DECOMPOSITIONS
    table: dict[Any, Callable[..., Any]] = {
        op: partial(_if_fusible, op, each) for op, each in own.items()
    }
    for name in _FOR_EACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not schema_of_op(op := getattr(packet, overload)).is_mutable:
                table[op] = partial(_for_each, name)
    table[aten._foreach_norm.Scalar] = _norm_of_each
    table[aten.convolution_backward.default] = _convolution_backward
    return table
