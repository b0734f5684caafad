"""Quantises the weights of layers and embedding tables. No pipeline does this unless asked to.

    layer(x, w) = layer(x, dequantize(q, scale)), up to the error of rounding w / scale to q

The integers are stored with each output's terms together, so that a table and the layer that is
tied to it get the same ones, which are then stored once. Tables go first, and so choose the format.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, node_names, printable
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul, Unpack
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import swapped
from fusec.dialects.graph.parameters import Parameter, parameters_in
from fusec.dialects.graph.sources import Data
from fusec.dialects.nn.quantization import Dequantize, rounded_in_blocks
from fusec.dialects.tensors import normalize_axes, spec_of
from fusec.transforms import remarks
from fusec.transforms.constants import digest_of, recipe_of, stored_beside, value_of
from fusec.transforms.parameters.layers import LAYERS, Layer, layer_of, like
from fusec.transforms.parameters.narrow import is_as_table, is_as_weight, uses_beyond_widening
from fusec.transforms.parameters.rounding import Rounded, rounded
from fusec.transforms.parameters.sharing import ShareParameters
from fusec.transforms.patterns import Pattern, Refusal, apply_patterns

BLOCK_SIZES = (16, 32, 64, 128, 256)
DEFAULT_BLOCK_SIZES = {4: 32, 8: 64}
"""For each width, a block size at which an `f16` scale is a small part of a block."""
FEWEST_WEIGHTS = 1 << 14
"""The size below which a weight saves too little to be worth its error, as an image's first is."""
FEWEST_COARSE_OUTPUTS = 128
"""The outputs below which 4 bits are refused. Such layers classify or route, by small margins."""
SMALLEST_TABLE = 1 / 64
"""The least share of a model's weights that a table must have. Tables of positions have less."""


class Outcome(NamedTuple):
    """What became of one weight."""

    name: str
    shape: tuple[int, ...]
    form: str
    error: float


class _Format(NamedTuple):
    bits: int
    block_size: int | None = None
    """The terms that share a scale. If None, all those of an output do."""

    def __str__(self) -> str:
        scales = f"in blocks of {self.block_size}" if self.block_size else "per channel"
        return f"int{self.bits} {scales}"


@dataclass(frozen=True)
class _Weight:
    """A weight of an op, seen as a matrix that has a row of terms for each output."""

    op: GraphOp
    value: SSAValue
    term_axes: Sequence[int]

    @property
    def order(self) -> list[int]:
        rank = spec_of(self.value).rank
        return sorted(range(rank), key=normalize_axes(self.term_axes, rank).__contains__)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape of the outputs, and that of the terms."""
        shape = concrete([spec_of(self.value).shape[axis] for axis in self.order])
        return shape[: -len(self.term_axes)], shape[-len(self.term_axes) :]

    @property
    def size(self) -> int:
        return concrete([spec_of(self.value).size])[0]

    @property
    def data(self) -> list[Data]:
        return [op for op in recipe_of(self.value) or () if isinstance(op, Data)]

    @property
    def names(self) -> list[str]:
        """The names of the op's nodes, and those that the weight had before it was folded."""
        keys = (op.key.partition("#")[0] for op in self.data if isinstance(op, Parameter))
        return [*node_names(self.op.location), *map(printable, keys)]

    def matrix(self) -> Array:
        return value_of(self.value).transpose(self.order).reshape(*map(math.prod, self.shapes))


