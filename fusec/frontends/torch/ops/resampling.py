"""`F.interpolate` and its gradient."""

from functools import partial
from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Indices
from fusec.dialects.nn.separable import (
    LONGEST_AXIS,
    Interpolation,
    interpolate,
    interpolate_gradient,
)
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.upsampling import MODES
from fusec.frontends.torch.values import shape_of, value_of


def _filters(mode: str, old: Indices, new: Indices, *options: Any) -> list[Interpolation]:
    count = len(old) - 2
    align_corners = len(options) > count and bool(options[0])
    scales = [scale if scale and scale > 0 else None for scale in options[-count:]]
    filters = [
        Interpolation(before, after, mode, align_corners, scale)
        for before, after, scale in zip(old[2:], new[2:], scales, strict=True)
    ]
    for each in filters:
        # Some of torch's kernels then ignore the scale, and others do not.
        ratios = (1, 2) if mode == "nearest" else (1,) * (mode == "cubic" and not align_corners)
        is_vague = any(each.new == n * each.old and each.scale not in (None, n) for n in ratios)
        require(not is_vague, "its scale does not match its sizes")
    return filters


def _upsample(mode: str, site: Site, x: Tensor, size: Any, *options: Any) -> Tensor:
    filters = _filters(mode, x.shape, site.spec.shape, *options)
    require(x.dtype.is_float or filters[0].is_nearest, "it interpolates integers")
    return interpolate(x if filters[0].is_nearest else x.widen(), filters)


def _gradient(mode: str, site: Site, dy: Tensor, size: Any, shape: Any, *options: Any) -> Tensor:
    filters = _filters(mode, site.spec.shape, dy.shape, *options)
    lengths = shape_of(value_of(site.node.all_input_nodes[0]))[2:]
    require(max(lengths) <= LONGEST_AXIS, "float32 cannot tell its coordinates apart")
    return interpolate_gradient(dy.widen(), filters)


for _name, _mode in MODES.items():
    converts(_name)(partial(_upsample, _mode))
    converts(f"{_name}_backward")(partial(_gradient, _mode))
