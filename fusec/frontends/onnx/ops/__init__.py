"""A converter for each ONNX op, other than those that are imported from the standard's bodies."""

from fusec.frontends.onnx.ops import (
    control,
    elementwise,
    indexing,
    linear,
    norms,
    quantization,
    reductions,
    shapes,
    sources,
    windowed,
)
from fusec.frontends.onnx.ops.registry import CONVERTERS

__all__ = [
    "CONVERTERS",
    "control",
    "elementwise",
    "indexing",
    "linear",
    "norms",
    "quantization",
    "reductions",
    "shapes",
    "sources",
    "windowed",
]
