"""The ways of combining many elements into one, shared by reductions and scans."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusec.dialects.dtypes import DType, Number
from fusec.dialects.scalar import Scalar


@dataclass(frozen=True)
class Reducer:
    name: str
    ufunc: np.ufunc
    identity: Callable[[DType], Number]
    combine: Callable[[Scalar, Scalar], Scalar]
    """The combining function, which takes the accumulator first."""

    def neutral(self, dtype: DType) -> Number:
        """Returns the value that changes no accumulator. A sum's initial 0.0 would change -0.0."""
        return -0.0 if self.ufunc is np.add else self.identity(dtype)


# Testing the new element for NaN keeps the test off the accumulator's critical path.
MAX = Reducer("max", np.maximum, lambda dtype: dtype.limits[0], lambda acc, x: x.maximum(acc))
MIN = Reducer("min", np.minimum, lambda dtype: dtype.limits[1], lambda acc, x: x.minimum(acc))
ADD = Reducer("add", np.add, lambda _: 0, operator.add)
MUL = Reducer("mul", np.multiply, lambda _: 1, operator.mul)
OR = Reducer("or", np.logical_or, lambda _: False, operator.or_)
AND = Reducer("and", np.logical_and, lambda _: True, operator.and_)

BY_NAME = {reducer.name: reducer for reducer in (MAX, MIN, ADD, MUL, OR, AND)}
