"""Special functions of statistics. They are elementwise ops on floats."""

import math
from collections.abc import Callable

import numpy as np

from fusec.dialects.graph.elementwise import FLOATS, TRANSCENDENTAL_COST, Ufunc
from fusec.dialects.lanewise import Special


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _ndtr(x: float) -> float:
    return math.erfc(-x * math.sqrt(0.5)) / 2


def _log_ndtr(x: float) -> float:
    if not x < -30:
        return math.log1p(-_ndtr(-x)) if x > 0 else math.log(_ndtr(x))
    series = 1.0  # The asymptotic series, where the function itself would soon underflow.
    for odd in range(19, 0, -2):
        series = 1 - odd / (x * x) * series
    return math.log(series / math.sqrt(math.tau)) - math.log(-x) - x / 2 * x


def _special(name: str, reference: Callable[[float], float], cost: int, text: str) -> type[Ufunc]:
    members = {
        "name": f"graph.{name}",
        "__module__": __name__,
        "__doc__": text,
        "function": np.frompyfunc(reference, 1, 1),
        "formula": lambda x: x.apply(Special.name, function=name),
        "kinds": FLOATS,
        "cost": cost * TRANSCENDENTAL_COST,
        "is_predicate": False,
    }
    return type(name.title().replace("_", ""), (Ufunc,), members)


Erfc = _special("erfc", math.erfc, 2, "C's `erfc`.")
Lgamma = _special("lgamma", _lgamma, 3, "C's `lgamma`.")
Ndtr = _special("ndtr", _ndtr, 2, "The standard normal distribution function.")
LogNdtr = _special("log_ndtr", _log_ndtr, 4, "The logarithm of `graph.ndtr`, without underflow.")
OPS = (Erfc, Lgamma, Ndtr, LogNdtr)
