"""Softmax and the functions built on it."""

from collections.abc import Sequence

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.reductions import OverAxes
from fusec.dialects.op import INTEGER, param
from fusec.dialects.tensors import Spec, normalize_axes


class AlongAxis(Composite):
    axis = param(INTEGER, -1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.FLOATS, *operands)
        normalize_axes([self.axis], operands[0].rank)
        return operands

    def shifted(self, x: Tensor) -> Tensor:
        x = x.widen()
        return x if x.spec.size == 0 else x - x.max([self.axis], keepdims=True)


class Softmax(AlongAxis):
    """`exp(x)`, scaled to sum to 1 along `axis`."""

    name = "nn.softmax"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        weights = self.shifted(operands[0]).apply(ew.Exp)
        scale = 1 / weights.sum([self.axis], keepdims=True)
        return [(weights * scale).cast(self.spec.dtype)]


class LogSoftmax(AlongAxis):
    """The logarithm of the softmax along `axis`."""

    name = "nn.log_softmax"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        shifted = self.shifted(operands[0])
        total = shifted.apply(ew.Exp).sum([self.axis], keepdims=True)
        return [(shifted - total.apply(ew.Log)).cast(self.spec.dtype)]


class LogSumExp(OverAxes, Composite):
    """`log(sum(exp(x)))`, without overflow."""

    name = "nn.logsumexp"
    kinds = ew.FLOATS

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0].widen()
        shift = x.like(0)
        if self.count != 0:
            largest = x.max(self.reduced_axes, keepdims=True)
            shift = select(largest.apply(ew.IsFinite), largest, 0)
        total = (x - shift).apply(ew.Exp).sum(self.reduced_axes, keepdims=True)
        return [(total.apply(ew.Log) + shift).reshape(self.spec.shape).cast(self.spec.dtype)]


class CrossEntropy(Composite):
    """`(logits, labels)`: minus each row's log-softmax at its label. Classes are the last axis."""

    name = "nn.cross_entropy"
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        logits, labels = operands
        require_kind(ew.FLOATS, logits)
        require_kind(ew.INTEGERS, labels)
        if logits.rank == 0 or logits.shape[:-1] != labels.shape:
            raise FusecError(f"{logits} needs one label for each row, got {labels}")
        return [Spec(labels.shape, logits.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        logits, labels = operands
        rows = [labels.positions(axis, I64) for axis in range(labels.rank)]
        # A gather would count a negative label from the end; it is made out of bounds instead.
        labels = labels.cast(I64)
        labels = select(labels < 0, logits.shape[-1], labels)
        picked = logits.apply(Gather, *rows, labels).widen()
        wide = logits.widen()
        largest = wide.max([-1], keepdims=True)
        total = (wide - largest).apply(ew.Exp).sum([-1])
        loss = total.apply(ew.Log) - (picked - largest.reshape(labels.shape))
        return [loss.cast(logits.dtype)]


OPS = (Softmax, LogSoftmax, LogSumExp, CrossEntropy)
