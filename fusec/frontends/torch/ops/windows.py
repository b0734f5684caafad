"""Sliding windows, and their sums."""

from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import Index, Indices, product
from fusec.dialects.nn.columns import columns_to_image, image_to_columns
from fusec.dialects.nn.windowed import Axis, per_axis
from fusec.frontends.torch.ops.registry import Site, converts, require


@converts("unfold")
def unfold(site: Site, x: Tensor, axis: int, size: Index, step: Index) -> Tensor:
    require(x.rank and isinstance(step, int), "its operand has rank 0, or its step may change")
    return x.apply(Windows, axes=(axis % x.rank,), size=(size,), step=(step,), dilation=(1,))


@converts("unfold_backward")
def unfold_backward(site: Site, dy: Tensor, shape: Indices, axis: int, *window: Any) -> Tensor:
    require(shape and all(isinstance(n, int) for n in window), "its windows may change")
    axis %= len(shape)
    others = (*shape[:axis], *shape[axis + 1 :])
    along = Axis(shape[axis], window[0], window[1], 1, 0, 0)
    rows = columns_to_image(moved(dy, axis, dy.rank - 1), (1, product(others)), [along])
    return moved(rows.reshape((*others, shape[axis])), len(others), axis)


def _axes(image: Indices, *geometry: Any) -> list[Axis]:
    require(len(image) == 4, "it has no batch")
    size, dilation, padding, stride = (per_axis(each, 2) for each in geometry)
    return list(map(Axis, image[2:], size, stride, dilation, padding, padding))


@converts("im2col")
def im2col(site: Site, x: Tensor, *geometry: Any) -> Tensor:
    return image_to_columns(x, _axes(x.shape, *geometry)).reshape(site.spec.shape)


@converts("col2im")
def col2im(site: Site, x: Tensor, extent: Indices, *geometry: Any) -> Tensor:
    require(x.dtype.is_float, "its elements are not floats")
    return columns_to_image(x, site.spec.shape[:2], _axes(site.spec.shape, *geometry))
