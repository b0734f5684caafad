"""The rules for softmaxes, norms and GELU. Each states its formula once, for all its spellings.

A rule starts from an op that is rare outside its formula, such as `erf`. It tries the values that
this op is computed from as x, and looks among the formulas in x for one with its own normal form.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import Mean
from fusec.dialects.nn.activations import TANH_GELU_CUBIC, TANH_GELU_SLOPE, Gelu
from fusec.dialects.nn.norms import LayerNorm, Norm, RmsNorm
from fusec.dialects.nn.softmax import LogSoftmax, Softmax
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import Pattern, Refusal
from fusec.transforms.raising.formulas import Formulas, ancestors, number_in
from fusec.transforms.raising.polynomials import Polynomial
from fusec.transforms.raising.replacing import replace_spelling

MOST_CANDIDATES = 4


class Meaning(NamedTuple):
    """A normal form, and how to build its composite from x and the weights."""

    form: Polynomial
    build: Callable[..., Tensor]
    weights: Sequence[SSAValue] = ()


class RaiseFormula(Pattern[GraphOp]):
    reduction: ClassVar[tuple[type[reductions.OverAxes], ...]] = ()
    """The reduction types whose nearest op before the root gives the axes of a row."""

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        """Yields what the op could be a part of, the largest first."""
        raise NotImplementedError

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        values = [*ancestors(op)]
        reducers = [x.owner for x in values if isinstance(x.owner, self.reduction)]
        if self.reduction and not reducers:
            return
        axes = tuple(sorted(reducers[0].reduced_axes)) if reducers else ()
        shape = reducers[0].operand_specs[0].shape if reducers else op.spec.shape
        shared = (x for x in values if spec_of(x).shape == shape and x.has_more_than_one_use())
        refusal = None
        for x in itertools.islice(shared, MOST_CANDIDATES):
            for meaning, ops in self._matches(op, x, axes):
                try:
                    return replace_spelling(rewriter, ops, partial(_built, meaning, x, ops[0]))
                except Refusal as error:
                    refusal = error
        if refusal is not None:
            raise refusal

    def _matches(
        self, op: GraphOp, x: SSAValue, axes: tuple[int, ...]
    ) -> Iterator[tuple[Meaning, list[GraphOp]]]:
        if not spec_of(x).dtype.is_float:
            return
        formulas = Formulas(x, axes, op.parent)
        for meaning in self.meanings(op, formulas) if op.result in formulas.forms else ():
            # The first value with the form is taken, so that a cast after it stays.
            found = (y for y, form in formulas.forms.items() if form.is_close(meaning.form))
            for y in found:
                ops = [e for e in formulas.backward_slice(y) if not _is_cast_of(x, e)]
                if op in ops and spec_of(y).shape == formulas.spec.shape:
                    yield meaning, ops
                    break


def _is_cast_of(x: SSAValue, op: GraphOp) -> bool:
    """Returns whether the op only widens x, which other readers may well share."""
    return isinstance(op, ew.Cast) and op.operands[0] is x


def _built(meaning: Meaning, x: SSAValue, last: GraphOp, builder: GraphBuilder) -> Tensor:
    weights = (Tensor(builder, each) for each in meaning.weights)
    return meaning.build(Tensor(builder, x).cast(last.spec.dtype), *weights)


class RaiseGelu(RaiseFormula):
    """x * (1 + erf(x / sqrt(2))) / 2 = gelu(x)"""

    root = ew.Erf

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        x = formulas.x
        yield Meaning(0.5 * x * (1 + (x * math.sqrt(0.5)).apply(ew.Erf)), lambda x: x.apply(Gelu))


class RaiseTanhGelu(RaiseFormula):
    """x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2 = gelu(x, "tanh")"""

    root = ew.Tanh

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        x = formulas.x
        inner = TANH_GELU_SLOPE * (x + TANH_GELU_CUBIC * x * x * x)
        yield Meaning(
            0.5 * x * (1 + inner.apply(ew.Tanh)), lambda x: x.apply(Gelu, approximate="tanh")
        )


class RaiseSoftmax(RaiseFormula):
    """exp(x - max(x)) / sum(exp(x - max(x))) = softmax(x), along one axis."""

    root, reduction = ew.Exp, (reductions.Max,)

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        if len(formulas.axes) == 1:
            x, (axis,) = formulas.x, formulas.axes
            weights = (x - x.apply(reductions.Max)).apply(ew.Exp)
            yield Meaning(weights / formulas.sum(weights), lambda x: x.apply(Softmax, axis=axis))


class RaiseLogSoftmax(RaiseFormula):
    """x - max(x) - log(sum(exp(x - max(x)))) = log_softmax(x), along one axis.

    It is the precise one, since ONNX holds this spelling to the accuracy of its own op.
    """

    root, reduction = ew.Exp, (reductions.Max,)

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        if len(formulas.axes) == 1:
            x, (axis,) = formulas.x, formulas.axes
            shifted = x - x.apply(reductions.Max)
            form = shifted - formulas.sum(shifted.apply(ew.Exp)).apply(ew.Log)
            yield Meaning(form, lambda x: x.apply(LogSoftmax, axis=axis, precise=True))


class RaiseNorm(RaiseFormula):
    root, reduction = (ew.Sqrt, ew.Pow), (Mean, reductions.Sum)
    norm: ClassVar[type[Norm]]

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if isinstance(op, ew.Sqrt) or number_in(op.operands[1]) in (0.5, -0.5):
            super().rewrite(op, rewriter)

    def meanings(self, op: GraphOp, formulas: Formulas) -> Iterator[Meaning]:
        x, epsilon = formulas.x, formulas.forms[op.operands[0]].constant_term
        if not formulas.axes:
            return
        x = x - formulas.mean(x) if self.norm.centers else x
        square = formulas.mean(x * x)
        normalized = x / (square if epsilon is None else square + epsilon).apply(ew.Sqrt)
        build = partial(self._built, formulas.axes, epsilon or 0.0)
        for count in range(1 + self.norm.centers, -1, -1):
            for weights in itertools.permutations(formulas.weights, count):
                form = normalized
                for weight, combine in zip(weights, (operator.mul, operator.add), strict=False):
                    form = combine(form, formulas.weights[weight])
                yield Meaning(form, build, weights)

    def _built(self, axes: Sequence[int], epsilon: float, x: Tensor, *weights: Tensor) -> Tensor:
        """Builds the norm, transposing there and back if the row is not the last axes."""
        order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
        rows, first = x.transpose(order), x.rank - len(axes)
        weights = tuple(each.reshape(rows.shape[first:]) for each in weights)
        y = rows.apply(self.norm, *weights, axis=first, epsilon=epsilon)
        return y.transpose([*map(order.index, range(x.rank))])


class RaiseLayerNorm(RaiseNorm):
    """d / sqrt(mean(d * d) + epsilon) * gamma + beta = layer_norm(x), where d = x - mean(x)"""

    norm = LayerNorm


class RaiseRmsNorm(RaiseNorm):
    """x / sqrt(mean(x * x) + epsilon) * gamma = rms_norm(x)"""

    norm = RmsNorm
