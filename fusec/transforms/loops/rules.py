"""The batching rules: each gives an op's results for all steps, stacked along a new first axis.

A rule gets the op, the stacked result's shape, and the operands, of which at least one is stacked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import AddN, Composite, Flip, MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Broadcast, Concat, Gather, Pad, Reshape, Transpose
from fusec.dialects.graph.reductions import OverAxes, Scan, Sum
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Copy
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import Index, Indices
from fusec.dialects.placement import is_apart, placement_of, set_placement
from fusec.dialects.tensors import Spec
from fusec.transforms.patterns import Refusal, producer


class Batched(NamedTuple):
    """A value of a loop's body. If it is stacked, the tensor's first axis is the step."""

    tensor: Tensor
    is_stacked: bool

    def stacked(self, count: Index) -> Tensor:
        x = self.tensor
        return x if self.is_stacked else x.broadcast_to((count, *x.shape))

    def aligned(self, rank: int) -> Tensor:
        """Returns the tensor, shaped to broadcast with a stacked one of this rank."""
        x = self.tensor
        return (
            x.reshape((x.shape[0], *(1,) * (rank - x.rank), *x.shape[1:])) if self.is_stacked else x
        )


def restated(op: GraphOp, shape: Indices, operands: Sequence[Tensor], **changes: Any) -> Tensor:
    """Builds an op like this one on other operands."""
    spec = Spec(shape, op.spec.dtype) if op.declares_type else None
    return operands[0].builder.op(type(op), *operands, spec=spec, **op.stated | changes)


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + (axis >= 0) for axis in axes)


def _padded_to(x: Tensor, rank: int) -> Tensor:
    return x.reshape((*(1,) * (rank - x.rank), *x.shape))


def _as_contraction(op: Sum, terms: Tensor, axes: Sequence[int]) -> Tensor | None:
    """Returns a sum of products as a contraction, if stacking has given it rows and columns."""
    product = producer(terms, ew.Mul)
    if (
        product is None
        or not op.operands[0].has_one_use()
        or terms.dtype is not terms.dtype.working
    ):
        return None
    shapes = [(*(1,) * (terms.rank - x.rank), *x.shape) for x in product.operand_specs]
    kept = [axis for axis, size in enumerate(terms.shape) if size != 1 and axis not in axes]
    repeats = [[axis for axis in kept if shape[axis] == 1] for shape in shapes]
    if not all(repeats) or not any(kept[-1] in each for each in repeats):
        return None
    a, b = (_padded_to(Tensor(terms.builder, x), terms.rank) for x in product.operands)
    return a.apply(Contract, b, axes=tuple(axes))


def _positions(table: Batched, positions: Sequence[Batched], count: Index) -> list[Tensor]:
    """Returns the positions for all steps, after the step's own if the table is stacked."""
    rank = 1 + max(x.tensor.rank - x.is_stacked for x in positions)
    steps = [table.tensor.builder.iota(count, I64).along(0, rank)] if table.is_stacked else []
    return [*steps, *(x.aligned(rank) for x in positions)]


def has_rule(op: Composite) -> bool:
    """Returns whether a composite is batched whole, and not through its decomposition."""
    return isinstance(op, AddN | MatMul | OverAxes | Flip)


def batched(op: GraphOp, shape: Indices, *operands: Batched) -> Tensor:
    count, rank, x = shape[0], len(shape), operands[0].tensor
    match op:
        case MatMul() if placement_of(op) == "library":
            product = restated(op, shape, [each.aligned(rank) for each in operands])
            assert isinstance(product.value.owner, MatMul)
            set_placement(product.value.owner, "library")
            return product
        case _ if is_apart(op):
            raise Refusal(f"{op.name} is placed apart")
        case ew.Elementwise() | AddN() | MatMul():
            return restated(op, shape, [each.aligned(rank) for each in operands])
        case Contract() if op.stated.keys() == {"axes"}:
            rank += len(op.reduced_axes)
            factors = [_padded_to(each.aligned(rank), rank) for each in operands]
            return restated(op, shape, factors, axes=_shifted(op.reduced_axes))
        case OverAxes():
            axes = _shifted(op.reduced_axes)
            total = _as_contraction(op, x, axes) if isinstance(op, Sum) else None
            return total.reshape(shape) if total else restated(op, shape, [x], axes=axes)
        case Reshape() | Copy():
            return x.reshape(shape)
        case Broadcast():
            return operands[0].aligned(rank).broadcast_to(shape)
        case Transpose():
            return x.transpose((0, *_shifted(op.permutation)))
        case Flip() | Windows():
            return restated(op, shape, [x], axes=_shifted(op.axes))
        case Scan():
            return restated(op, shape, [x], axis=_shifted([op.axis])[0])
        case Concat():
            parts = [each.stacked(count) for each in operands]
            return restated(op, shape, parts, axis=_shifted([op.axis])[0], order=None)
        case Pad() if not operands[1].is_stacked:
            widths = {"before": (0, *op.before), "after": (0, *op.after)}
            return restated(op, shape, [x, operands[1].tensor], **widths)
        case Gather():
            return restated(op, shape, [x, *_positions(operands[0], operands[1:], count)])
        case Scatter():
            table, rows = (each.stacked(count) for each in operands[:2])
            positions = _positions(Batched(table, True), operands[2:], count)
            return restated(op, shape, [table, rows, *positions])
        case Check():
            return restated(op, (), [x]).broadcast_to(shape)
    raise Refusal(f"{op.name} has no batching rule")
