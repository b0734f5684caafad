"""Scales weights, or refuses if that would change more than their rounding."""

import numpy as np

from fusec.dialects.dtypes import F16, Array, DType
from fusec.transforms.patterns import Refusal

SUBNORMAL_SHARE = 1 / 16
"""f16's range is so narrow that a few weights of any real layer lie below it."""


def _least_normal(dtype: DType) -> float:
    return float(np.finfo(F16.numpy if dtype is F16 else dtype.working.numpy).tiny)


def check_scale(scale: Array, dtype: DType) -> None:
    with np.errstate(all="ignore"):
        size = np.abs(scale.astype(dtype.working.numpy))
    if not np.isfinite(size).all():
        raise Refusal("a scale is infinite or NaN")
    if (size < _least_normal(dtype.working)).any():
        raise Refusal("a scale is zero or subnormal")


def scaled(weight: Array, scale: Array, dtype: DType) -> Array:
    """16-bit weights are multiplied in f32, and rounded once."""
    working = dtype.working.numpy
    with np.errstate(all="ignore"):
        wide = weight.astype(working, copy=False) * scale.astype(working)
        result: Array = wide.astype(dtype.numpy, copy=False)
        size = np.abs(result.astype(working, copy=False))
        if not size.max() < np.inf and (np.isinf(size) & np.isfinite(weight)).any():
            raise Refusal(f"a scaled weight would overflow {dtype}")
        if not size.min() >= _least_normal(dtype):
            _check_underflow((size < _least_normal(dtype)) & (weight != 0), size, scale, dtype)
    return result


def _check_underflow(is_tiny: Array, size: Array, scale: Array, dtype: DType) -> None:
    """A weight that became 0 would make NaN of an infinite x. A subnormal one has lost digits."""
    if not is_tiny.any():
        return
    within_channel = tuple(axis for axis, length in enumerate(scale.shape) if length == 1)
    is_bearable = dtype is F16 and is_tiny.mean(within_channel).max() <= SUBNORMAL_SHARE
    if not is_bearable or not size[is_tiny].all():
        raise Refusal(f"a scaled weight would underflow {dtype}")


def rounded_bias(bias: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        result = bias.astype(dtype.working.numpy).astype(dtype.numpy)
    if not np.isfinite(result).all():
        raise Refusal("the bias would be infinite or NaN")
    return result
