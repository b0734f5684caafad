"""`x[mask]`, whose length only the values decide.

At first it is *lazy*, and stands for the whole array together with the mask. Elementwise ops apply
to the whole, and a reduction or an assignment then keeps to the mask. Any other use has the
function traced again, with the selections from that place in the source *compacted* to arrays.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.compaction import count_true
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.limits import MAX_ELEMENTS
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid, only_where
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.frames import caller_location
from fusec.frontends.numpy.masks import compressed, same_value, true_positions
from fusec.frontends.numpy.operands import as_array, as_axes, as_tensor, rank_of
from fusec.frontends.numpy.trace import active_trace, current_trace

COMPACTED = "compacted"
"""The strategy for a place whose selections cannot be lazy."""
_EXTREMES = (np.max, np.amax, np.min, np.amin)
_SUMMARIES = (np.sum, np.prod, np.any, np.all, np.mean, np.var, np.std, *_EXTREMES)
_WITHIN_ROWS = (*_SUMMARIES, np.argmax, np.argmin, np.linalg.norm)


def adds_axis(entry: Any) -> bool:
    """Returns whether a basic index, other than an ellipsis, has an axis in the result."""
    return entry is None or type(entry) is slice


class Selection(NDArrayOperatorsMixin):
    """The tracer for `x[mask]`.

    The mask's axes are those of `whole` that come before its last `after`.
    NumPy's array would have one axis in their place, of a length that is not known.
    """

    def __init__(
        self, whole: TracedArray, mask: Tensor, after: int, sites: Iterable[Hashable] = ()
    ) -> None:
        self.whole = whole
        self._mask = TracedArray.new(mask)  # Unlike a value, an array outlasts a graph break.
        self.after = after
        self.sites = {*sites} or {(Selection, caller_location())}
        """The places in the source that made it."""

    @property
    def is_lazy(self) -> bool:
        trace = current_trace()
        return not trace.is_reusable or self.sites.isdisjoint(trace.shapes.strategies)

    def compaction(self, *others: Any) -> BaseException:
        """Returns the exception that has this selection compacted, and any among the others."""
        if not (trace := current_trace()).is_reusable:
            return FusecError("a boolean mask selects a number of elements that is not known yet")
        sites = self.sites.union(*(x.sites for x in others if type(x) is Selection))
        trace.shapes.strategies.update(dict.fromkeys(sites, COMPACTED))
        return trace.shapes.revise(sites.pop(), COMPACTED)

    def _flat(self) -> Tensor:
        """Returns the whole, with one axis in place of the mask's."""
        x, first = self.whole.tensor, self._ragged_axis
        return x.reshape((*x.shape[:first], self.mask.spec.size, *x.shape[x.rank - self.after :]))

    def compacted(self) -> TracedArray:
        return TracedArray.new(compressed(self._flat(), self._ragged_axis, self.mask))

    def places(self) -> Indexed:
        """Returns the selected places, for an assignment."""
        return Indexed(self._flat(), {self._ragged_axis: true_positions(self.mask)})

    @property
    def shape(self) -> tuple[Any, ...]:
        whole, count = self.whole.shape, Converted(count_true(self.mask), int, (0, MAX_ELEMENTS))
        return (*whole[: self._ragged_axis], count, *whole[len(whole) - self.after :])

    @property
    def size(self) -> Any:
        first, *others = self.shape
        return math.prod(others, start=first)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the real thing."""
        return np.ndarray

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

    def fits(self, value: Any) -> bool:
        """Returns whether an operand has the same mask, or one element for all that it selects."""
        if type(value) is Selection:
            return value.after == self.after and same_value(value.mask.value, self.mask.value)
        if value is None or (axis := rank_of(value) - 1 - self.after) < 0:
            return True
        return as_tensor(value).shape[axis] == 1

    def spread(self, value: Any) -> Any:
        """Returns an operand of the selection, shaped to broadcast against the whole array."""
        if not self.fits(value):
            raise self.compaction(value)
        if type(value) is Selection:
            return value.whole
        if value is None or (axis := rank_of(value) - 1 - self.after) < 0:
            return value
        return as_array(value)[(*[slice(None)] * axis, 0, *[None] * self.mask.rank)]

    def _with(self, whole: TracedArray, after: int | None = None) -> Selection:
        return Selection(whole, self.mask, self.after if after is None else after, self.sites)

    def astype(self, dtype: Any) -> Selection:
        return self._with(self.whole.astype(dtype))

    def conjugate(self) -> Selection:
        return self._with(self.whole.conjugate())

    conj = conjugate
    real = property(lambda self: self._with(self.whole.real), lambda self, _: self._refuse())
    imag = property(lambda self: self._with(self.whole.imag), lambda self, _: self._refuse())

    def __getitem__(self, key: Any) -> Selection:
        """Indexes by slices, integers and new axes. The axis of unknown length must stay whole."""
        entries = list(key) if type(key) is tuple else [key]
        if not all(
            x is Ellipsis or adds_axis(x) or type(x) is int or issubclass(type(x), np.integer)
            for x in entries
        ):
            raise self.compaction(*entries)
        dots = next((n for n, x in enumerate(entries) if x is Ellipsis), len(entries))
        missing = self.ndim - sum(x is not None and x is not Ellipsis for x in entries)
        entries[dots : dots + 1] = [slice(None)] * missing
        at = [n for n, x in enumerate(entries) if x is not None][self._ragged_axis]
        if entries[at] != slice(None):
            raise self.compaction()
        before, after = entries[:at], entries[at + 1 :]
        whole = self.whole[(*before, *[slice(None)] * self.mask.rank, *after)]
        return self._with(whole, sum(map(adds_axis, after)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", (None,))[0]
        if method != "__call__" or kwargs or (out is not None and out is not self):
            raise self.compaction(*inputs)
        if ufunc.signature:
            is_rows_by_matrix = ufunc is np.matmul and inputs[0] is self and self.after and not out
            if not is_rows_by_matrix or type(inputs[1]) is Selection or np.ndim(inputs[1]) > 2:
                raise self.compaction()
            return self._with(self.whole @ inputs[1], self.after + np.ndim(inputs[1]) - 2)
        operands = list(map(self.spread, inputs))
        with only_where(self.condition):
            whole = ufunc(*operands, out=None if out is None else self.whole)
        return self._with(whole) if out is None else self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (function, len(args)) in ((np.clip, 3), (np.where, 3)) and not kwargs:
            return self._with(function(*map(self.spread, args)))
        if function not in _WITHIN_ROWS or not args or args[0] is not self:
            raise self.compaction()
        _, *given = inspect.signature(function).bind(*args, **kwargs).arguments.items()
        if not (options := dict(given)).keys() <= {"axis", "keepdims", "dtype", "ddof", "ord"}:
            raise self.compaction()
        axes, ragged = as_axes(options.pop("axis", None), self.ndim), self._ragged_axis
        own = [axis + (self.mask.rank - 1) * (axis > ragged) for axis in axes if axis != ragged]
        keeps = options.get("keepdims", False)
        if ragged not in axes:
            whole = function(self.whole, axis=own[0] if len(own) == 1 else tuple(own), **options)
            return self._with(whole, self.after - sum(a > ragged and not keeps for a in axes))
        if function not in _SUMMARIES or (keeps and self.mask.rank != 1):
            raise self.compaction()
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
            raise self.compaction()
        return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)

    def __repr__(self) -> str:
        return "<traced value>" if active_trace() is None else str(self._refuse())

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self.compaction()

    __array__ = __len__ = __bool__ = __iter__ = __setitem__ = __index__ = _refuse
    __float__ = __int__ = __complex__ = __format__ = __copy__ = __deepcopy__ = _refuse
