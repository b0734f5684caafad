"""Scales weights and biases, or refuses if that would change more than their rounding."""

import math

import numpy as np

from fusec.dialects.dtypes import BF16, F16, F32, F64, Array, DType
from fusec.transforms.parameters.layers import MOST_HEADROOM
from fusec.transforms.patterns import Refusal

SUBNORMAL_SHARE = 1 / 16
"""The share of a channel's f16 weights that may be subnormal, as some are in any real layer."""
_HALF_THE_LAST_STEP = {F16: 2.0**4, BF16: 2.0**119, F32: 2.0**103, F64: 2.0**970}
"""Half the gap below the largest number. A smaller bias cannot bring a sum back into range."""
_LARGEST_BF16_HEADROOM = 64
"""The headroom beyond which the error of rounding a weight to 8 bits could itself overflow."""


def _limits(dtype: DType) -> np.finfo[np.floating]:
    """Returns the limits of the type's range. bf16 has the range of f32."""
    return np.finfo(F16.numpy if dtype is F16 else dtype.working.numpy)


def _least_normal(dtype: DType) -> float:
    return float(_limits(dtype).tiny)


def check_scale(scale: Array, dtype: DType) -> None:
    with np.errstate(all="ignore"):
        size = np.abs(scale.astype(dtype.working.numpy))
    if not np.isfinite(size).all():
        raise Refusal("a scale is infinite or NaN")
    if (size < _least_normal(dtype.working)).any():
        raise Refusal("a scale is zero or subnormal")


def headroom_for(scale: Array, earlier: int, dtype: DType) -> int:
    """Returns the headroom of a layer whose result is scaled. f16, summed in f32, needs none."""
    growth = float(np.abs(scale).max()) * earlier
    if dtype is F16 or growth <= 1:
        return 1
    return 1 << (math.ceil(growth) - 1).bit_length()


def scaled(
    weight: Array, scale: Array, dtype: DType, reduction_axes: tuple[int, ...], headroom: int
) -> Array:
    """Returns the scaled weights. 16-bit weights are multiplied in f32, and rounded once."""
    working = dtype.working.numpy
    with np.errstate(all="ignore"):
        wide = weight.astype(working, copy=False) * scale.astype(working)
        result: Array = wide.astype(dtype.numpy, copy=False)
        size = np.abs(result.astype(working, copy=False))
        if not size.max() < np.inf and (np.isinf(size) & np.isfinite(weight)).any():
            raise Refusal(f"a scaled weight would overflow {dtype}")
        if headroom > (limit := _LARGEST_BF16_HEADROOM if dtype is BF16 else MOST_HEADROOM):
            raise Refusal(f"with a scale above {limit}, the layer's sums could overflow {dtype}")
        if not size.min() >= (least := _least_normal(dtype) * headroom):
            _check_underflow((size < least) & (weight != 0), size, scale, dtype)
        # Large inputs multiply these errors, even where the terms themselves cancel.
        if dtype is F16 and np.nansum(np.abs(result - wide), reduction_axes).max() > 0.5:
            raise Refusal(f"the rounding of the scaled weights could overflow {dtype}")
    return result


def _check_underflow(is_tiny: Array, size: Array, scale: Array, dtype: DType) -> None:
    """Refuses if the scaled weights underflow.

    A weight that became 0 would make NaN of an infinite x, and a subnormal one has lost digits.
    """
    if not is_tiny.any():
        return
    within_channel = tuple(axis for axis, length in enumerate(scale.shape) if length == 1)
    is_bearable = dtype is F16 and is_tiny.mean(within_channel).max() <= SUBNORMAL_SHARE
    if not is_bearable or not size[is_tiny].all():
        raise Refusal(f"a scaled weight would underflow {dtype}")


def check_headroom(weight: Array, headroom: int, dtype: DType) -> None:
    """Refuses if a weight would lose digits on being divided by the headroom."""
    if ((np.abs(weight) < _least_normal(dtype) * headroom) & (weight != 0)).any():
        raise Refusal(f"a weight would underflow {dtype} under another layer's headroom")


def rounded_bias(bias: Array, magnitudes: Array, dtype: DType) -> Array:
    """Returns the bias in its type, or refuses if it could overflow.

    `magnitudes` sums the absolute values of the bias's terms, which bounds what rounding moves.
    """
    with np.errstate(all="ignore"):
        result = bias.astype(dtype.working.numpy).astype(dtype.numpy)
    if not np.isfinite(result).all():
        raise Refusal("the bias would be infinite or NaN")
    if magnitudes.max() > _limits(dtype).max:
        raise Refusal(f"a scaled shift would overflow {dtype}")
    return result


def check_added_bias(scale: Array, bias: Array, dtype: DType) -> None:
    """Refuses if the product, which is rounded before a separate bias is added, could overflow."""
    if ((np.abs(scale) > 1) & (np.abs(bias) > _HALF_THE_LAST_STEP[dtype])).any():
        raise Refusal(f"the scaled product could overflow {dtype} before its bias is added")
