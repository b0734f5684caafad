"""The functions of `scipy.special` that are written in Python. SciPy itself is never imported."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from fusec.dialects.dtypes import F64
from fusec.frontends.numpy.operands import as_array, as_tensor, common_type, deliver


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """Keeps the greatest term out of the sum, so that a result near 0 stays accurate."""
    dtype = common_type(a, 1.0 if b is None else b)
    dtype = dtype if dtype.is_float else F64
    x: Any = np.atleast_1d(deliver(as_tensor(a, dtype).widen(), None))
    weights = deliver(as_tensor(1 if b is None else b, dtype).widen(), None)
    if b is not None:
        x = np.where(weights == 0, -np.inf, x)
    greatest = x.max(axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(greatest), greatest, 0)
    is_top = x == shift
    top = np.where(is_top, weights, 0).sum(axis, keepdims=True)
    rest = np.where(is_top, 0, weights * np.exp(x - shift)).sum(axis, keepdims=True)
    if b is None:
        logarithm = np.log1p(top - 1 + rest)
    else:
        total = abs(top + rest) if return_sign else top + rest
        logarithm = np.where((top == 1) & (rest > -1), np.log1p(rest), np.log(total))
    sign = np.where(as_array(x.size) == 0, -1, np.sign(top + rest))
    results = [
        (y if keepdims else y.squeeze(axis)).astype(dtype.numpy)[()]
        for y in (logarithm + shift, sign)
    ]
    return tuple(results) if return_sign else results[0]


def softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp((x := as_array(x)) - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    greatest = (x := as_array(x)).max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(greatest), greatest, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


_MODELS = {each.__name__: each for each in (logsumexp, softmax, log_softmax)}


def scipy_model(function: FunctionType) -> Callable[..., Any] | None:
    """Returns the traced version of one of SciPy's functions, if there is one."""
    is_scipys = str(function.__globals__.get("__name__")).startswith("scipy.special.")
    return _MODELS.get(function.__name__) if is_scipys else None
