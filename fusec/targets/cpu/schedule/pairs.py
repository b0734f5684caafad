"""Products of 8-bit integers, two to a lane. Processors do those at twice the rate of floats."""

from xdsl.ir import SSAValue

from fusec.dialects.dtypes import I32
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.tensors import spec_of

LIMIT = 1 << 15


def _bound(value: SSAValue, depth: int = 3) -> int:
    """Returns a bound on the magnitude. A quantised operand is widened, less its zero point."""
    op = beneath_views(value).owner
    if isinstance(op, ew.Cast) and not (narrow := op.operand_specs[0].dtype).is_float:
        return 1 << narrow.bits
    if isinstance(op, (ew.Add, ew.Sub)) and depth:
        return sum(_bound(operand, depth - 1) for operand in op.operands)
    if isinstance(op, Fill) and isinstance(op.value, int):
        return abs(op.value)
    if isinstance(op, Data) and getattr(op, "is_bound", True) and (values := op.evaluate()).size:
        return max(int(values.max()), -int(values.min()))
    return LIMIT


def can_pair(op: Contract) -> bool:
    axis = op.reduced_axes[-1]
    count = op.domain[axis]
    if op.spec.dtype is not I32 or not isinstance(count, int) or count % 2 or count < 4:
        return False
    return all(
        spec_of(x).shape[axis] == count
        and estimate(spec_of(x).size) <= estimate(spec_of(beneath_views(x)).size)
        and _bound(x) < LIMIT
        for x in op.operands
    )


def paired(x: Tensor, axis: int) -> Tensor:
    """Halves the axis: each word has a term of the first half, and one of the second above it."""
    half = x.shape[axis] // 2
    low, high = (narrowed(x, axis, at, half) for at in (0, half))
    return low & 0xFFFF | high << 16
