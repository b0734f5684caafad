"""Works out at compile time what depends on weights alone, unless that would cost memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue, Use
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.sources import Data, Source
from fusec.dialects.graph.storage import Copy
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import folded, is_constant, recipe_of, stored_elements
from fusec.transforms.parameters.layers import LAYERS
from fusec.transforms.parameters.narrow import (
    is_as_table,
    is_as_weight,
    is_widened,
    uses_beyond_widening,
)
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, users

SMALL_BYTES = 1 << 18
"""The size up to which a result is folded even if that frees no memory."""
SMALL_WORK = 1 << 22
"""The number of elements that an intermediate value of a fold may always have."""


def _elements(op: GraphOp) -> int:
    return sum(concrete([spec_of(result).size for result in op.results]))


def _bytes(op: GraphOp) -> int:
    return sum(concrete([spec_of(result).nbytes for result in op.results]))


def _freed_bytes(recipe: Sequence[GraphOp]) -> int:
    """Returns the size of the weights that only the recipe's last op needs."""
    dead: set[Operation] = {recipe[-1]}
    for op in reversed(recipe[:-1]):
        if all(dead.issuperset(users(result)) for result in op.results):
            dead.add(op)
    return sum(_bytes(op) for op in recipe if op in dead and isinstance(op, Data))


def _final_uses(op: Operation) -> Iterator[Use]:
    """Yields the first non-constant uses of the op's results, through views and constants."""
    pending, seen = [op], {op}
    while pending:
        for use in (use for result in pending.pop().results for use in result.uses):
            reader = use.operation
            if not (isinstance(reader, View) or any(map(is_constant, reader.results[:1]))):
                yield use
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)


def _is_table(op: GraphOp) -> bool:
    return any(map(is_as_table, _final_uses(op)))


def _widens_a_weight(op: GraphOp) -> bool:
    """Returns whether the op widens a weight, or its scales or zero points, for a layer."""
    return is_widened(op.result) and any(map(is_as_weight, uses_beyond_widening(op.result)))


def _only_integer_layers_read(op: GraphOp) -> bool:
    readers = (use.operation for use in _final_uses(op))
    return all(isinstance(each, LAYERS) and each.spec.dtype.is_integer for each in readers)


def _dequantizes(recipe: Sequence[GraphOp]) -> bool:
    """Returns whether the recipe scales integer weights to floats. One integer may hold two."""
    result = recipe[-1]
    if any(isinstance(op, Dequantize) and op.spec.size == result.spec.size for op in recipe):
        return result.spec.dtype.is_float
    weights = max((op for op in recipe if isinstance(op, Data)), key=_elements)
    return (
        weights.spec.dtype.is_integer
        and result.spec.dtype.is_float
        and _elements(result) <= 2 * _elements(weights)
        and any(isinstance(op, ew.Mul | ew.Div) for op in recipe)
    )


class _Fold(Pattern[GraphOp]):
    """The base of the folding patterns. Views cost nothing and stay, as do ops without weights."""

    root = GraphOp

    def applies(self, op: GraphOp, recipe: Sequence[GraphOp]) -> bool:
        raise NotImplementedError

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if isinstance(op, Source | View | Copy) or not op.results:
            return
        if (recipe := recipe_of(op.result)) is None or not all(map(is_plain, recipe)):
            return
        stored = stored_elements(recipe)
        if not stored or max(map(_elements, recipe)) > max(SMALL_WORK, 2 * stored):
            return
        if self.applies(op, recipe):
            builder = GraphBuilder(rewriter.insert, op.location)
            try:
                values: list[SSAValue | None] = [
                    folded(Tensor(builder, x)).value if x.uses else None for x in op.results
                ]
            except FusecError as error:
                raise Refusal(error.cause) from None
            rewriter.replace(op, [], values)


class FoldDequantizedWeights(_Fold):
    """(cast(q) - zero_point) * scale, in any spelling, becomes floats if q is a weight."""

    def __init__(self, widens_in_registers: bool) -> None:
        self.widens_in_registers = widens_in_registers

    def applies(self, op: GraphOp, recipe: Sequence[GraphOp]) -> bool:
        if not _dequantizes(recipe):
            return False
        if all(map(is_as_table, _final_uses(op))):
            raise Refusal("a gather reads only some rows of it, so it stays quantised")
        return not (self.widens_in_registers and _widens_a_weight(op))


class FoldConstantExpression(_Fold):
    """An op on weights becomes a parameter, if that is small or replaces as many bytes."""

    def applies(self, op: GraphOp, recipe: Sequence[GraphOp]) -> bool:
        if _widens_a_weight(op) or (is_widened(op.result) and _is_table(op)):
            return False
        if _bytes(op) <= _freed_bytes(recipe):
            return True
        if _bytes(op) > SMALL_BYTES:
            return False
        is_quantized = any(isinstance(each, Data) and each.spec.dtype.is_integer for each in recipe)
        return not (is_quantized and (_is_table(op) or _only_integer_layers_read(op)))


@dataclass(frozen=True)
class FoldDequantize(PatternPass):
    """Dequantises the weights that the target's kernels cannot read narrow."""

    name = "fold-dequantize"
    backwards = True
    target: str = "cpu"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FoldDequantizedWeights(self.target == "cpu")]


@dataclass(frozen=True)
class FoldConstants(PatternPass):
    """Replaces each largest expression of weights with its value."""

    name = "fold-constants"
    backwards = True

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FoldConstantExpression()]
