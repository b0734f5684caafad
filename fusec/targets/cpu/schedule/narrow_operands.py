"""Has a contraction read its operands as narrow as they are stored, and use dot instructions."""

from xdsl.ir import Operation, SSAValue

from fusec.costs import costs_of
from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import BF16, F32, DType
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.index import coefficient, exact_quotient, names
from fusec.dialects.target import MEMORY, Target, target_of
from fusec.targets.cpu.schedule.movements import Moved, loops_over
from fusec.targets.cpu.schedule.operand_layouts import Packing, with_reduction_axes_last
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.patterns import producer


def can_dot(target: Target, kind: str) -> bool:
    return any(map(target.has, DOTS[kind].instructions)) or not DOTS[kind].instructions


def beneath_widening(value: SSAValue) -> Moved | None:
    """Returns the value's movements of a tensor of 8 or 16 bits, if it only widens that."""
    moved = Moved.of(value)
    if (cast := producer(moved.base, ew.Cast)) is None:
        return None
    narrow = cast.operand_specs[0].dtype
    is_exact = cast.spec.dtype.bits == 32 and (cast.spec.dtype.is_float or narrow.is_integer)
    return Moved.of(cast.operands[0], moved.steps) if is_exact and 8 <= narrow.bits <= 16 else None


def cast_in_memory(x: Tensor, dtype: DType) -> Tensor:
    """Returns x in a type that holds all its values, converted before it is moved."""
    moved = Moved.of(x.value)
    return x if x.dtype is dtype else moved.rebuilt(Tensor(x.builder, moved.base).cast(dtype))


def can_group(op: Contract, group: int) -> bool:
    """Returns whether the terms can be taken a few at a time, which lie together in the first."""
    axis, (a, b) = op.reduced_axes[-1], map(Moved.of, op.operands[:2])
    count = op.domain[axis]
    if op.blocked == "terms" or any(x.shape[axis] != count for x in op.operand_specs):
        return False
    index = loops_over(op.operand_specs[0].shape)[1]
    name = str(index[axis])
    is_run = [coefficient(at, name) for at in a.source(index) if name in names(at)] == [1]
    if not is_run and a.repeats:
        return False  # Any other operand can be stored with its terms together.
    # Padding a copy must add little, and the copy must not repeat elements.
    may_pad = axis == len(op.domain) - 1 and estimate(count) > 2 * group and op.blocked is None
    return exact_quotient(count, group) is not None or (may_pad and not (a.repeats or b.repeats))


def in_groups(
    op: Contract, a: Tensor, b: Tensor, group: int, layouts: LayoutAnalysis
) -> tuple[Tensor, Tensor]:
    """Returns operands that have whole groups of terms, which lie together in the first."""
    axis = op.reduced_axes[-1]
    if exact_quotient(count := op.domain[axis], group) is None:
        a, b = (x.pad_last(-count % group, 0) for x in (a, b))
    return a if layouts.step_along(a.value, axis) == 1 else with_reduction_axes_last(op, a), b


def has_bf16_dot(op: Contract) -> bool:
    is_bf16 = all(x.dtype is BF16 for x in op.operand_specs)
    return is_bf16 and op.flushes and can_dot(target_of(op), "bf16")


def _is_dear_to_pad(op: Contract) -> bool:
    """Returns whether the second operand is an argument, which the rows may be too few to copy."""
    rows, fewest = op.size_along(op.row_axes), costs_of(op).rows_to_amortize(MEMORY)
    is_argument = not isinstance(beneath_views(op.operands[1]).owner, Operation)
    is_matrix = op.reduced_axes == (len(op.domain) - 1,) and op.blocked is None
    is_matrix &= op.operand_specs[0].shape[-1] == op.operand_specs[1].shape[-1]
    return is_argument and is_matrix and not (isinstance(rows, int) and rows >= fewest)


def with_best_dot(
    op: Contract, a: Tensor, b: Tensor, layouts: LayoutAnalysis
) -> tuple[Tensor, Tensor, str | None]:
    """Returns the operands of a float micro-kernel, and any dot instruction that it should use.

    Without one the first is widened in memory, as each of its elements is broadcast by itself.
    """
    if has_bf16_dot(op) and _is_dear_to_pad(op) and layouts.step_along(a.value, a.rank - 1) == 1:
        return a, b, "bf16"  # `local_pairs.py` adds an odd last term by itself.
    if has_bf16_dot(op) and can_group(op, DOTS["bf16"].group):
        return *in_groups(op, a, b, DOTS["bf16"].group, layouts), "bf16"
    if has_bf16_dot(op) and op.blocked and producer(Moved.of(a.value).base, ew.Cast):
        return a, b, "bf16"  # The first is rounded into a local, which `local_pairs.py` arranges.
    return cast_in_memory(a, op.spec.dtype), b, None


class ReadNarrow(Packing):
    """contract(cast(a), cast(b)) = contract(a, b), with an accumulator of the wide type."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.is_mixed or op.spec.dtype is not F32:
            return None
        sources = [beneath_widening(x.value) for x in operands]
        if not any(sources):
            return None
        narrow = (
            x if moved is None else moved.rebuilt(Tensor(x.builder, moved.base))
            for x, moved in zip(operands, sources, strict=True)
        )
        return op.restated(*narrow, accumulator=F32.name)


class UseFloatDots(Packing):
    """Settles how a product of narrow floats multiplies, before its operands are packed."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.dot or op.accumulator is None:
            return None
        if op.decodes or operands[0].dtype is op.spec.dtype:
            return None
        a, b, dot = with_best_dot(op, operands[0], operands[1], self.layouts)
        return op.restated(a, b, dot=dot)
