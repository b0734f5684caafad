"""Tensors made from numbers."""

from typing import Any

from fusec.dialects.dtypes import F64
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.frontends.torch.ops.registry import Site, converts, require


@converts("scalar_tensor")
def filled(site: Site, value: Operand, *_: Any) -> Tensor:
    require(not site.node.kwargs.get("pin_memory"), "fusec does not pin memory")
    return site.operand(value, site.spec.dtype).broadcast_to(site.spec.shape)


@converts("full", "full_like", "fill.Scalar|Tensor")
def full(site: Site, like: Any, value: Operand, *_: Any) -> Tensor:
    return filled(site, value)


@converts("zeros", "zeros_like", "zero", "empty.memory_format", "empty_like", "empty_strided")
def zeros(site: Site, *_: Any) -> Tensor:
    return filled(site, 0)


@converts("ones", "ones_like")
def ones(site: Site, *_: Any) -> Tensor:
    return filled(site, 1)


@converts("arange.start_step")
def arange(site: Site, start: Operand, end: Operand, step: Operand, *_: Any) -> Tensor:
    positions = site.builder.iota(site.spec.shape[0])
    if site.spec.dtype.is_float:
        return positions.cast(F64) * step + start
    start, end, step = (
        int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (start, end, step)
    )
    require(not any(isinstance(x, float) for x in (start, end, step)), "its bounds are not whole")
    return positions * step + start


@converts("arange.start")
def arange_from(site: Site, start: Operand, end: Operand, *_: Any) -> Tensor:
    return arange(site, start, end, 1)


@converts("arange")
def arange_to(site: Site, end: Operand, *_: Any) -> Tensor:
    return arange(site, 0, end, 1)
