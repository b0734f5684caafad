"""`x[mask]`, for the uses that need no array of its length, which only the values decide.

It stands for the whole array together with the mask. Elementwise ops apply to the whole, and a
reduction or an assignment then keeps to the mask.
"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from xdsl.ir import Operation, SSAValue

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid, only_where
from fusec.frontends.numpy.frames import caller_location
from fusec.frontends.numpy.operands import as_array, as_axes, as_tensor, rank_of

UNKNOWN_LENGTH = (
    "a boolean mask selects a number of elements that is not known yet; "
    "sum or average them, assign them under the same mask, or use np.where"
)
_EXTREMES = (np.max, np.amax, np.min, np.amin)
_SUMMARIES = (np.sum, np.prod, np.any, np.all, np.mean, np.var, np.std, *_EXTREMES)
_WITHIN_ROWS = (*_SUMMARIES, np.argmax, np.argmin, np.linalg.norm)


def _same_value(left: SSAValue, right: SSAValue) -> bool:
    """Returns whether both are computed in the same way from the same arguments."""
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


def adds_axis(entry: Any) -> bool:
    """Returns whether a basic index, other than an ellipsis, has an axis in the result."""
    return entry is None or type(entry) is slice


class Selection(NDArrayOperatorsMixin):
    """The tracer for `x[mask]`.

    The mask's axes are those of `whole` that come before its last `after`.
    NumPy's array would have one axis in their place, of a length that is not known.
    """

    def __init__(self, whole: TracedArray, mask: Tensor, after: int) -> None:
        self.whole = whole
        self._mask = TracedArray.new(mask)  # Unlike a value, an array outlasts a graph break.
        self.after = after
        self.location = caller_location()

    @property
    def mask(self) -> Tensor:
        return self._mask.tensor

    @property
    def ndim(self) -> int:
        return self.whole.ndim - self.mask.rank + 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.whole.dtype

    @property
    def _ragged_axis(self) -> int:
        return self.ndim - 1 - self.after

    @property
    def condition(self) -> Tensor:
        """Returns the mask, shaped to broadcast against the whole."""
        return self.mask.reshape((*self.mask.shape, *[1] * self.after))

    def spread(self, value: Any) -> Any:
        """Returns an operand of the selection, shaped to broadcast against the whole array."""
        if type(value) is Selection:
            if value.after != self.after or not _same_value(value.mask.value, self.mask.value):
                raise FusecError(UNKNOWN_LENGTH)
            return value.whole
        if value is None or (axis := rank_of(value) - 1 - self.after) < 0:
            return value
        if as_array(value).shape[axis] != 1:
            raise FusecError(UNKNOWN_LENGTH)
        return as_array(value)[(*[slice(None)] * axis, 0, *[None] * self.mask.rank)]

    def _with(self, whole: TracedArray, after: int | None = None) -> Selection:
        return Selection(whole, self.mask, self.after if after is None else after)

    def astype(self, dtype: Any) -> Selection:
        return self._with(self.whole.astype(dtype))

    def __getitem__(self, key: Any) -> Selection:
        """Indexes by slices, integers and new axes. The axis of unknown length must stay whole."""
        entries = list(key) if type(key) is tuple else [key]
        if not all(
            x is Ellipsis or adds_axis(x) or isinstance(x, int | np.integer) for x in entries
        ):
            raise FusecError(UNKNOWN_LENGTH)
        dots = next((n for n, x in enumerate(entries) if x is Ellipsis), len(entries))
        missing = self.ndim - sum(x is not None and x is not Ellipsis for x in entries)
        entries[dots : dots + 1] = [slice(None)] * missing
        at = [n for n, x in enumerate(entries) if x is not None][self._ragged_axis]
        if entries[at] != slice(None):
            raise FusecError(UNKNOWN_LENGTH)
        before, after = entries[:at], entries[at + 1 :]
        whole = self.whole[(*before, *[slice(None)] * self.mask.rank, *after)]
        return self._with(whole, sum(map(adds_axis, after)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", (None,))[0]
        if method != "__call__" or kwargs or (out is not None and out is not self):
            raise FusecError(UNKNOWN_LENGTH)
        if ufunc.signature:
            is_rows_by_matrix = ufunc is np.matmul and inputs[0] is self and self.after and not out
            if not is_rows_by_matrix or type(inputs[1]) is Selection or np.ndim(inputs[1]) > 2:
                raise FusecError(UNKNOWN_LENGTH)
            return self._with(self.whole @ inputs[1], self.after + np.ndim(inputs[1]) - 2)
        operands = list(map(self.spread, inputs))
        with only_where(self.condition):
            whole = ufunc(*operands, out=None if out is None else self.whole)
        return self._with(whole) if out is None else self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (function, len(args)) in ((np.clip, 3), (np.where, 3)) and not kwargs:
            return self._with(function(*map(self.spread, args)))
        if function not in _WITHIN_ROWS or not args or args[0] is not self:
            raise FusecError(UNKNOWN_LENGTH)
        _, *given = inspect.signature(function).bind(*args, **kwargs).arguments.items()
        if not (options := dict(given)).keys() <= {"axis", "keepdims", "dtype", "ddof", "ord"}:
            raise FusecError(UNKNOWN_LENGTH)
        axes, ragged = as_axes(options.pop("axis", None), self.ndim), self._ragged_axis
        own = [axis + (self.mask.rank - 1) * (axis > ragged) for axis in axes if axis != ragged]
        keeps = options.get("keepdims", False)
        if ragged not in axes:
            whole = function(self.whole, axis=own[0] if len(own) == 1 else tuple(own), **options)
            return self._with(whole, self.after - sum(a > ragged and not keeps for a in axes))
        if function not in _SUMMARIES or (keeps and self.mask.rank != 1):
            raise FusecError(UNKNOWN_LENGTH)
        return self._summary(function, (*own, *range(ragged, ragged + self.mask.rank)), options)

    def _summary(self, function: Any, axes: tuple[int, ...], options: dict[str, Any]) -> Any:
        mask: Any = TracedArray.new(self.condition)
        if function in _EXTREMES:
            forbid(
                as_tensor(~mask.any()), ValueError, "an empty selection has no maximum or minimum"
            )
            options["initial"] = self.whole.tensor.dtype.limits[function in (np.min, np.amin)]
        return function(self.whole, axis=axes, where=mask, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(np, name, None) not in (*_WITHIN_ROWS, np.clip):
            raise FusecError(UNKNOWN_LENGTH)
        return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise FusecError(UNKNOWN_LENGTH)

    __array__ = __len__ = __bool__ = __iter__ = __setitem__ = _refuse
