"""Convolutions and their gradients."""

import operator
from typing import Any

from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import guard_int

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.index import maximum
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.nn.convolution_gradients import ConvInputGrad, ConvWeightGrad
from fusec.dialects.nn.windowed import Axis, params_of, per_axis
from fusec.frontends.torch.nodes import convolution_of
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.values import value_of


def fix_windows(graph: Graph) -> None:
    """Has Dynamo guard each window's size, and any groups' channels, which a schedule needs."""
    for convolution in filter(None, map(convolution_of, graph.nodes)):
        for size in value_of(convolution.weight).shape[2 if convolution.groups == 1 else 0 :]:
            guard_int(size)


def _axes(x: Tensor, weight: Tensor, *options: Any) -> list[Axis]:
    *geometry, is_transposed, added = options
    stride, padding, dilation = (per_axis(each, x.rank - 2) for each in geometry)
    after = padding
    if is_transposed:
        added = per_axis(added, x.rank - 2)
        is_valid = all(n < max(steps) for n, *steps in zip(added, stride, dilation, strict=True))
        require(is_valid, "its output padding is too wide")
        after = tuple(map(operator.sub, padding, added))
    return list(map(Axis, x.shape[2:], weight.shape[2:], stride, dilation, padding, after))


@converts("convolution")
def convolution(site: Site, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    (*options, groups), operands = rest, [x, weight] if bias is None else [x, weight, bias]
    kind, params = ConvTranspose if options[3] else Conv, params_of(_axes(x, weight, *options))
    operands = [each.cast(site.spec.dtype) for each in operands]
    return site.builder.op(kind, *operands, groups=groups, **params)


@converts("convolution_backward")
def convolution_backward(
    site: Site, dy: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor | None]:
    _, *options, groups, wanted = rest
    axes, is_transposed = _axes(x, weight, *options), options[3]
    if is_transposed:
        # It is the gradient of a convolution from dy to x. What it appended depends on neither.
        for number, axis in enumerate(axes, 2):
            dy = narrowed(dy, number, 0, dy.shape[number] - maximum(-axis.after, 0))
        axes = [axis._replace(after=maximum(axis.after, 0)) for axis in axes]
    params = {"groups": groups, **params_of(axes)}
    dx = dweight = None
    if wanted[0]:
        operands = (weight,) if is_transposed else (x, weight)
        dx = dy.apply(Conv if is_transposed else ConvInputGrad, *operands, **params)
    if wanted[1]:
        result, image = (x, dy) if is_transposed else (dy, x)
        dweight = result.apply(ConvWeightGrad, image, weight, **params)
    return [dx, dweight, None]
