"""Products of two dequantised tensors become products of their integers.

    ((a - za) * sa) @ ((b - zb) * sb) = ((a - za) @ (b - zb)) * (sa * sb)

That holds where neither scale varies along the terms of a sum. It changes only rounding: the terms
and their sum are now exact, where each was rounded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.dtypes import I32, Array
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import After, Reshape, Transpose, View
from fusec.dialects.index import Index, product
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.quantization import Dequantize, Quantize
from fusec.dialects.nn.softmax import Softmax
from fusec.dialects.target import target_of
from fusec.dialects.tensors import Spec, spec_of
from fusec.transforms.constants import is_constant, stored_beside
from fusec.transforms.parameters import ranges
from fusec.transforms.parameters.affine import carried, factor_of
from fusec.transforms.parameters.layers import like, trimmed
from fusec.transforms.patterns import Pattern, Refusal, producer
from fusec.transforms.quantized.requantizing import requantization
from fusec.transforms.simplify import uniform_value


@dataclass(frozen=True)
class _Operand:
    """A dequantised tensor, and the views through which a product reads it."""

    source: Dequantize
    views: list[View]

    def scale(self) -> Array:
        """Returns the scale as a factor of what the product reads."""
        op = self.source
        if (scale := factor_of(op.operands[1], op.spec.rank)) is None:
            raise Refusal("a scale is not a constant, so it may be infinite")
        if (scale < 0).any():
            raise Refusal("a scale is negative, which would turn a sum of 0.0 into -0.0")
        if scale.size == 1:
            scale = scale.reshape((1,) * op.spec.rank)
        elif op.operand_specs[1].rank == 1:
            scale = np.moveaxis(scale, -1, op.axis)
        for view in self.views:
            if scale.size == 1:
                scale = scale.reshape((1,) * view.spec.rank)
            elif isinstance(view, Reshape | Transpose):
                scale = carried(scale, view, forwards=True)
            else:
                scale = None
            if scale is None:
                raise Refusal(f"the scales cannot be followed through {view.name}")
        return scale

    def magnitude(self) -> int:
        """Returns a bound on the magnitude of the integers less their zero points."""
        (q, _, *zero), least, most = self.source.operands, 0, 0
        if (dtype := spec_of(q).dtype).bits != 8:
            raise Refusal(f"{dtype} has more than 8 bits")
        for each in zero:
            known = factor_of(each, 0)
            known = np.array(spec_of(each).dtype.limits) if known is None else known
            least, most = int(known.min()), int(known.max())
        low, high = dtype.limits
        return int(max(high - least, most - low))

    def row_total(self) -> float:
        """Returns a bound on the magnitudes along the last axis added up, for any length.

        Rounded probabilities have one: they add up to 1, and rounding at most doubles each.
        """
        q, _, *zero = self.source.operands
        if self.views or (quantizer := producer(_same_rows(q), Quantize)) is None:
            return math.inf
        x, scale, *own_zero = quantizer.operands
        zeros = [uniform_value(each[0]) if each else 0 for each in (zero, own_zero)]
        # NaN becomes the least integer, which must therefore stand for 0.
        if zeros != [spec_of(q).dtype.limits[0]] * 2 or not _is_probabilities(x):
            return math.inf
        level = spec_of(x).dtype.round(uniform_value(scale) or 0)
        return 4 / level if level > 0 else math.inf  # The rest is room for errors of rounding.

    def integers(self, builder: GraphBuilder) -> Tensor:
        """Builds the integers less their zero points. One zero point for all goes last."""
        q, *rest = (Tensor(builder, each) for each in self.source.operands)
        zero = factor_of(rest[1].value, 0) if rest[1:] else np.zeros(())
        if zero is None or zero.min() < zero.max():
            return self._viewed(self.source.centered(q, *rest))
        return self._viewed(q).cast(I32) - int(zero.max())

    def _viewed(self, x: Tensor) -> Tensor:
        for view in self.views:
            x = x.apply(type(view), spec=Spec(view.spec.shape, x.dtype), **view.stated)
        return x


def _same_rows(value: SSAValue) -> SSAValue:
    """Returns the value beneath any reshapes that leave its last axis alone."""
    while (op := producer(value, Reshape)) and op.operand_specs[0].shape[-1:] == op.spec.shape[-1:]:
        value = op.operands[0]
    return value


def _is_probabilities(value: SSAValue) -> bool:
    """Returns whether the value is a softmax along the last axis, perhaps with some zeroed."""
    if (select := producer(value, ew.Select)) and uniform_value(select.operands[1]) == 0:
        value = select.operands[2] if select.operands[2].type == value.type else value
    softmax = producer(_same_rows(value), Softmax)
    return softmax is not None and softmax.axis % softmax.spec.rank == softmax.spec.rank - 1


def _operand(value: SSAValue) -> _Operand | None:
    """Looks for a dequantisation beneath views, and beneath casts between floats."""
    views: list[View] = []
    while (op := producer(value, GraphOp)) is not None and op.spec.dtype.is_float:
        if isinstance(op, Dequantize):
            return None if op.block_size or op.spec.size == 0 else _Operand(op, views[::-1])
        if isinstance(op, After) or not isinstance(op, View | ew.Cast):
            break
        views += [op] if isinstance(op, View) else []
        value = op.operands[0]
    return None


class _Sums(NamedTuple):
    """The number of terms in each of a product's sums, and the scale of each operand's terms."""

    terms: Index
    scales: tuple[Array, Array]


def _check_uniform(scale: Array, *axes: int) -> None:
    if any(scale.shape[axis] > 1 for axis in axes):
        raise Refusal("a scale varies along the terms of a sum")


class _FormIntegerProduct(Pattern[GraphOp]):
    def sums(self, op: GraphOp, a: Array, b: Array) -> _Sums:
        """Converts the operands' scales into factors of the result, or refuses."""
        raise NotImplementedError

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        a, b = map(_operand, op.operands[:2])
        if a is None or b is None:
            return
        if target_of(op).is_gpu:
            raise Refusal("a GPU multiplies floats faster")
        largest_term, dtype = a.magnitude() * b.magnitude(), op.spec.dtype.working
        count, (first, second) = self.sums(op, a.scale(), b.scale())
        most_terms = int(I32.limits[1]) // largest_term
        is_small = isinstance(op, MatMul) and a.row_total() * b.magnitude() <= I32.limits[1]
        if not is_small and not Sizes(function_around(op)).at_most(count, most_terms):
            raise Refusal(f"its sums have {count} terms, and over {most_terms} could overflow")
        with np.errstate(all="ignore"):
            ranges.check_scale(scale := first * second, dtype)
        self._replace(op, (a, b), scale, rewriter)

    def _replace(
        self, op: GraphOp, operands: Sequence[_Operand], scale: Array, rewriter: PatternRewriter
    ) -> None:
        builder, dtype = GraphBuilder(rewriter.insert, op.location), op.spec.dtype.working
        given = (each.source.operands[1] for each in operands)
        # New weights are named after these. A fill of a symbolic size is no constant.
        scales = [Tensor(builder, x) if is_constant(x) else builder.fill(1, dtype) for x in given]

        def stored(role: str, factor: Array) -> Tensor:
            if factor.size == 1:
                return builder.fill(factor.item(), dtype)
            return stored_beside(scales, role, trimmed(factor).astype(dtype.numpy))

        y = like(op, [each.integers(builder) for each in operands]).cast(dtype)
        if (folded := requantization(op, scale)) is None:
            y *= stored("scales", scale)
            for bias in op.operands[2:]:
                y += Tensor(builder, bias).widen().along(1, y.rank)
            rewriter.replace(op, [], [y.cast(op.spec.dtype).value])
            return
        y *= stored("scales", folded.scale)
        y = y + stored("bias", folded.shift) if folded.shift.any() else y
        folded.quantizer.operands = [y.value, y.like(1).value, *folded.quantizer.operands[2:]]
        for each in reversed(folded.skipped):
            rewriter.erase(each)


class FormIntegerMatMul(_FormIntegerProduct):
    """The scales may vary by row of the first operand, by column of the second, and by matrix."""

    root = MatMul

    def sums(self, op: GraphOp, a: Array, b: Array) -> _Sums:
        _check_uniform(a, -1)
        _check_uniform(b, -2)
        return _Sums(op.operand_specs[0].shape[-1], (a, b))


class FormIntegerConv(_FormIntegerProduct):
    """The scales may vary by image and by output, and in a depthwise convolution by channel."""

    root = Conv

    def sums(self, op: GraphOp, a: Array, b: Array) -> _Sums:
        (outputs, each, *window), space = op.operand_specs[1].shape, range(2, op.spec.rank)
        _check_uniform(a, *space, *([] if each == 1 else [1]))
        _check_uniform(b, 1, *space)
        if a.shape[1] > 1:
            a = a.repeat(concrete([outputs])[0] // a.shape[1], axis=1)
        return _Sums(product((each, *window)), (a, b.swapaxes(0, 1)))
