"""The strides from lane to lane that a vector is loaded with as a run of memory."""

from fusec.dialects.function import estimate
from fusec.dialects.index import Expr, Index

LONGEST_SHUFFLED_STEP = 4
_LIKELY_MULTIPLES = (1, -1, 2, -2, 3, 4)


def likely_steps(step: Index | None) -> list[int]:
    """Returns the short strides that a symbolic one may well turn out to be, likeliest first.

    A slice's step has some. The stride between rows, which is estimated to be long, has none.
    """
    if not isinstance(step, Expr):
        return []
    steps = (estimate(step) * multiple for multiple in _LIKELY_MULTIPLES)
    return [each for each in steps if 0 < abs(each) <= LONGEST_SHUFFLED_STEP]


def likeliest_step(step: Index | None) -> Index | None:
    """Returns the first of the `likely_steps`, or else the stride itself."""
    return next(iter(likely_steps(step)), step)
