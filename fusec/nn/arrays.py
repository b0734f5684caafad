"""Selecting, summing and ordering."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.graph.composites import AddN
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.selection import TopK
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.nn import checks
from fusec.dialects.nn import labels as labelled
from fusec.frontends.numpy.ops import fix_length


def barrier(x: Any) -> Array:
    """Returns a copy of `x` that is stored in memory: nothing is fused across it."""
    return apply(Barrier, x)


def float_status(x: Any) -> Array:
    """Returns float32 `[1]` if any element is NaN or infinite, else `[0]`."""
    return apply(checks.FloatStatus, x)


def after(x: Any, *others: Any) -> Array:
    """Returns `x`, which is not read until the others have been computed.

    Those are never dropped.
    """
    return apply(After, x, *others)


def add_n(arrays: Sequence[Any]) -> Array:
    """Returns the sum of the arrays, from left to right. 16-bit floats are rounded only once."""
    return apply(AddN, *arrays)


def one_hot(
    labels: Any, depth: int, on: Any = 1, off: Any = 0, axis: int = -1, dtype: Any = np.float32
) -> Array:
    """Returns a new axis of `depth` classes: `on` at the label, else `off`.

    It fuses into its readers.
    """
    values = (np.full_like(labels, value, dtype, shape=()) for value in (on, off))
    params = {"depth": operator.index(depth), "axis": operator.index(axis)}
    return apply(labelled.OneHot, labels, *values, **params)


def segment_sum(x: Any, labels: Any, segments: int) -> Array:
    """Returns, for each segment, the sum of the parts of `x` that have its label.

    Labels may be in any order.
    """
    for axis in range(np.ndim(labels), np.ndim(x)):
        fix_length(x, axis)
    return apply(labelled.SegmentSum, x, labels, segments=operator.index(segments))


def top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """Returns `(values, indices)`, best first. Ties go to the first, and NaN is the greatest."""
    fix_length(x, axis)
    return apply(TopK, x, k=operator.index(k), axis=operator.index(axis), largest=bool(largest))
