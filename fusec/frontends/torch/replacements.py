"""Replaces calls in Dynamo's graph that autograd would take apart in a way that hinders fusion."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from fusec._private.aot_autograd import FunctionalTensor
from fusec._private.torch import encoder_layer_forward
from fusec.frontends.torch import layers, recurrent


def _instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """torch's own merges the batch with the channels, which no channels-last image allows."""
    weights = [each for each in (weight, bias) if each is not None]
    is_tracked = not use_input_stats or running_mean is not None or running_var is not None
    is_unusual = len(weights) == 1 or any(each.dtype != x.dtype for each in weights)
    is_narrow = x.element_size() < 4 or torch.is_autocast_enabled("cpu")
    if is_tracked or is_unusual or is_narrow or x.numel() == 0:
        return NotImplemented
    return F.group_norm(x.contiguous(), x.shape[1], weight, bias, eps)


def _encoder_layer(*arguments: Any) -> Any:
    """Autocast reaches the products inside torch's op in eager, but not when it is traced."""
    return layers.encoder_layer(*arguments) if torch.is_autocast_enabled("cpu") else NotImplemented


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.instance_norm: _instance_norm,
    encoder_layer_forward: _encoder_layer,
    **recurrent.REPLACEMENTS,
}
"""Each takes the function's arguments, and gives `NotImplemented` for those that it leaves."""


def _is_plain(x: object) -> bool:
    """Returns whether x is a traced tensor of floats on the CPU."""
    return type(x) is FunctionalTensor and x.is_floating_point() and x.is_cpu


def _replaced(function: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **named: Any) -> Any:
        if arguments and _is_plain(arguments[0]):
            result = _REPLACEMENTS[function](*arguments, **named)
            if result is not NotImplemented:
                return result
        return function(*arguments, **named)

    return call


def replace_calls(module: GraphModule) -> None:
    for function in _REPLACEMENTS:
        for node in module.graph.find_nodes(op="call_function", target=function):
            node.target = _replaced(function)