def _matches(name: str, pattern: str) -> bool:
    """Only `*` and `?` are special, as nodes have names such as `layers[0]`."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _check_finite(weight: _Weight, matrix: Array) -> None:
    if not (is_finite := np.isfinite(matrix)).all():
        name, count = (*weight.names, "")[0], is_finite.size - np.count_nonzero(is_finite)
        cause = (
            f"cannot quantise the weight of {name!r}, of which {count} elements are NaN or infinite"
        )
        raise FusecError(f"{cause}; name it with 'keep' to leave it as it is", weight.op.location)


def _dequantized(weight: _Weight, form: _Format, found: Rounded, builder: GraphBuilder) -> Tensor:
    """Builds an expression with the weight's shape, in its working type."""
    source, (outputs, terms) = [Tensor(builder, weight.value)], weight.shapes
    integers = found.integers.reshape(*outputs, *terms[:-1], -1)
    q = stored_beside(source, "integers", integers)
    q = q.apply(Unpack, signed=True) if form.bits == 4 else q
    if form.block_size:
        scale = stored_beside(source, "scales", found.scales.reshape(*outputs, -1))
        wide = q.apply(Dequantize, scale, axis=-1, block_size=form.block_size)
    else:
        shape = outputs if len(outputs) == 1 else (*outputs, *(1 for _ in terms))
        wide = q.apply(
            Dequantize, stored_beside(source, "scales", found.scales.reshape(shape)), axis=0
        )
    return wide.transpose(np.argsort(weight.order).tolist())


class _Quantizer:
    """The choices for one module, and the record of what has been done to it."""

    def __init__(
        self, options: "QuantizeWeights", module: ModuleOp, importance: Mapping[Operation, Array]
    ) -> None:
        self.options, self.importance = options, importance
        self.block_size = options.block_size or DEFAULT_BLOCK_SIZES[options.bits]
        self.total = sum(concrete([*{x.key: x.spec.size for x in parameters_in(module)}.values()]))
        self.done: dict[object, tuple[_Format, Rounded]] = {}
        self.outcomes: list[Outcome] = []
        self.unmatched = set(options.keep)

    def wants(self, weight: _Weight, fewest: float) -> bool:
        """Returns whether the weight is stored in floats. Refuses one that should stay so."""
        kept = {x for x in self.options.keep if any(_matches(name, x) for name in weight.names)}
        self.unmatched -= kept
        data = weight.data
        if not data or not all(op.spec.dtype.is_float for op in (weight.op, *data)):
            return False
        if kept:
            raise Refusal(f"it is kept by '{min(kept)}'")
        if weight.size < fewest:
            raise Refusal("the weight is too small to matter")
        for use in (use for op in data for use in uses_beyond_widening(op.result)):
            if not (is_as_weight(use) or is_as_table(use)):
                raise Refusal(f"{use.operation.name} needs the weight as floats")
        return True

    def format_of(self, weight: _Weight, has_product: bool, is_sensitive: bool) -> _Format:
        _, terms = weight.shapes
        block_size = math.gcd(terms[-1], self.block_size)
        if not has_product or len(terms) > 1 or block_size < min(BLOCK_SIZES):
            return _Format(8)
        bits = 8 if is_sensitive else self.options.bits
        has_blocks = bits == 4 or self.options.activations or self.options.block_size
        return _Format(bits, block_size if has_blocks else None)

    def quantized(self, weight: _Weight, form: _Format) -> tuple[_Format, Rounded]:
        """Rounds a weight, unless an equal one has been, whose integers it then takes."""
        matrix = np.ascontiguousarray(weight.matrix())
        if (key := (digest_of(matrix), len(weight.term_axes))) not in self.done:
            _check_finite(weight, matrix)
            length = form.block_size or matrix.shape[1]
            self.done[key] = (
                form,
                rounded(matrix, form.bits, length, self.importance.get(weight.op)),
            )
        form, found = self.done[key]
        name = (*weight.names, weight.op.name)[0]
        self.outcomes.append(Outcome(name, matrix.shape, str(form), found.error))
        return form, found


