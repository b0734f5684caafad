"""Softmax and the functions built on it."""

import math
from collections.abc import Sequence

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.reductions import OverAxes
from fusec.dialects.nn.labels import never_from_the_end
from fusec.dialects.op import FLAG, INTEGER, one_of, param
from fusec.dialects.tensors import Spec, broadcast_shapes, normalize_axes

ZEROED_ROWS = ("none", "masked", "undefined")


def softmax_and_log_total(x: Tensor, axis: int, zeroed_rows: str) -> tuple[Tensor, Tensor]:
    """Returns the softmax and the log-sum-exp, which is 0 for a row that is zeroed as masked."""
    if x.spec.size == 0:
        return x, x.sum([axis], keepdims=True)
    shift = x.max([axis], keepdims=True)
    if zeroed_rows == "masked":
        is_masked = shift.equals(-math.inf)
        shift = select(is_masked, 0, shift)
    weights = (x - shift).apply(ew.Exp)
    total = weights.sum([axis], keepdims=True)
    if zeroed_rows == "masked":
        total = select(is_masked, 1, total)
    shares = weights * (1 / total)
    if zeroed_rows == "undefined":
        shares = select(shares.apply(ew.IsNan), 0, shares)
    return shares, shift + total.apply(ew.Log)


class AlongAxis(Composite):
    axis = param(INTEGER, -1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.FLOATS, *operands)
        normalize_axes([self.axis], operands[0].rank)
        return operands


class Softmax(AlongAxis):
    """`exp(x)`, scaled to sum to 1 along `axis`.

    A row that has NaN or +inf, or only -inf, gives NaN. With `zeroed_rows = "masked"` the last kind
    gives zeros instead, and with `"undefined"` all three do.
    """

    name = "nn.softmax"
    zeroed_rows = param(one_of(*ZEROED_ROWS), "none")

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        shares, _ = softmax_and_log_total(operands[0].widen(), self.axis, self.zeroed_rows)
        return [shares.cast(self.spec.dtype)]


class LogSoftmax(AlongAxis):
    """The logarithm of the softmax along `axis`.

    With `precise`, which takes a second sum, a result near 0 keeps its relative accuracy.
    """

    name = "nn.log_softmax"
    precise = param(FLAG, False)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0].widen()
        shifted = x if x.spec.size == 0 else x - x.max([self.axis], keepdims=True)
        weights, axes = shifted.apply(ew.Exp), [self.axis]
        if self.precise:  # The maximum's own 1 is kept out of the sum.
            is_top = shifted.equals(0)
            ties = is_top.cast(weights.dtype).sum(axes, keepdims=True) - 1
            log = (select(is_top, 0, weights).sum(axes, keepdims=True) + ties).apply(ew.Log1p)
        else:
            log = weights.sum(axes, keepdims=True).apply(ew.Log)
        return [(shifted - log).cast(self.spec.dtype)]


class AlongAxisGrad(AlongAxis):
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(*operands)
        return super().infer(operands[0])


class SoftmaxGrad(AlongAxisGrad):
    """`(dy, y)` gives the gradient of x, where y is `nn.softmax`'s result."""

    name = "nn.softmax_grad"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, y = (each.widen() for each in operands)
        return [(y * (dy - (dy * y).sum([self.axis], keepdims=True))).cast(self.spec.dtype)]


class LogSoftmaxGrad(AlongAxisGrad):
    """`(dy, y)` gives the gradient of x, where y is `nn.log_softmax`'s result."""

    name = "nn.log_softmax_grad"

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, y = (each.widen() for each in operands)
        return [(dy - y.apply(ew.Exp) * dy.sum([self.axis], keepdims=True)).cast(self.spec.dtype)]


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


def _check_targets(logits: Spec, targets: Spec) -> None:
    require_kind(ew.FLOATS, logits)
    if targets.dtype.is_float and logits.rank:
        require_same(logits, targets)
        return
    require_kind(ew.NUMBERS, targets)
    if logits.rank == 0 or logits.shape[:-1] != targets.shape:
        raise FusecError(f"{logits} needs one label for each row, got {targets}")


class _Rows:
    """The per-row values that the loss and its gradient share, so that they are computed once."""

    def __init__(self, logits: Tensor) -> None:
        wide = logits.widen()
        self.largest = wide.max([-1], keepdims=True)
        self.shifted = wide - self.largest
        self.weights = self.shifted.apply(ew.Exp)
        self.total = self.weights.sum([-1], keepdims=True)


class CrossEntropy(Composite):
    """`(logits, targets)`: minus each row's log-softmax, at its target. Classes are the last axis.

    A target is an integer label, which must be a class, or else a weight for each class, of the
    logits' type and shape.
    """

    name = "nn.cross_entropy"
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _check_targets(*operands)
        return [Spec(operands[0].shape[:-1], operands[0].dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        logits, targets = operands
        rows, shape = _Rows(logits), self.spec.shape
        log_total = rows.total.apply(ew.Log)
        if targets.dtype.is_float:
            return [(targets.widen() * (log_total - rows.shifted)).sum([-1]).cast(logits.dtype)]
        places = [targets.positions(axis, I64) for axis in range(targets.rank)]
        labels = never_from_the_end(targets, logits.shape[-1])
        picked = logits.apply(Gather, *places, labels).widen()
        loss = log_total.reshape(shape) - (picked - rows.largest.reshape(shape))
        return [loss.cast(logits.dtype)]


class CrossEntropyGrad(Composite):
    """`(dloss, logits, targets)` gives the logits' gradient. dloss broadcasts to the rows."""

    name = "nn.cross_entropy_grad"
    arity = 3

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        dloss, logits, targets = operands
        _check_targets(logits, targets)
        require_kind(ew.FLOATS, dloss)
        if broadcast_shapes(dloss.shape, logits.shape[:-1]) != logits.shape[:-1]:
            raise FusecError(f"{dloss} does not broadcast to the rows of {logits}")
        return [logits]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dloss, logits, targets = operands
        rows = _Rows(logits)
        if targets.dtype.is_float:
            wanted = targets.widen()
            errors = rows.weights * (wanted.sum([-1], keepdims=True) / rows.total) - wanted
        else:
            classes, shares = logits.positions(-1, I64), rows.weights * (1 / rows.total)
            # Looking each label up among the classes checks that it is one.
            labels = classes.apply(Gather, never_from_the_end(targets, logits.shape[-1]))
            if isinstance(count := logits.shape[-1], int) and count < 1 << 31:
                classes, labels = classes.cast(I32), labels.cast(I32)
            errors = select(classes.equals(labels.reshape((*labels.shape, 1))), shares - 1, shares)
        scale = dloss.cast(errors.dtype).reshape((*dloss.shape, 1))
        return [(errors * scale).cast(logits.dtype)]


OPS = (Softmax, LogSoftmax, SoftmaxGrad, LogSoftmaxGrad, LogSumExp, CrossEntropy, CrossEntropyGrad)
