"""NumPy's functions that work element by element, but are not ufuncs."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BF16, BOOL, F32
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.frontends.numpy import operands
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import only_where
from fusec.frontends.numpy.masks import nonzero
from fusec.frontends.numpy.operands import (
    aligned,
    as_array,
    as_mask,
    as_tensor,
    common_type,
    deliver,
    type_witness,
    weak_type,
    without_leading_ones,
)
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.trace import dtype_of


@implements(np.where)
def where(condition: Any, *branches: Any) -> Any:
    if len(branches) != 2:
        if branches:
            raise FusecValueError("np.where takes both branches or neither")
        return nonzero(condition)
    dtype = common_type(*branches)
    chosen = select(*aligned(as_tensor(condition, BOOL), *(as_tensor(x, dtype) for x in branches)))
    like = [x for x in (condition, *branches) if type(x) is TracedArray]
    return TracedArray.new(chosen, like, scalar=False)


@implements(np.select)
def select_first(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise FusecValueError("np.select needs one choice for each condition, and at least one")
    if any(as_tensor(condition).dtype is not BOOL for condition in condlist):
        raise FusecTypeError("the conditions of np.select must hold booleans")
    result = deliver(as_tensor(default, common_type(*choicelist, default)), None)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Any:
    if dtype is not None:
        clipped = clip(
            as_array(a).astype(dtype, casting="same_kind"), a_min, a_max, min=min, max=max
        )
        return deliver(as_tensor(clipped, dtype_of(dtype)), out, [a], broadcasts=True)
    limits = {
        ew.Maximum: min if a_min is None else a_min,
        ew.Minimum: max if a_max is None else a_max,
    }
    dtype = common_type(as_array(a), *(limit for limit in limits.values() if limit is not None))
    if dtype is BF16 and all(limit is not None for limit in limits.values()):
        dtype = F32  # ml_dtypes has a maximum and a minimum, but no clip.
    x = as_tensor(a, dtype)
    for op_class, limit in limits.items():
        if weak_type(limit) is int and dtype.is_integer:
            is_idle = (
                limit <= dtype.limits[0] if op_class is ew.Maximum else limit >= dtype.limits[1]
            )
            limit = None if is_idle else limit
        if limit is not None:
            bound, x = aligned(as_tensor(limit, dtype), x)
            x = bound.apply(op_class, x)
    return deliver(x, out, [a], broadcasts=True)


def _each_part(function: Callable[..., Any], z: Any, *args: Any) -> Tensor:
    parts = (function(deliver(part, None), *args) for part in Parts.of(as_tensor(z)))
    return Parts(*map(as_tensor, parts)).joined()


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0, out: Any = None) -> Any:
    x, scale = as_array(a), 10.0 ** abs(operator.index(decimals))
    if x.tensor.dtype.is_integer and decimals >= 0:
        return deliver(x.tensor, out, [x])
    if x.tensor.dtype.is_complex:
        return deliver(_each_part(round_, x, decimals), out, [x])
    if decimals == 0:
        return np.rint(x, out=out)
    rounded = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return deliver(as_tensor(rounded, x.tensor.dtype), out, [x])


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    value, out = as_tensor(x), None if copy else x
    if value.dtype.is_complex:
        return deliver(_each_part(nan_to_num, x, True, nan, posinf, neginf), out, [x])
    if not value.dtype.is_float:
        return deliver(value, out, [x])
    largest = float(np.finfo(value.dtype.numpy).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    cases = {value.apply(ew.IsNan): nan, value.equals(math.inf): high, value.equals(-math.inf): low}
    for condition, replacement in cases.items():
        value = select(condition, as_tensor(replacement, value.dtype), value)
    return deliver(value, out, [x])


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    value = as_tensor(src, common_type(dst, src) if weak_type(src) else None)
    old = as_tensor(dst)
    value = without_leading_ones(value, old.rank)
    if where is not True and np.can_cast(value.dtype.numpy, old.dtype.numpy, casting):
        value = select(*aligned(as_mask(where), value.cast(old.dtype), old))
    deliver(value, dst, casting=casting, broadcasts=True)


@implements(np.result_type)
def result_type(*values: Any) -> Any:
    return np.result_type(*(type_witness(x) if operands.is_traced(x) else x for x in values))


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> bool:
    return np.result_type(type_witness(x)).kind == "c"


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    if np.size(values) != 1 and np.shape(values) != np.shape(a):
        raise FusecError("np.putmask needs one value, or an array of the same shape")
    if np.size(mask) != np.size(a):
        raise FusecValueError("the mask and the array must have the same size")
    if not isinstance(values, np.ndarray):
        values = deliver(as_tensor(values, as_tensor(a).dtype), None)
    copyto(a, values, "safe", as_array(mask).astype(bool).reshape(np.shape(a)))


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    x, conditions = as_array(x), as_array(condlist).astype(bool)
    is_single = conditions.ndim == 0 or (conditions.ndim == 1 and x.ndim != 0)
    is_listed = isinstance(condlist, list | tuple)
    given = [conditions] if is_single else condlist if is_listed else conditions
    masks = [as_array(each).astype(bool) for each in given]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), 0))
    if len(funclist) != len(masks):
        raise FusecValueError("np.piecewise needs a piece for each condition, and at most one more")
    y = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        with only_where(as_tensor(mask.any())):  # NumPy does not call a piece that is not used.
            y[mask] = piece(x[mask], *args, **kwargs) if callable(piece) else piece
    return y


@implements(np.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return np.all(np.isclose(*args, **kwargs))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and np.all(as_array(a1) == as_array(a2))
