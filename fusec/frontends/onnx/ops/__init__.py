"""A converter for each ONNX op, other than those that are imported from the standard's bodies."""

from fusec.frontends.onnx.ops import (  # noqa: F401  Each registers its own.
    attention,
    blocks,
    control,
    elementwise,
    grouped_attention,
    indexing,
    legacy,
    linear,
    microsoft,
    norms,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    softmax,
    sources,
    spectra,
    transformers,
    windowed,
)
from fusec.frontends.onnx.ops.registry import CONVERTERS, converter_for

__all__ = ["CONVERTERS", "converter_for"]
