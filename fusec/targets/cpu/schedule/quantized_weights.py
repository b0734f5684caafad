"""Packs quantised weights as narrow as they came, with their scales and zero points beside them.

    x @ dequantize(q)                   each weight is widened in registers, to the same float
    dequantize(blocks) @ dequantize(q)  each block is a sum of integers, times both its scales

Where the scales change from block to block, the terms become two axes: blocks, and their members.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import F32, I8, I32, U8, Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Pack, Unpack
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat, View
from fusec.dialects.graph.moves import repeated, replaced, swapped
from fusec.dialects.index import Indices, calls, ceildiv, variable
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.target import Target, target_of
from fusec.dialects.tensors import spec_of
from fusec.targets.cpu.schedule.movements import Arrangement, Moved, loops_over
from fusec.targets.cpu.schedule.narrow_operands import beneath_widening, can_dot, cast_in_memory
from fusec.targets.cpu.schedule.operand_layouts import Packing
from fusec.targets.cpu.schedule.panels import in_panels, panel_width
from fusec.transforms.constants import is_constant, value_of
from fusec.transforms.layout_analysis import is_channelwise
from fusec.transforms.patterns import producer

LARGEST_PADDED_SCALE = 256
"""With a scale below this, a weight that only pads a block is finite, even as an f16."""


def _has_nibbles(value: SSAValue) -> bool:
    if isinstance(op := value.owner, View | Concat):
        return all(map(_has_nibbles, op.operands[: 1 if isinstance(op, View) else None]))
    return isinstance(op, Unpack)


def _in_blocks(x: Tensor, block: int | None) -> Tensor:
    if block is None:
        return x
    count = ceildiv(x.shape[-1], block)
    return x.pad_last(count * block - x.shape[-1], 0).reshape((*x.shape[:-1], count, block))


class _Dequantized(NamedTuple):
    """An operand that is views of an `nn.dequantize` of bytes, which may be rounded to 16 bits."""

    op: Dequantize
    moved: Moved
    shape: Indices
    rounds_to: str | None

    @classmethod
    def of(cls, value: SSAValue) -> Self | None:
        moved, rounds_to = Moved.of(value), None
        if (narrow := beneath_widening(value)) and (cast := producer(narrow.base, ew.Cast)):
            moved, rounds_to = Moved.of(cast.operands[0], narrow.steps), cast.spec.dtype.name
            if not cast.spec.dtype.is_float:
                return None
        if (op := producer(moved.base, Dequantize)) is None or op.spec.dtype is not F32:
            return None
        q, _, *zero = op.operand_specs
        if moved.is_padded or q.dtype.bits != 8 or any(x.dtype is not q.dtype for x in zero):
            return None
        return cls(op, moved, spec_of(value).shape, rounds_to)

    def integers(self, beside: Tensor) -> Tensor:
        return self.moved.rebuilt(Tensor(beside.builder, self.op.operands[0]))

    def blocks(self) -> list[int]:
        """Returns the lengths of the runs of terms that may share a scale, longest first."""
        index = loops_over(self.shape)[1]
        at = self.op.parameter_index(1, self.moved.source(index))
        divisors = {x.right for each in at for x in calls(each) if str(index[-1]) in x.names}
        return sorted((n for n in divisors if isinstance(n, int) and n > 1), reverse=True)

    def parameters(self, block: int | None) -> list[Arrangement] | None:
        """Returns the scale and any zero point, if neither changes within such a block."""
        *others, length = self.shape
        shape = self.shape if block is None else (*others, ceildiv(length, block), block)
        extents, index = loops_over(shape)
        if block is not None:
            index = (*index[:-2], index[-2] * block + variable(list(extents)[-1]))
        at = self.moved.source(index)
        found = [
            Arrangement.of(x, self.op.parameter_index(number, at), extents)
            for number, x in enumerate(self.op.operands[1:], 1)
        ]
        arranged = [x for x in found if x and (block is None or not x.varies_along(-1))]
        return arranged if len(arranged) == len(found) else None


class _Weights(NamedTuple):
    """Integers of so many `bits`, and their zero points, with an axis for each of the product's."""

    q: Tensor
    zero: Tensor | None
    bits: int

    @property
    def least(self) -> int:
        return -(1 << self.bits - 1) if self.q.dtype is I8 else 0

    def zero_points(self) -> Array:
        """Returns the distinct zero points, counted from the least integer."""
        given = np.unique(value_of(self.zero.value)) if self.zero else np.zeros(1)
        return given.astype(np.int64) - self.least

    def centred(self) -> Self:
        """Returns signed integers with no zero point, if the weights are symmetric."""
        middle = 1 << self.bits - 1
        if self.zero_points().tolist() != [middle]:
            return self
        return self._replace(q=(self.q - (middle + self.least)).cast(I8), zero=None)

    def for_dots(self, target: Target) -> tuple[Self, str, int]:
        """Returns the weights for the best dot instruction, its kind, and how much each has gained.

        x86 needs one factor unsigned. The same gain for every weight is cheap to take off again.
        """
        points, kind = self.zero_points(), "i8_ui5" if self.bits == 4 else "i8_ui8"
        is_close = self.bits == 4 and points.min() >= 0 and points.max() <= 15
        if can_dot(target, kind) and (len(points) == 1 or is_close):
            q = (self.q - self.least).cast(U8)
            if len(points) == 1 or self.zero is None:
                return self._replace(q=q, zero=None), kind, int(points[0])
            return self._replace(q=q, zero=(self.zero - (self.least + 15)).cast(U8)), kind, 15
        centred = self.centred()
        is_signed = is_close or (centred.zero is None and centred.q.dtype is I8)
        return centred, "i8" if is_signed and can_dot(target, "i8") else "i16", 0


