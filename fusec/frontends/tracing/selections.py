"""`x[mask]`, for the uses that need no array of its length, which only the values decide.

It stands for the whole array together with the mask. Elementwise ops apply to the whole, and a
reduction or an assignment then keeps to the mask.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from xdsl.ir import Operation, SSAValue

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.frames import caller_location

UNKNOWN_LENGTH = (
    "a boolean mask selects a number of elements that is not known yet; "
    "sum or average them, assign them under the same mask, or use np.where"
)
_SUMMARIES = (np.sum, np.prod, np.any, np.all, np.mean, np.var, np.std)


def _same_value(left: SSAValue, right: SSAValue) -> bool:
    """Whether both are computed in the same way from the same arguments."""
    pending, seen = [(left, right)], set()
    while pending:
        if (pair := pending.pop()) in seen or pair[0] is pair[1]:
            continue
        seen.add(pair)
        a, b = (value.owner for value in pair)
        if not isinstance(a, Operation) or not isinstance(b, Operation) or len(a.results) > 1:
            return False
        forms = [(op.name, op.properties, op.result_types, len(op.operands)) for op in (a, b)]
        if forms[0] != forms[1]:
            return False
        pending += zip(a.operands, b.operands, strict=True)
    return True


def under_mask(value: Any, mask: Tensor) -> Any:
    """The whole array behind a selection with this mask, or else a scalar as it is."""
    if type(value) is Selection and _same_value(value.mask.value, mask.value):
        return value.whole
    if type(value) is Selection or np.ndim(value) != 0:
        raise FusecError(UNKNOWN_LENGTH)
    return value


class Selection(NDArrayOperatorsMixin):
    ndim = 1

    def __init__(self, whole: TracedArray, mask: Tensor) -> None:
        self.whole = whole
        self.mask = mask
        self.location = caller_location()

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.whole.dtype

    def astype(self, dtype: Any) -> Selection:
        return Selection(self.whole.astype(dtype), self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", (None,))[0]
        if (
            method != "__call__"
            or ufunc.signature
            or kwargs
            or (out is not None and out is not self)
        ):
            raise FusecError(UNKNOWN_LENGTH)
        operands = [under_mask(value, self.mask) for value in inputs]
        whole = ufunc(*operands, out=None if out is None else self.whole)
        return Selection(whole, self.mask) if out is None else self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (function, len(args)) in ((np.clip, 3), (np.where, 3)) and not kwargs:
            operands = (x if x is None else under_mask(x, self.mask) for x in args)
            return Selection(function(*operands), self.mask)
        if function not in _SUMMARIES or len(args) > 1 or kwargs:
            raise FusecError(UNKNOWN_LENGTH)
        return self._summary(function)

    def _summary(self, function: Any) -> Any:
        mask: Any = TracedArray.new(self.mask)
        if function not in (np.var, np.std):
            return function(self.whole, where=mask)
        variance = np.square(self.whole - self.whole.mean(where=mask)).mean(where=mask)
        return variance if function is np.var else np.sqrt(variance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(np, name, None) not in (*_SUMMARIES, np.clip):
            raise FusecError(UNKNOWN_LENGTH)
        return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise FusecError(UNKNOWN_LENGTH)

    __array__ = __len__ = __bool__ = __getitem__ = __setitem__ = _refuse
