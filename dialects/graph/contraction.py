"""Sums of products: what matrix products and convolutions are made of."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from xdsl.ir import Attribute, Operation, SSAValue

from fusec.dialects.dots import DOT, DOTS
from fusec.dialects.dtypes import BOOL, BY_NAME, F32, F64, I32, Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, concrete, require_kind
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import FLOATS, NUMBERS
from fusec.dialects.graph.elementwise import INTEGERS as WHOLE
from fusec.dialects.graph.moves import repeated, tiled
from fusec.dialects.index import Index, Indices, exact_quotient, product
from fusec.dialects.lazy import cached_property
from fusec.dialects.op import FLAG, INTEGER, INTEGERS, list_of, one_of, optional, param
from fusec.dialects.scalar import Scalar, where
from fusec.dialects.tensors import Spec, broadcast_shapes, normalize_axes, tensor_type

BLOCKED = one_of("rows", "streamed", "terms")
_ROLES = {"zero": WHOLE, "scale": FLOATS, "row_scale": FLOATS, "start": WHOLE}
"""The further operands that a contraction may have, and the kinds of their elements."""
Value = TypeVar("Value", Scalar, Tensor)


def _factors(operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
    """Returns the two factors, dropping the flag operand that older IR text may have."""
    has_flag = len(operands) == 3 and operands[2].type == tensor_type(Spec((), BOOL))
    return operands[:2] if has_flag else operands


class Contract(GraphOp):
    """The sum over `axes` of the product of two operands of one rank, which broadcast.

    Products are not rounded on their own, and the order of the sum is unspecified but fixed.
    The result is laid out row-major. Its last axis runs across the lanes of vectors, `lanes` of
    them at a time once the second operand has been packed for that.

    With an `accumulator`, the operands may be narrower, and are widened in registers. Without one,
    16-bit floats are refused. A `dot` instruction multiplies neighbouring terms together. One
    that `flushes` may take subnormals for zeros, as the instructions for bf16 do.

    `roles` names any further operands, which decode the second. It is less its `"zero"`, and times
    its `"scale"`, and then `rounds_to` a 16-bit float. If it has `nibbles`, runs of that many terms
    along the last axis come from the low and the high halves of its bytes in turn. With a
    `"row_scale"` too, the integer products along the last axis are first added exactly, to any
    `"start"`, and both scales multiply that sum.

    If the operands are `paired`, each i32 of theirs holds two terms of 16 bits.

    One that is `blocked` belongs to a chain of products whose middle is too large to store. The
    chain works on a block of this one's `"rows"` at a time, or of its `"terms"`. A `"streamed"` one
    goes by rows too, and its second operand is read or computed as it goes, with no packed copy.

    If it is `upper`, the results below the diagonal of the last two axes may have any value.
    """

    name = "graph.contract"
    arity = range(2, 3 + len(_ROLES))
    axes = param(INTEGERS)
    lanes = optional(INTEGER)
    accumulator = optional(one_of("f32", "i32"))
    dot = optional(DOT)
    flushes = param(FLAG, False)
    roles = param(list_of(f"a list of {', '.join(_ROLES)}", one_of(*_ROLES)), ())
    rounds_to = optional(one_of("f16", "bf16"))
    nibbles = optional(INTEGER)
    paired = param(FLAG, False)
    blocked = optional(BLOCKED)
    upper = param(FLAG, False)

    def restated(self, first: Tensor, *others: Tensor, **changes: Any) -> Tensor:
        """Builds a contraction like this one, on other operands."""
        return first.apply(Contract, *others, **self.stated | changes)

    @property
    def group(self) -> int:
        """The terms that one instruction multiplies in each lane."""
        return DOTS[self.dot].group if self.dot else 1

    @property
    def is_mixed(self) -> bool:
        """Whether the operands may differ in type from the result, or hold several terms each."""
        return self.accumulator is not None or self.paired

    @property
    def decodes(self) -> bool:
        """Whether a term is more than the product of the operands' elements."""
        return bool(self.roles or self.nibbles is not None or self.rounds_to)

    @property
    def is_mergeable(self) -> bool:
        return self.blocked is None  # A result that two chains shared would have to be stored.

    @classmethod
    def from_syntax(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], params: dict[str, Any]
    ) -> Self:
        return super().from_syntax(_factors(operands), types, params)

    @classmethod
    def create(cls, *, operands: Sequence[SSAValue] = (), **rest: Any) -> Self:
        return super().create(operands=_factors(operands), **rest)

    @property
    def domain(self) -> Indices:
        return broadcast_shapes(*(x.shape for x in self.operand_specs))

    @cached_property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(sorted(normalize_axes(self.axes, len(self.domain))))

    def kept(self, per_axis: Indices) -> Indices:
        """Returns the entries of a per-axis tuple for the axes that are not reduced."""
        return tuple(item for axis, item in enumerate(per_axis) if axis not in self.reduced_axes)

    @property
    def long_axes(self) -> list[int]:
        """The result's axes that are longer than 1, numbered as in the domain."""
        return [a for a, size in enumerate(self.domain) if size != 1 and a not in self.reduced_axes]

    @property
    def row_axes(self) -> list[int]:
        """The long axes before the last, along which the second operand is reused."""
        return [axis for axis in self.long_axes[:-1] if self.operand_specs[1].shape[axis] == 1]

    def size_along(self, axes: Sequence[int]) -> Index:
        domain = self.domain
        return product(domain[axis] for axis in axes)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        a, b, *others = operands
        if len(others) != len(self.roles) or len({*self.roles}) != len(others):
            raise FusecError("needs two operands, and one more for each of its distinct 'roles'")
        if self.accumulator is None:
            require_kind(NUMBERS, a, b)
        dtype = BY_NAME[self.accumulator] if self.accumulator else a.dtype
        if {x.rank for x in operands} != {a.rank} or dtype.working is not dtype:
            raise FusecError(f"needs one rank, and floats of 32 bits or more, got {a} and {b}")
        if self.lanes is not None and not 1 < self.lanes <= 64:
            raise FusecError(f"'lanes' must be from 2 to 64, not {self.lanes}")
        if self.upper and len(self.kept(self.domain)) < 2:
            raise FusecError("'upper' needs a result with rows and columns")
        if self.paired and (a.dtype is not I32 or self.lanes is None or self.accumulator):
            raise FusecError("only packed operands of type i32 can be paired")
        if self.accumulator or self.dot or self.decodes:
            self._check_precisions(dtype, a, b, dict(zip(self.roles, others, strict=True)))
        return [Spec(self.kept(self.domain), dtype)]

    def _check_precisions(self, dtype: DType, a: Spec, b: Spec, others: dict[str, Spec]) -> None:
        if self.accumulator is None or max(a.dtype.bits, b.dtype.bits) > 32:
            raise FusecError("mixed precision needs an 'accumulator', and at most 32 bits")
        has_runs = "row_scale" in others
        require_kind(NUMBERS if dtype.is_float and not has_runs else WHOLE, a)
        require_kind(NUMBERS if dtype.is_float and not self.decodes else WHOLE, b)
        for role, operand in others.items():
            require_kind(_ROLES[role], operand)
        if "zero" in others and others["zero"].dtype.bits > 8:
            raise FusecError(f"a 'zero' must have 8 bits, got {others['zero']}")
        if ("scale" in others) != (dtype.is_float and self.decodes):
            raise FusecError("a decoded operand has a 'scale' exactly if the accumulator is f32")
        if ("start" in others and not has_runs) or (self.rounds_to and has_runs):
            raise FusecError("a 'start' needs a 'row_scale', and 'rounds_to' cannot have one")
        if self.dot:
            kind = DOTS[self.dot]
            suits = a.dtype is kind.first and b.dtype.bits <= kind.second.bits
            suits &= b.dtype.is_float == (b.dtype is kind.second is DOTS["bf16"].second)
            if not suits or kind.accumulator is not (I32 if has_runs else dtype):
                raise FusecError(f"a dot of {self.dot} does not suit {a}, {b} and {dtype}")
        if has_runs or self.nibbles is not None:
            self._check_runs(b, [x for role, x in others.items() if role != "zero"] * has_runs)

    def _check_runs(self, b: Spec, constant: list[Spec]) -> None:
        """Checks the last axis, along which the `constant` operands must not vary."""
        length, unit = self.domain[-1:], self.group
        if self.nibbles is not None and (self.nibbles != unit or b.dtype.bits != 8):
            raise FusecError(f"'nibbles' must be {unit} here, and needs bytes")
        multiple = unit * (2 if self.nibbles else 1)
        is_reduced = len(self.domain) - 1 in self.reduced_axes
        if not is_reduced or b.shape[-1:] != length or not exact_quotient(length[0], multiple):
            raise FusecError(f"the last axis must be summed, and a multiple of {multiple} long")
        if constant and not (self.dot and self.lanes and isinstance(length[0], int)):
            raise FusecError(
                "a 'row_scale' needs 'lanes', a 'dot', and a last axis of fixed length"
            )
        if any(x.shape[-1] != 1 for x in constant):
            raise FusecError("the scales and the 'start' cannot vary along the last axis")

    def counters(self, index: Indices) -> list[Index]:
        """Returns the numbers that `scalar` takes after the operands' elements."""
        half = [index[-1] // self.nibbles % 2] if self.nibbles else []
        return [*half, *index[-1:] * ("start" in self.roles)]

    def _decoded(self, b: Value, others: dict[str, Value]) -> Value:
        """Returns the second factor, in the type that it is multiplied in."""
        if not self.dot and not self.decodes:
            return b.cast(self.spec.dtype)
        is_signed, b = b.dtype.kind == "i", b.cast(DOTS[self.dot].second if self.dot else I32)
        low = others["half"].cast(b.dtype) * 4 if self.nibbles else None
        if low is not None and not self.dot and "scale" in others:
            b = _float_of_nibble(b, low, is_signed, others.get("zero"))
        else:
            if low is not None:
                above = b.dtype.bits - 4
                b = b << above - low >> above if is_signed else b >> low & 15
            b = b - others["zero"].cast(b.dtype) if "zero" in others else b
        if "scale" in others and "row_scale" not in others:
            b = b.cast(F32) * others["scale"].cast(F32)
        return b.cast(BY_NAME[self.rounds_to]).cast(F32) if self.rounds_to else b

    def scalar(self, *operands: Scalar) -> Scalar:
        """Returns one term of the sum."""
        a, b, *rest = operands
        others = dict(zip((*self.roles, *["half"] * bool(self.nibbles)), rest, strict=False))
        dtype = I32 if "row_scale" in others else self.spec.dtype
        term = a.cast(dtype) * self._decoded(b, others).cast(dtype)
        if "start" in others:
            term += where(rest[-1].equals(0), others["start"].cast(I32), 0)
        return _scaled(term, others)

    def second_factor(self, builder: GraphBuilder) -> Tensor:
        """Builds the decoded second operand. With a `"row_scale"`, it is not yet scaled."""
        b, *rest = (Tensor(builder, x) for x in self.operands[1:])
        others = dict(zip(self.roles, rest, strict=True))
        if self.nibbles:
            halves = repeated(builder.iota(2, I32), 0, self.nibbles)
            others["half"] = tiled(halves, [b.shape[-1] // (2 * self.nibbles)])
        return self._decoded(b, others)

    def expand(
        self, insert: Callable[[Operation], object], known: dict[object, GraphOp] | None = None
    ) -> list[SSAValue]:
        """Builds the same sum from contractions whose operands have the type of their results."""
        builder = GraphBuilder(insert, self.location, known)
        a, b, *rest = (Tensor(builder, x) for x in self.operands)
        if self.paired:
            halves = (a >> 16, b >> 16), (a << 16 >> 16, b << 16 >> 16)
            high, low = (x.apply(Contract, y, axes=self.axes) for x, y in halves)
            return [(high + low).value]
        others, b = dict(zip(self.roles, rest, strict=True)), self.second_factor(builder)
        if "row_scale" not in others:
            dtype = self.spec.dtype
            return [a.cast(dtype).apply(Contract, b.cast(dtype), axes=self.axes).value]
        sums = a.cast(I32).apply(Contract, b.cast(I32), axes=(-1,))
        sums = sums.reshape((*sums.shape, 1))
        if "start" in others:
            sums += others["start"].cast(I32)
        return [_scaled(sums, others).sum(self.axes).value]

    def evaluate(self, *operands: Array, widens: bool = True) -> Array:
        """Computes the result of one that is not mixed."""
        wide = (F64 if self.spec.dtype is F32 and widens else self.spec.dtype).numpy
        total = 0 + self._total(*(x.astype(wide) for x in operands))  # A sum starts from +0.0.
        return np.asarray(total).astype(self.spec.dtype.numpy).reshape(concrete(self.spec.shape))

    def _total(self, *operands: Array) -> Array:
        domain = concrete(self.domain)
        long = [axis for axis, size in enumerate(domain) if size != 1]
        arguments: list[Array | list[int]] = []
        for x in operands:
            # Unless broadcast, einsum sums the other operand first, and misses inf - inf = NaN.
            summed = [domain[a] if a in self.reduced_axes else n for a, n in enumerate(x.shape)]
            x = np.broadcast_to(x, summed)
            own = [number for number, axis in enumerate(long) if x.shape[axis] != 1]
            arguments += [x.squeeze(), own]
        kept = [long.index(axis) for axis in self.long_axes]
        return np.asarray(np.einsum(*arguments, kept, optimize=True))


def _float_of_nibble(x: Value, low: Value, is_signed: bool, zero: Value | None) -> Value:
    """Returns the four bits from `low` on, less the zero point, with no shift or conversion.

    They are put into a power of two that is so large that bit `low` of it is worth 1.
    """
    power, sign = 150 - low << 23, 8 * is_signed
    origin = power.bitcast(F32) + sign
    origin = origin if zero is None else origin + zero.cast(F32)
    return (x & low.like(15) << low ^ (power | low.like(sign) << low)).bitcast(F32) - origin


def _scaled(term: Value, others: dict[str, Value]) -> Value:
    if "row_scale" not in others:
        return term
    return term.cast(F32) * (others["row_scale"].cast(F32) * others["scale"].cast(F32))


OPS = (Contract,)
