"""The negative log-likelihood, and the cross-entropy that it makes with a log-softmax."""

from typing import Any

from fusec.dialects.dtypes import I64, U8
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.index import Index
from fusec.dialects.nn.labels import never_from_the_end
from fusec.dialects.nn.softmax import CrossEntropy, CrossEntropyGrad
from fusec.frontends.torch.losses import cross_entropy, cross_entropy_backward
from fusec.frontends.torch.ops.registry import Site, converts, require

NONE, MEAN = 0, 1


class _Labels:
    def __init__(self, x: Tensor, labels: Tensor, weights: Tensor | None, ignored: Index) -> None:
        require(x.rank == 2, "it has no batch")
        require(labels.dtype in (I64, U8), "torch refuses labels of this type")
        self.is_ignored = labels.cast(I64).equals(ignored)
        self.classes = select(self.is_ignored, 0, never_from_the_end(labels, x.shape[1]))
        self.weights = x.builder.fill(1, x.dtype.working)
        if weights is not None:
            self.weights = weights.apply(Gather, self.classes).cast(x.dtype.working)

    def weighted(self, rows: Tensor) -> Tensor:
        return select(self.is_ignored, 0, rows.widen() * self.weights)

    def reduced(self, losses: Tensor, reduction: int) -> list[Tensor]:
        if reduction == NONE:
            return [self.weighted(losses), losses.like(0)]
        total, count = (self.weighted(each).sum([0]) for each in (losses, losses.like(1)))
        return [total / count if reduction == MEAN else total, count]

    def slopes(self, dloss: Tensor, reduction: int, count: Tensor) -> Tensor:
        return self.weighted(dloss.widen() / count.widen() if reduction == MEAN else dloss)


@converts("nll_loss_forward")
def nll_loss(
    site: Site, x: Tensor, labels: Tensor, weights: Any, reduction: int, ignored: Index
) -> list[Tensor]:
    rows = _Labels(x, labels, weights, ignored)
    return rows.reduced(-x.apply(Gather, labels.positions(0, I64), rows.classes), reduction)


@converts("nll_loss_backward")
def nll_loss_backward(
    site: Site, dloss: Tensor, x: Tensor, labels: Tensor, weights: Any, *rest: Any
) -> Tensor:
    reduction, ignored, count = rest
    rows = _Labels(x, labels, weights, ignored)
    is_label = x.positions(1, I64).equals(rows.classes.along(0, 2))
    return select(is_label, -rows.slopes(dloss, reduction, count).along(0, 2), 0)


@converts(cross_entropy)
def fused_loss(
    site: Site, logits: Tensor, labels: Tensor, weights: Any, reduction: int, ignored: Index
) -> list[Tensor]:
    rows = _Labels(logits, labels, weights, ignored)
    return rows.reduced(logits.widen().apply(CrossEntropy, rows.classes), reduction)


@converts(cross_entropy_backward)
def fused_loss_backward(
    site: Site, dloss: Tensor, logits: Tensor, labels: Tensor, weights: Any, *rest: Any
) -> Tensor:
    reduction, ignored, count = rest
    rows = _Labels(logits, labels, weights, ignored)
    return rows.slopes(dloss, reduction, count).apply(CrossEntropyGrad, logits, rows.classes)
