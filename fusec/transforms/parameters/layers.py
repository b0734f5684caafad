"""Layers: matrix products, convolutions and contractions with constant weights.

A factor here is an array that broadcasts against some tensor, and has its rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.placement import placement_of, set_placement
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import is_constant, recipe_of, stored_elements

LAYERS = (MatMul, Contract, Conv, ConvTranspose)
HEADROOM = "headroom"
"""The attribute that says how many times smaller to keep a layer's sums. See `headroom.py`."""
MOST_HEADROOM = 1 << 12
"""The largest headroom. Terms underflow that much sooner, which spares f32 results above 2^-114."""


def headroom_of(op: Operation) -> int:
    if (stated := op.attributes.get(HEADROOM)) is None:
        return 1
    value = stated.value.data if isinstance(stated, IntegerAttr) else 0
    if not 1 <= value <= MOST_HEADROOM or value.bit_count() != 1:
        cause = f"'{HEADROOM}' must be a power of two up to {MOST_HEADROOM}, not {stated}"
        raise FusecError(cause, op.location)
    return value


def like(op: GraphOp, operands: Sequence[Tensor], headroom: int = 1) -> Tensor:
    """Builds the same op, with the same placement, on other operands."""
    y = operands[0].builder.op(type(op), *operands, **op.stated)
    made = y.value.owner
    assert isinstance(made, GraphOp)
    set_placement(made, placement_of(op))
    if headroom > 1:
        made.attributes[HEADROOM] = IntegerAttr(headroom, i64)
    return y


def trimmed(factor: Array) -> Array:
    """Returns the factor without its leading axes of length 1."""
    while factor.shape[:1] == (1,):
        factor = factor.reshape(factor.shape[1:])
    return factor


@dataclass(frozen=True)
class Layer:
    op: GraphOp
    weight_position: int

    @property
    def x(self) -> SSAValue:
        return self.op.operands[1 - self.weight_position]

    @property
    def weight(self) -> SSAValue:
        return self.op.operands[self.weight_position]

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return concrete(spec_of(self.weight).shape)

    @property
    def bias(self) -> SSAValue | None:
        """The bias, if the op has it as an operand."""
        return self.op.operands[2] if len(self.op.operands) > 2 else None

    @property
    def stacking(self) -> tuple[int, int] | None:
        """The axes of the weight and of the result along which layers can be concatenated."""
        return None

    @property
    def reduction_axes(self) -> tuple[int, ...]:
        """The reduction axes of the weight."""
        raise NotImplementedError

    def for_output(self, factor: Array) -> Array | None:
        """Returns the factor of the weights that equals this factor of the result, if any does."""
        raise NotImplementedError

    def for_input(self, factor: Array) -> Array | None:
        """Returns the factor of the weights that equals this factor of x, if any does."""
        raise NotImplementedError

    def rebuilt(self, x: Tensor, weight: Tensor, bias: Tensor | None, headroom: int) -> Tensor:
        """Builds the same layer on other operands. The bias has the shape that `as_bias` gives."""
        y = like(self.op, (x, weight) if self.weight_position else (weight, x), headroom)
        return y if bias is None else y + bias

    def as_bias(self, factor: Array) -> Array:
        return trimmed(factor)

    def _fitted(self, factor: Array) -> Array | None:
        """Returns the factor at the weights' rank, or None if it would stretch them."""
        factor, shape = trimmed(factor), self.weight_shape
        pairs = zip(factor.shape[::-1], shape[::-1], strict=False)
        if factor.ndim > len(shape) or any(size not in (1, whole) for size, whole in pairs):
            return None
        return factor.reshape((1,) * (len(shape) - factor.ndim) + factor.shape)


class _MatMul(Layer):
    @property
    def stacking(self) -> tuple[int, int]:
        return (-1, -1) if self.weight_position else (-2, -2)

    @property
    def reduction_axes(self) -> tuple[int, ...]:
        return (-1 - self.weight_position,)

    def for_output(self, factor: Array) -> Array | None:
        return self._fitted(factor) if factor.shape[-1 - self.weight_position] == 1 else None

    def for_input(self, factor: Array) -> Array | None:
        is_shared = factor.shape[-1 - self.weight_position] == 1
        return self._fitted(factor.swapaxes(-1, -2)) if is_shared else None


class _Contraction(Layer):
    op: Contract

    @property
    def reduction_axes(self) -> tuple[int, ...]:
        return self.op.reduced_axes

    def for_output(self, factor: Array) -> Array | None:
        return self._fitted(np.expand_dims(factor, self.op.reduced_axes))

    def for_input(self, factor: Array) -> Array | None:
        return self._fitted(factor)


class _Convolution(Layer):
    op: Conv | ConvTranspose

    @property
    def stacking(self) -> tuple[int, int] | None:
        return (int(isinstance(self.op, ConvTranspose)), 1) if self.op.groups == 1 else None

    @property
    def reduction_axes(self) -> tuple[int, ...]:
        return (int(isinstance(self.op, Conv)), *range(2, self.op.spec.rank))

    def for_output(self, factor: Array) -> Array | None:
        return self._on_axis(factor, int(isinstance(self.op, ConvTranspose)))

    def for_input(self, factor: Array) -> Array | None:
        return self._on_axis(factor, int(isinstance(self.op, Conv)))

    def _on_axis(self, factor: Array, axis: int) -> Array | None:
        """Returns a per-channel factor along one axis of the weights.

        Axis 0 counts channels through all groups, and axis 1 within one group.
        """
        if factor.size != factor.shape[1]:
            return None
        (rows, _, *window), groups = self.weight_shape, self.op.groups
        if axis == 0 or factor.size == 1:
            return factor.reshape(-1, 1, *(1 for _ in window))
        by_row = np.repeat(factor.reshape(groups, -1), rows // groups if groups > 1 else 1, axis=0)
        return by_row.reshape(*by_row.shape, *(1 for _ in window))

    def rebuilt(self, x: Tensor, weight: Tensor, bias: Tensor | None, headroom: int) -> Tensor:
        return like(self.op, [x, weight] if bias is None else [x, weight, bias], headroom)

    def as_bias(self, factor: Array) -> Array:
        return np.broadcast_to(factor.reshape(-1), concrete(self.op.spec.shape[1:2]))


def _is_weight(value: SSAValue) -> bool:
    """Returns whether the value is a stored constant, not broadcast from a much smaller one."""
    if (recipe := recipe_of(value)) is None:
        return False
    return 0 < math.prod(concrete(spec_of(value).shape)) <= 2 * stored_elements(recipe)


def layer_of(op: object) -> Layer | None:
    if not isinstance(op, LAYERS):
        return None
    if isinstance(op, Contract) and op.lanes is not None:
        return None  # It has been packed.
    if isinstance(op, Conv | ConvTranspose):
        is_layer = _is_weight(op.operands[1]) and all(map(is_constant, op.operands[2:]))
        return _Convolution(op, 1) if is_layer else None
    kind = _MatMul if isinstance(op, MatMul) else _Contraction
    return next((kind(op, n) for n in (1, 0) if _is_weight(op.operands[n])), None)
