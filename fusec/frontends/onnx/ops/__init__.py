"""A converter for each ONNX op, other than those that are imported from the standard's bodies."""

from fusec.frontends.onnx.ops import (  # noqa: F401  Each registers its own.
    control,
    elementwise,
    indexing,
    linear,
    microsoft,
    norms,
    quantization,
    recurrent,
    reductions,
    resampling,
    shapes,
    softmax,
    sources,
    spectra,
    windowed,
)
from fusec.frontends.onnx.ops.registry import CONVERTERS

__all__ = ["CONVERTERS"]
