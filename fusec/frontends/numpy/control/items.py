"""Items of constant tables, at positions that only a run gives."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.containers import contents
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.conversions import LARGEST_INTEGER, Converted
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import as_array
from fusec.frontends.numpy.positions import is_unknown_integer
from fusec.frontends.numpy.python_arithmetic import bounds_of

LONGEST_TABLE = 256


def leaves(value: Any, depth: int = 4) -> list[Any]:
    if type(value) not in (tuple, list, slice) or not depth:
        return [value]
    parts = (value.start, value.stop, value.step) if type(value) is slice else value
    return [leaf for part in parts for leaf in leaves(part, depth - 1)]


def _of_array(array: Array, key: Any) -> Any:
    array.flags.writeable = False  # A view of the copy would miss a write, so that must fail.
    return np.broadcast_to(as_array(array), array.shape)[key]


def _of_sequence(sequence: Any, key: Any) -> Any:
    items = [*contents(sequence)]
    kinds = {each.__class__ if type(each) in (int, float, Number) else None for each in items}
    if kinds not in ({int}, {float}):
        return sequence[key]
    ends = [end for each in items if kinds == {int} for end in bounds_of(each)] or [0]
    if max(map(abs, ends)) > LARGEST_INTEGER:
        return sequence[key]
    return Converted(as_array(items)[key].tensor, items[0].__class__, (min(ends), max(ends)))


def getter_for(table: Any, key: Any) -> Callable[[Any, Any], Any]:
    """Returns the function that gives `table[key]`.

    A real array that the function has made, or a list of numbers, would need the key's value.
    """
    if not any(type(x) in (TracedArray, Converted) for x in leaves(key)):
        return operator.getitem
    if (kind := watcher_of(table).kind if is_proxy(table) else type(table)) in (list, tuple):
        is_table = is_unknown_integer(key) and len(table) <= LONGEST_TABLE
        return _of_sequence if is_table else operator.getitem
    return _of_array if kind is np.ndarray and not is_proxy(table) else operator.getitem
