"""Winograd's 3x3 convolution, which takes 16 products for 2x2 outputs or 36 for 4x4.

    outputs = A [ sum over channels of (G weights G') * (B inputs B') ] A'

The matrices come from evaluating polynomials at a few points. All of it is written in primitives,
and scheduled like any other graph. An infinity or NaN would spread through its whole tile, so any
output that is not finite is taken from the plain convolution, which runs only if there is one.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from fusec.dialects.dtypes import F32, F64, Array
from fusec.dialects.function import estimate, functions
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import AnyOf
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.moves import narrowed, picked, stacked
from fusec.dialects.graph.parameters import parameters_in
from fusec.dialects.graph.sources import Constant
from fusec.dialects.index import Index, ceildiv
from fusec.dialects.nn.convolution import Conv, convolved
from fusec.dialects.nn.windowed import Axis, padded
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import Spec
from fusec.transforms.constants import folded, is_constant
from fusec.transforms.patterns import Identity, apply_patterns

TAPS = 3
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each side of tile. These lose less to rounding than whole numbers do."""
FEWEST_CHANNELS = 32
TRANSFORM_COST = 40
"""Of an element on its way in or out, in products."""
FEWEST_TILES = 16
"""With fewer, the time goes to reading the weights."""
MOST_GROWTH, FREE_BYTES = 0.3, 8 << 20
"""The transformed weights may add this share to all the parameters, or else this much."""


class _Matrices(NamedTuple):
    inputs: Array
    weights: Array
    outputs: Array


