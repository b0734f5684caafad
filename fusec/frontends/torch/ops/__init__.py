"""Converters from aten's ops to graph ops."""

from fusec.frontends.torch.ops import (  # noqa: F401
    attention,
    control,
    convolutions,
    elementwise,
    indexing,
    losses,
    movement,
    norms,
    pools,
    products,
    reductions,
    resampling,
    sources,
    strided,
    windows,
)
