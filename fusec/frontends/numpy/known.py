"""Makes a call as the function is traced, if its arguments depend on no array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import as_tensor
from fusec.frontends.numpy.trace import current_trace


def _is_known(value: Any) -> bool:
    """Returns whether the value depends on no array. Unlike `_known`, this specialises nothing."""
    if type(value) in (list, tuple):
        return all(map(_is_known, value))
    if type(value) is TracedArray:
        return current_trace().known_slice(value.tensor.value) is not None
    return type(value) is not Converted


def _known(value: Any, copies: list[tuple[TracedArray, Array]]) -> Any:
    """Returns the value with real arrays and numbers in place of tracers."""
    if type(value) in (list, tuple):
        return type(value)(_known(each, copies) for each in value)
    if type(value) is TracedArray:
        copies.append((value, np.array(value.known_value())))
        return copies[-1][1]
    return value.specialise() if type(value) is Number else value


def call_on_known(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls NumPy on constant operands.

    Raises LookupError if one is not, or if the result is a view, which would not follow writes.
    """
    if not _is_known([*args, *kwargs.values()]):
        raise LookupError
    copies: list[tuple[TracedArray, Array]] = []
    args, kwargs = _known(tuple(args), copies), {k: _known(x, copies) for k, x in kwargs.items()}
    before = [copy.tobytes() for _, copy in copies]
    result = function(*args, **kwargs)
    for (array, copy), former in zip(copies, before, strict=True):
        if copy.tobytes() != former:
            array.overwrite(as_tensor(copy))
    for array, copy in copies:
        if result is copy:
            return array
        for part in result if type(result) in (list, tuple) else [result]:
            if type(part) is np.ndarray and np.may_share_memory(part, copy):
                raise LookupError
    return result