@cache
def matrices_for(side: int) -> _Matrices:
    """The last point is infinity."""
    points = np.array(POINTS[side], np.float64)
    others = [np.delete(points, number) for number in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    inputs = [np.append(polynomial.polyfromroots(rest), 0) for rest in others]
    return _Matrices(
        np.vstack([*inputs, polynomial.polyfromroots(points)]),
        np.vstack([np.vander(points, TAPS, True) / scales[:, None], np.eye(TAPS)[-1]]),
        np.vstack([np.vander(points, side, True), np.eye(side)[-1]]).T,
    )


def combination(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    total: Tensor = reduce(operator.add, (x if f == 1 else x * f for x, f in terms if f))
    return total


def _in_pairs(matrix: Array, parts: Sequence[Tensor]) -> list[Tensor]:
    """The matrix times the parts. The rows for opposite points share their even and odd terms."""
    first, *middle, last = (list(zip(parts, row, strict=True)) for row in matrix.tolist())
    halves = ((combination(row[2::2]), combination(row[1::2])) for row in middle[::2])
    pairs = (each for even, odd in halves for each in (even + odd, even - odd))
    return [combination(first), *pairs, combination(last)]


def _from_pairs(matrix: Array, parts: Sequence[Tensor]) -> list[Tensor]:
    """The matrix times the parts. Those for opposite points are added, or subtracted, first."""
    first, *middle, last = parts
    pairs = list(zip(middle[::2], middle[1::2], strict=True))
    folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        combination(zip([first, *folded[power % 2], last], [row[0], *row[1::2]], strict=True))
        for power, row in enumerate(matrix.tolist())
    ]


def _taps(x: Tensor, axis: int, side: int, count: Index) -> list[Tensor]:
    """For each place in a tile, that element of every tile."""
    return [narrowed(x, axis, at, count, side) for at in range(side + 2)]


def unstacked(x: Tensor) -> list[Tensor]:
    return [picked(x, 0, at) for at in range(estimate(x.shape[0]))]


def input_tiles(x: Tensor, axes: Sequence[Axis], side: int) -> Tensor:
    """`[across, down, batch, rows of tiles, columns of tiles, channels]`."""
    down, across = counts = [ceildiv(axis.windows, side) for axis in axes]
    whole = [
        axis._replace(after=axis.after + count * side - axis.windows)
        for axis, count in zip(axes, counts, strict=True)
    ]
    tiles, matrix = padded(x, whole, 0).transpose([0, 2, 3, 1]), matrices_for(side).inputs
    tiles = stacked(_in_pairs(matrix, _taps(tiles, 1, side, down)), 0)
    return stacked(_in_pairs(matrix, _taps(tiles, 3, side, across)), 0)


def outputs_of(sums: Tensor, axes: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    """The convolution, and whether any of it is not finite."""
    points, _, batch, down, across, outputs = sums.shape
    side = estimate(points) - 2
    matrix = matrices_for(side).outputs
    y = stacked(_from_pairs(matrix, unstacked(sums)), 4)
    rows = _from_pairs(matrix, unstacked(y))
    is_in_doubt = y.builder.op(AnyOf, ~reduce(operator.add, rows).apply(ew.IsFinite))
    y = stacked(rows, 2).reshape((batch, down * side, across * side, outputs))
    shape = (batch, outputs, *(axis.windows for axis in axes))
    return y.transpose([0, 3, 1, 2]).slice([0] * y.rank, shape), is_in_doubt


def _transformed_weights(weight: Tensor, matrix: Array) -> Tensor:
    """`[across, down, 1, 1, channels, outputs]`, rounded once."""
    both = np.einsum("ah,bw->bahw", matrix, matrix).reshape(-1, TAPS * TAPS)
    values = tuple(both.ravel().tolist())
    factors = weight.builder.op(Constant, spec=Spec(both.shape, F64), values=values)
    outputs, channels, *_ = weight.shape
    taps = weight.transpose([2, 3, 1, 0]).reshape((TAPS * TAPS, channels * outputs)).cast(F64)
    mixed = factors.apply(MatMul, taps).cast(F32)
    return folded(mixed.reshape((len(matrix), len(matrix), 1, 1, channels, outputs)))


def work_of_a_tile(side: int, channels: int, outputs: int) -> int:
    """In products."""
    return (side + 2) ** 2 * (channels * outputs + TRANSFORM_COST * (channels + outputs))


def _savings(op: Conv, side: int) -> int:
    """In products, for one sample."""
    outputs, channels, *_ = map(estimate, op.operand_specs[1].shape)
    height, width = map(estimate, op.spec.shape[2:])
    tiles = max(-(-height // side) * -(-width // side), FEWEST_TILES)
    plain = height * width * TAPS * TAPS * channels * outputs
    return plain - tiles * work_of_a_tile(side, channels, outputs)


def _suits(op: Conv) -> bool:
    weight = op.operand_specs[1]
    return (
        op.window == (TAPS, TAPS)
        and (op.groups, op.spec.dtype) == (1, F32)
        and is_plain(op)
        and all(axis.stride == axis.dilation == 1 for axis in op.axes)
        and op.spec.size != 0
        and is_constant(op.operands[1])
        and min(map(estimate, weight.shape[:2])) >= FEWEST_CHANNELS
    )


def _choose_sides(function: FuncOp) -> dict[Conv, int]:
    """Spends the memory that may be added where each byte saves the most."""
    stored = sum(estimate(op.spec.nbytes) for op in parameters_in(function))
    budget = max(stored * MOST_GROWTH, FREE_BYTES)
    options = [
        (
            op,
            side,
            _savings(op, side),
            estimate(op.operand_specs[1].nbytes) * (side + 2) ** 2 / TAPS**2,
        )
        for op in function.body.ops
        if isinstance(op, Conv) and _suits(op)
        for side in POINTS
    ]
    chosen: dict[Conv, tuple[int, int, float]] = {}
    for op, side, saved, size in sorted(options, key=lambda option: -option[2] / option[3]):
        _, had_saved, had_size = chosen.get(op, (0, 0, 0))
        if saved > had_saved and size - had_size <= budget:
            chosen[op], budget = (side, saved, size), budget - size + had_size
    return {op: side for op, (side, _, _) in chosen.items()}


class UseWinograd(Identity[Conv]):
    root = Conv

    def __init__(self, sides: dict[Conv, int]) -> None:
        self.sides = sides

    def equivalent(self, op: Conv, *operands: Tensor) -> Tensor | None:
        if (side := self.sides.get(op)) is None:
            return None
        x, weight, *bias = operands
        weights = _transformed_weights(weight, matrices_for(side).weights)
        y, is_wanted = outputs_of(input_tiles(x, op.axes, side).apply(MatMul, weights), op.axes)
        plain = convolved(x, weight, op.axes, 1, is_wanted)
        return op.finished(select(y.apply(ew.IsFinite), y, plain), bias)[0]


@dataclass(frozen=True)
class CpuWinograd(ModulePass):
    """Uses Winograd's method for the 3x3 convolutions with constant weights that gain from it."""

    name = "cpu-winograd"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            if sides := _choose_sides(function):
                apply_patterns(function, [UseWinograd(sides)])
