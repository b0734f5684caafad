"""Convolutions and their gradients."""

from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.convolution_gradients import ConvInputGrad, ConvWeightGrad
from fusec.dialects.nn.windowed import Axis, params_of, per_axis
from fusec.frontends.torch.ops.registry import Site, converts, require


def _params(x: Tensor, weight: Tensor, *options: Any) -> dict[str, Any]:
    *geometry, is_transposed, _, groups = options
    require(not is_transposed, "it is transposed")
    stride, padding, dilation = (per_axis(each, x.rank - 2) for each in geometry)
    axes = list(map(Axis, x.shape[2:], weight.shape[2:], stride, dilation, padding, padding))
    return {"groups": groups, **params_of(axes)}


@converts("convolution")
def convolution(site: Site, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    operands = [x, weight] if bias is None else [x, weight, bias]
    return site.builder.op(Conv, *map(site.operand, operands), **_params(x, weight, *options))


@converts("convolution_backward")
def convolution_backward(
    site: Site, dy: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor | None]:
    _, *options, wanted = rest
    params = _params(x, weight, *options)
    return [
        dy.apply(ConvInputGrad, x, weight, **params) if wanted[0] else None,
        dy.apply(ConvWeightGrad, x, weight, **params) if wanted[1] else None,
        None,
    ]
