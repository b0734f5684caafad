"""Gives a new array the layout that NumPy would, which decides whether reshaping it makes a view.

Each of NumPy's functions has its own rule, so NumPy is asked, about small arrays laid out alike.
It is asked in the same way whether a call that cannot be traced is one that it refuses too.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.trace import current_trace

_LONGEST_AXIS = 3
_LARGEST_COUNT = 64
"""The limit on integer arguments, such as repeats and widths. No axis has a larger number."""
_HIGHEST_RANK = 10


def _arrays_in(value: Any) -> Iterator[TracedArray]:
    if type(value) is TracedArray:
        yield value
    elif type(value) in (list, tuple):
        for part in value:
            yield from _arrays_in(part)


def order_of(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _shape(x: TracedArray) -> list[int]:
    return [*map(current_trace().shapes.example, x.tensor.shape)]


def _is_plain(x: TracedArray) -> bool:
    strides = [
        abs(step) for step, size in zip(x.element_strides, _shape(x), strict=True) if size > 1
    ]
    return 0 not in strides and strides == sorted(strides, reverse=True)


def memory_order(x: TracedArray) -> list[int]:
    """Returns the axes as they would lie in memory, slowest first."""
    is_row_major = x.ndim < 2 or _is_plain(x) or 0 in x.element_strides
    return list(range(x.ndim)) if is_row_major else order_of(x.element_strides)


def _small_array(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """Returns a small array with the real one's order of axes, and any gaps and repeats."""
    order, span, has_gaps = order_of(strides), 1, False
    for axis in (axis for axis in reversed(order) if shape[axis] > 1):
        has_gaps, span = has_gaps or strides[axis] != span, span * shape[axis]
    small = [min(size, _LONGEST_AXIS) for size in shape]
    held = np.ones([small[axis] + has_gaps for axis in order], dtype).transpose(np.argsort(order))
    kept: Any = (slice(size if step else 1) for size, step in zip(small, strides, strict=True))
    return np.broadcast_to(held[tuple(kept)], small)


def _small_key(key: Any) -> Any:
    """Returns an index with the same kinds of entries, but in range for a small array."""
    if type(key) is tuple:
        return tuple(map(_small_key, key))
    if key is None or key is Ellipsis or type(key) is slice:
        return slice(None) if type(key) is slice else key
    return np.zeros_like(_small(key if type(key) is TracedArray else np.asarray(_small(key))), int)


def _small(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_small, value))
    if type(value) is TracedArray:
        return _small_array(_shape(value), value.element_strides, value.dtype)
    if type(value) is np.ndarray:
        return _small_array(value.shape, [n // value.itemsize for n in value.strides], value.dtype)
    if callable(value) and not isinstance(value, type):
        raise TypeError("the user's own function must not be called again")
    if type(value) is Converted:
        return value.kind(1)
    value = value.example if type(value) is Number else value
    return min(value, _LARGEST_COUNT) if type(value) is int else value


def _on_small(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    return partial(function, *_small(tuple(args)), **{k: _small(x) for k, x in kwargs.items()})


def numpys_type_error(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> TypeError | None:
    """Returns the TypeError that NumPy raises for arguments of these types, if there is one."""
    with suppress(Exception), np.errstate(all="ignore"):
        call = _on_small(function, args, kwargs)
        try:
            call()
        except TypeError as error:
            return error
    return None


def lay_out(
    result: Any,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Returns the function's result with the layout that NumPy would give it.

    From row-major operands, only indexing gives another layout.
    """
    if type(result) is not TracedArray:
        return result
    operands = list(_arrays_in([*args, *kwargs.values()]))
    if result.storage in [x.storage for x in operands] or not 1 < result.ndim <= _HIGHEST_RANK:
        return result
    if function is operator.getitem or not all(map(_is_plain, operands)):
        # Small operands do not suit every call. The result then stays as it was guessed.
        with suppress(Exception), np.errstate(all="ignore"):
            if function is operator.getitem:
                real = _small(args[0])[_small_key(args[1])]
            else:
                real = _on_small(function, args, kwargs)()
            if real.ndim == result.ndim:
                return TracedArray.ordered(result.tensor, order_of(real.strides))
    return result