class PackQuantized(Packing):
    """contract(a, dequantize(q, scale, zero)) = contract(a, q, zero, scale), with `roles`."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.is_mixed or is_channelwise(op):
            return None
        a, b = operands
        if (weights := _Dequantized.of(b.value)) is None or not is_constant(b.value):
            return None
        length = b.shape[-1]
        if op.reduced_axes[-1] != b.rank - 1 or a.shape[-1] != length or length == 1:
            return None
        if not weights.rounds_to and (rows := _Dequantized.of(a.value)):
            for run in rows.blocks():
                if y := self._of_integers(op, a, rows, weights, run):
                    return y
        for block in (None, *weights.blocks()):
            if found := self._arranged(a, weights, block):
                x = _in_blocks(cast_in_memory(a, F32), block)
                narrow, scale = found[0].centred(), found[1]
                return self._packed(op, x, narrow, {"scale": scale}, rounds_to=weights.rounds_to)
        return None

    def _arranged(
        self, a: Tensor, weights: _Dequantized, block: int | None
    ) -> tuple[_Weights, Tensor] | None:
        """Returns the weights and their scales with the terms in such blocks, if they can be."""
        if (parameters := weights.parameters(block)) is None:
            return None
        if block and a.shape[-1] % block != 0:
            is_finite = (abs(value_of(parameters[0].value)) < LARGEST_PADDED_SCALE).all()
            if Moved.of(a.value).repeats or not is_finite:
                return None
        scale, zero, *_ = *(x.viewed(a) for x in parameters), None
        assert scale is not None
        bits = 4 if _has_nibbles(weights.op.operands[0]) else 8
        return _Weights(_in_blocks(weights.integers(a), block), zero, bits), scale

    def _of_integers(
        self, op: Contract, a: Tensor, rows: _Dequantized, weights: _Dequantized, block: int
    ) -> Tensor | None:
        is_symmetric = len(rows.op.operands) == 2 and rows.op.operand_specs[0].dtype is I8
        if not is_symmetric or rows.rounds_to or block % 8 or not (own := rows.parameters(block)):
            return None
        if (found := self._arranged(a, weights, block)) is None:
            return None
        narrow, kind, gain = found[0].for_dots(target_of(op))
        x = _in_blocks(rows.integers(a), block)
        others = {"scale": found[1], "row_scale": own[0].viewed(a)}
        if gain:
            others["start"] = x.cast(I32).sum([-1], keepdims=True) * -gain
        return self._packed(op, cast_in_memory(x, DOTS[kind].first), narrow, others, dot=kind)

    def _packed(
        self, op: Contract, a: Tensor, weights: _Weights, others: dict[str, Tensor], **params: Any
    ) -> Tensor:
        q, lanes, columns = weights.q, panel_width(op), op.long_axes[-1]
        terms = (*op.reduced_axes, *range(len(op.domain), q.rank))
        group = DOTS[params["dot"]].group if "dot" in params else 1
        *outer, length = q.shape
        if weights.bits == 4 and length % (2 * group) == 0:
            runs = q.reshape((*outer, length // (2 * group), 2, group))
            pairs = swapped(runs).apply(Pack).cast(q.dtype).reshape((*outer, length // 2))
            pairs = in_panels(pairs, columns, terms, lanes, group)
            pairs = pairs.reshape(replaced(runs.shape, -2))
            q = repeated(pairs, pairs.rank - 2, 2).reshape(q.shape)
            params["nibbles"] = group
        else:
            q = in_panels(q, columns, terms, lanes, group)
        others = others if weights.zero is None else {"zero": weights.zero, **others}
        for role in ("zero", "scale"):
            if role in others and others[role].shape[columns] != 1:
                others[role] = in_panels(others[role], columns, terms, lanes)
        params |= {"axes": terms, "lanes": lanes, "roles": tuple(others)}
        return op.restated(a, q, *others.values(), accumulator=F32.name, **params)
