"""Tests whether a compiled result agrees with the reference's."""

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, F16, Array

ULPS = 32
"""The tolerance for reordered sums and math functions, after later ops have magnified them."""
ROUGH_ERRORS = 4
NARROW_ULPS = 2
"""The tolerance for 16-bit floats. They are computed in f32, so differ only near a tie."""


def mismatch(actual: Array, expected: Array, rough: Array | None = None) -> str | None:
    """Returns how the arrays differ, or None. Integers, NaNs and infinities must be equal.

    Error is measured against the larger of the element and the tensor's 90th percentile, since a
    sum that cancels has the error of its terms. `rough` is NumPy's result with matrix products in
    their own precision, whose error shows how far the graph magnifies their rounding.
    """
    # The names leave out the byte order, which changes no value.
    if (actual.dtype.name, actual.shape) != (expected.dtype.name, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    dtype = BY_NUMPY_NAME[expected.dtype.name]
    if dtype.is_inexact:
        wide, dtype = np.complex128 if dtype.is_complex else np.float64, dtype.real
        got, wanted = actual.astype(wide), expected.astype(wide)
        tolerance = 2.0 ** (1 - dtype.precision) * (ULPS if dtype.bits >= 32 else NARROW_ULPS)
        sizes = np.abs(wanted[np.isfinite(wanted)])
        smallest = float(np.finfo(np.float16 if dtype is F16 else dtype.working.numpy).tiny)
        typical = max(float(np.percentile(sizes, 90)) if sizes.size else 0, smallest)
        with np.errstate(all="ignore"):
            errors = np.abs(wanted - (expected if rough is None else rough).astype(wide))
            least = max(
                tolerance * typical, ROUGH_ERRORS * errors[np.isfinite(errors)].max(initial=0)
            )
            wrong = ~np.isclose(got, wanted, tolerance, least, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist()) if wrong.ndim else ()
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements, "
        f"first at {list(first)}: {actual[first]} against {expected[first]}"
    )