class QuantizeTable(Pattern[Gather]):
    """gather(table, i) = gather(dequantize(q, scale), i), in 8 bits.

    A row is one token's whole meaning, so its error is not averaged away as a layer's is.
    """

    root = Gather

    def __init__(self, quantizer: _Quantizer) -> None:
        self.quantizer = quantizer

    def rewrite(self, op: Gather, rewriter: PatternRewriter) -> None:
        table, *positions = op.operands
        weight = _Weight(op, table, range(len(positions), spec_of(table).rank))
        fewest = max(FEWEST_WEIGHTS, SMALLEST_TABLE * self.quantizer.total)
        if not weight.term_axes or not self.quantizer.wants(weight, fewest):
            return
        if math.prod(weight.shapes[1]) < min(BLOCK_SIZES):
            raise Refusal("its rows are too short to share a scale")
        form = self.quantizer.format_of(weight, has_product=True, is_sensitive=True)
        builder = GraphBuilder(rewriter.insert, op.location)
        wide = _dequantized(weight, *self.quantizer.quantized(weight, form), builder)
        rows = like(op, [wide, *(Tensor(builder, x) for x in positions)])
        rewriter.replace(op, [], [rows.cast(op.spec.dtype).value])


class QuantizeLayer(Pattern[GraphOp]):
    """layer(x, w) = layer(x, dequantize(q, scale)). A product may round x in the same blocks."""

    root = LAYERS

    def __init__(self, quantizer: _Quantizer) -> None:
        self.quantizer = quantizer

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if (layer := layer_of(op)) is None or not layer.reduction_axes:
            return
        weight = _Weight(op, layer.weight, layer.reduction_axes)
        if not self.quantizer.wants(weight, FEWEST_WEIGHTS):
            return
        is_sensitive = math.prod(weight.shapes[0]) < FEWEST_COARSE_OUTPUTS
        form = self.quantizer.format_of(weight, isinstance(op, MatMul), is_sensitive)
        form, found = self.quantizer.quantized(weight, form)
        builder = GraphBuilder(rewriter.insert, op.location)
        x = self._input(layer, form, builder)
        bias = None if layer.bias is None else Tensor(builder, layer.bias).widen()
        y = layer.rebuilt(x, _dequantized(weight, form, found, builder), bias, headroom=1)
        rewriter.replace(op, [], [y.cast(op.spec.dtype).value])

    def _input(self, layer: Layer, form: _Format, builder: GraphBuilder) -> Tensor:
        x = Tensor(builder, layer.x).widen()
        if not (
            self.quantizer.options.activations and form.block_size and isinstance(layer.op, MatMul)
        ):
            return x
        if layer.weight_position:
            return rounded_in_blocks(x, form.block_size)
        return swapped(rounded_in_blocks(swapped(x), form.block_size))


@dataclass(frozen=True)
class QuantizeWeights(ModulePass):
    """Quantises weights to 8 or 4 `bits`, apart from those whose names match a pattern in `keep`.

    With `activations`, matrix products also round their inputs to 8 bits as they run.
    """

    name = "quantize-weights"
    bits: int = 8
    block_size: int | None = None
    activations: bool = False
    keep: tuple[str, ...] = ()

    def check(self) -> None:
        if self.bits not in DEFAULT_BLOCK_SIZES:
            raise FusecError(f"'bits' must be 8 or 4, not {self.bits}", f"the pass {self.name}")
        if self.block_size not in (None, *BLOCK_SIZES):
            cause = f"the block size must be one of {list(BLOCK_SIZES)}, not {self.block_size}"
            raise FusecError(cause, f"the pass {self.name}")

    def quantize(self, module: ModuleOp, importance: Mapping[Operation, Array]) -> list[Outcome]:
        """Does the pass. `importance` may have the mean squares of the terms of layers' inputs."""
        self.check()
        quantizer = _Quantizer(self, module, importance)
        patterns: list[Pattern[Any]] = [QuantizeTable(quantizer), QuantizeLayer(quantizer)]
        for pattern in patterns:
            remarks.record_fired(type(pattern).__name__, 0)
            apply_patterns(module, [pattern])
        for name in sorted(quantizer.unmatched):
            raise FusecError(f"cannot keep '{name}': no layer or table has such a name")
        ShareParameters().apply(Context(), module)
        return quantizer.outcomes

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.quantize(op, {})
