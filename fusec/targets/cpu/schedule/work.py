"""Counts the operations of a loop nest, which the cost model turns into a time."""

from collections.abc import Iterable

from xdsl.ir import Operation

from fusec.dialects import loop
from fusec.dialects.graph.elementwise import DIVISION_COST, TRANSCENDENTAL_COST
from fusec.dialects.index import Index, product
from fusec.targets.cpu.schedule.contraction import Contraction

ACCESS_COST = 3
"""The operations that a load or a store counts as."""
_CHEAP_MATH = {"absf", "ceil", "copysign", "floor", "fma", "roundeven", "trunc"}


def op_cost(op: Operation) -> int:
    dialect, name = op.name.split(".")
    if name in ("divf", "sqrt"):
        return DIVISION_COST
    if (dialect == "math" and name not in _CHEAP_MATH) or name.startswith(("div", "rem")):
        return TRANSCENDENTAL_COST
    if name in ("constant", "prefetch"):
        return 0
    return ACCESS_COST if isinstance(op, loop.Access) else 1


def body_cost(nest: loop.Nest) -> int:
    if Contraction.of(nest):
        return 1  # A contraction's loads are shared by the micro-kernel's accumulators.
    return sum(map(op_cost, nest.body.ops))


def _work(nest: loop.Nest) -> Index:
    contraction = Contraction.of(nest)
    return contraction.work if contraction else product(nest.extents.values()) * body_cost(nest)


def estimate_work(nests: Iterable[loop.Nest]) -> Index:
    return sum(map(_work, nests))
