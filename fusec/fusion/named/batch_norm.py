"""Batch norm with its ReLU and residual addition, forward and backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.fused import BnAddRelu, BnAddReluGrad, BnRelu, BnReluGrad
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.elementwise import Add
from fusec.dialects.nn.activations import Relu, ReluGrad
from fusec.dialects.nn.channels import BatchNorm, BatchNormGrad
from fusec.transforms.guards import FusionPattern, Understood, readers, source_op
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, unordered

_FORWARD: Understood = {BatchNorm: ("axis", "epsilon", "momentum")}
_BACKWARD: Understood = {BatchNormGrad: ("axis",), ReluGrad: ("passes_nan",)}


def _normalized_by(value: SSAValue) -> BatchNorm | None:
    norm = source_op(value, BatchNorm)
    return norm if norm is not None and unordered(value)[0] is norm.results[0] else None


class FuseBnRelu(FusionPattern[Relu]):
    """relu(batch_norm(x))"""

    root = Relu
    understands = _FORWARD

    def rewrite(self, op: Relu, rewriter: PatternRewriter) -> None:
        if (norm := _normalized_by(op.operands[0])) is not None:
            replaced = [op.result, *norm.results[1:]]
            self.fuse(rewriter, [norm, op], BnRelu, norm.operands, replaced, **norm.stated)


class FuseBnAddRelu(FusionPattern[Relu]):
    """relu(batch_norm(x) + z), with the addition either way round."""

    root = Relu
    understands = _FORWARD

    def rewrite(self, op: Relu, rewriter: PatternRewriter) -> None:
        if (add := source_op(op.operands[0], Add)) is None:
            return
        refusal = None
        for y, z in (tuple(add.operands), tuple(add.operands)[::-1]):
            if (norm := _normalized_by(y)) is None:
                continue
            try:
                if unordered(z)[0] is norm.results[0]:
                    raise Refusal("the residual is the batch norm's own result")
                if y.type != add.result.type:
                    raise Refusal("the residual stretches the batch norm's result")
                operands, replaced = [*norm.operands, z], [op.result, *norm.results[1:]]
                self.fuse(rewriter, [norm, add, op], BnAddRelu, operands, replaced, **norm.stated)
                return
            except Refusal as reason:
                refusal = refusal or reason
        if refusal is not None:
            raise refusal


class _FuseGradient(FusionPattern[BatchNormGrad]):
    root = BatchNormGrad
    understands = _BACKWARD
    has_residual: bool

    def rewrite(self, op: BatchNormGrad, rewriter: PatternRewriter) -> None:
        dz, *saved = op.operands
        relu_grad = source_op(dz, ReluGrad)
        if relu_grad is None or (len(readers(relu_grad.result)) > 1) != self.has_residual:
            return
        fused_class = BnAddReluGrad if self.has_residual else BnReluGrad
        replaced = [*op.results, relu_grad.result] if self.has_residual else op.results
        operands = [*relu_grad.operands, *saved]
        params = op.stated | relu_grad.stated
        self.fuse(rewriter, [relu_grad, op], fused_class, operands, replaced, **params)


class FuseBnReluGrad(_FuseGradient):
    """batch_norm_grad(relu_grad(dy, y), ...)"""

    has_residual = False


class FuseBnAddReluGrad(_FuseGradient):
    """batch_norm_grad(relu_grad(dy, y), ...), where the residual branch reads relu_grad too."""

    has_residual = True


@dataclass(frozen=True)
class FuseBatchNorm(PatternPass):
    """Fuses batch norm with ReLU and a residual addition, in training, forward and backward."""

    name = "fuse-bn-add-relu-grad"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FuseBnAddRelu(), FuseBnRelu(), FuseBnAddReluGrad(), FuseBnReluGrad()]


class SplitTrainingBatchNorm(Pattern[Composite]):
    """batch_norm(x) = update(x, reduce(x)), and so for its gradient and its fused forms."""

    root = (BatchNorm, BatchNormGrad, BnRelu, BnAddReluGrad)

    def rewrite(self, op: Composite, rewriter: PatternRewriter) -> None:
        if not op.stated.get("training", True):
            raise Refusal("outside training there are no statistics to work out")
        rewriter.replace(op, [], op.expand(rewriter.insert))


@dataclass(frozen=True)
class SplitBatchNorm(PatternPass):
    """Splits batch norm and its gradient into their reduce and update stages."""

    name = "split-batch-norm"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [SplitTrainingBatchNorm()]
