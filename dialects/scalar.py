"""Builds `arith` and `math` ops from Python expressions.

This is the language in which ops state their meaning for one element. It serves vectors too.
"""

from __future__ import annotations

from functools import cache, lru_cache
from math import copysign
from typing import TypeAlias, TypeVar

from xdsl.dialects import arith, math, vector
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, LocationAttr, VectorType
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import IRDLOperation

from fusec._private.xdsl import append, new_op
from fusec.dialects import lanewise
from fusec.dialects.dtypes import (
    BF16,
    BOOL,
    BY_TYPE,
    F16,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    DType,
    Number,
)
from fusec.dialects.literals import LiteralAttr

OpT = TypeVar("OpT", bound=Operation)


_OPS = {op.name: op for dialect in (arith.Arith, math.Math) for op in dialect.operations}
_OPS.update({op.name: op for op in lanewise.OPS})


@cache
def value_type(dtype: DType, lanes: int) -> Attribute:
    return dtype.scalar_type if lanes == 1 else VectorType(dtype.scalar_type, [lanes])


def describe(type_: Attribute) -> tuple[DType, int]:
    """Returns the element type and lane count of a scalar or vector type, as if signed."""
    known: dict[str, tuple[DType, int]] = vars(type_)
    if "fusec_lanes" not in known:
        if isinstance(type_, VectorType):
            known["fusec_lanes"] = BY_TYPE[type_.element_type], type_.element_count()
        else:
            known["fusec_lanes"] = BY_TYPE[type_], 1
    return known["fusec_lanes"]


@cache
def _properties(name: str, *params: tuple[str, str | bool]) -> dict[str, Attribute]:
    op_class = _OPS[name]
    if not issubclass(op_class, IRDLOperation):
        return {key: LiteralAttr(value) for key, value in params}
    declared = op_class.get_irdl_definition().properties
    found = {key: p.default_value for key, p in declared.items() if p.default_value is not None}
    if "fastmath" in declared:
        found["fastmath"] = arith.FastMathFlagsAttr("none")
    return found


@lru_cache(maxsize=1024, typed=True)
def _constant(number: Number, dtype: DType, sign_of_zero: float) -> dict[str, Attribute]:
    number = dtype.round(number)
    if dtype.is_float:
        return {"value": FloatAttr(number, dtype.scalar_type)}  # type: ignore[call-overload]
    return {"value": IntegerAttr(int(number), dtype.scalar_type, truncate_bits=True)}  # type: ignore[call-overload]


class ScalarBuilder:
    """Appends ops to a block, or inserts them before one of its ops."""

    def __init__(self, block: Block, before: Operation | None = None) -> None:
        self.block = block
        self.before = before
        self.location: LocationAttr | None = None if before is None else before.location

    def insert(self, op: OpT) -> OpT:
        if self.location is not None:
            op.location = self.location
        if self.before is None:
            append(self.block, op)
        else:
            self.block.insert_op_before(op, self.before)
        return op

    def wrap(self, value: SSAValue, dtype: DType | None = None) -> Scalar:
        signless, lanes = describe(value.type)
        return Scalar(self, value, dtype or signless, lanes)

    def constant(self, number: Number, dtype: DType, lanes: int = 1) -> Scalar:
        properties = _constant(number, dtype, number == 0 and copysign(1, number))
        op = new_op(arith.ConstantOp, (), (dtype.scalar_type,), properties)
        return Scalar(self, self.insert(op).results[0], dtype, 1).spread(lanes)


class Scalar:
    """One element, or one per lane. Python numbers beside it take its type."""

    def __init__(self, builder: ScalarBuilder, value: SSAValue, dtype: DType, lanes: int) -> None:
        self.builder = builder
        self.value = value
        self.dtype = dtype
        self.lanes = lanes

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value yet; use where()")

    @property
    def integer(self) -> int | None:
        """The value, if it is an integer constant."""
        op = self.value.owner
        if isinstance(op, arith.ConstantOp) and isinstance(op.value, IntegerAttr):
            return int(self.dtype.round(op.value.value.data))
        return None

    def like(self, other: Operand) -> Scalar:
        """Returns `other`, or a constant of this type if it is a number."""
        if isinstance(other, Scalar):
            return other
        return self.builder.constant(other, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Scalar:
        if lanes == self.lanes:
            return self
        op = new_op(vector.BroadcastOp, [self.value], [value_type(self.dtype, lanes)])
        return Scalar(self.builder, self.builder.insert(op).results[0], self.dtype, lanes)

    def apply(
        self, name: str, *others: Operand, dtype: DType | None = None, **params: str | bool
    ) -> Scalar:
        """Builds the op of this name, with this value as its first operand."""
        dtype = dtype or self.dtype
        op = new_op(
            _OPS[name],
            [self.value, *[self.like(other).value for other in others]],
            [value_type(dtype, self.lanes)],
            _properties(name, *params.items()),
        )
        return Scalar(self.builder, self.builder.insert(op).results[0], dtype, self.lanes)

    def _arithmetic(self, stem: str, other: Operand) -> Scalar:
        return self.apply(f"arith.{stem}{'f' if self.dtype.is_float else 'i'}", other)

    def __add__(self, other: Operand) -> Scalar:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Scalar:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Scalar:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Scalar:
        return self.apply("arith.divf", other)

    def __rsub__(self, other: Number) -> Scalar:
        return self.like(other) - self

    def __rtruediv__(self, other: Number) -> Scalar:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Scalar:
        if self.dtype.is_float:
            return self.apply("math.absf")
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __and__(self, other: Operand) -> Scalar:
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> Scalar:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Operand) -> Scalar:
        return self.apply("arith.xori", other)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Scalar:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Operand) -> Scalar:
        return self.apply("arith.shrsi" if self.dtype.kind == "i" else "arith.shrui", other)

    def _compare(self, relation: str, other: Operand) -> Scalar:
        if self.dtype.is_float:
            predicate = "une" if relation == "ne" else f"o{relation}"
            return self.apply("loop.compare", other, dtype=BOOL, predicate=predicate)
        if relation not in ("eq", "ne"):
            relation = ("s" if self.dtype.kind == "i" else "u") + relation
        return self.apply("loop.compare", other, dtype=BOOL, predicate=relation)

    def __lt__(self, other: Operand) -> Scalar:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Scalar:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Scalar:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Scalar:
        return self._compare("ge", other)

    def equals(self, other: Operand) -> Scalar:
        return self._compare("eq", other)

    def differs(self, other: Operand) -> Scalar:
        return self._compare("ne", other)

    def is_nan(self) -> Scalar:
        return self.differs(self)

    def is_finite(self) -> Scalar:
        return abs(self) < float("inf")

    def fma(self, factor: Operand, addend: Operand) -> Scalar:
        """Returns `self*factor + addend`, rounded once."""
        return self.apply("math.fma", factor, addend)

    @property
    def is_zero(self) -> bool:
        """Whether the value is a constant with no bit set."""
        op = self.value.owner
        if not isinstance(op, arith.ConstantOp) or not isinstance(
            op.value, FloatAttr | IntegerAttr
        ):
            return False
        return repr(op.value.value.data) in ("0", "0.0")

    def maximum(self, other: Operand) -> Scalar:
        other = self.like(other)
        return self._keeping_nan(where(self > other, self, other))

    def minimum(self, other: Operand) -> Scalar:
        other = self.like(other)
        return self._keeping_nan(where(self < other, self, other))

    def _keeping_nan(self, otherwise: Scalar) -> Scalar:
        return where(self.is_nan(), self, otherwise) if self.dtype.is_float else otherwise

    def bitcast(self, dtype: DType) -> Scalar:
        if dtype.scalar_type == self.dtype.scalar_type:
            return Scalar(self.builder, self.value, dtype, self.lanes)
        return self.apply("arith.bitcast", dtype=dtype)

    def cast(self, dtype: DType) -> Scalar:
        """Converts as NumPy does. A float outside an integer type's range gives some integer."""
        source = self.dtype
        if source is dtype:
            return self
        # NumPy rounds float64 to float16 just once; its other narrow conversions round twice.
        if (source, dtype) == (F64, F16):
            return self._rounded_to_odd().cast(dtype)
        if F32 not in (source, dtype) and not {source, dtype}.isdisjoint((F16, BF16)):
            return self.cast(F32).cast(dtype)
        if dtype is BOOL:
            return self.differs(0)
        wider = dtype.bits > source.bits
        is_signed = source.kind == "i"
        if source.is_float and dtype.is_float:
            return self.apply("arith.extf" if wider else "arith.truncf", dtype=dtype)
        if source.is_float:
            return self._truncate(dtype)
        if dtype.is_float:
            return self._convert("sitofp" if is_signed else "uitofp", dtype)
        if dtype.bits == source.bits:
            return self.bitcast(dtype)
        return self._convert(("sext" if is_signed else "zext") if wider else "trunc", dtype)

    def fitted(self, dtype: DType) -> Scalar:
        """Narrows an integer that is known to fit, so that widening it again costs nothing."""
        undone_by = "sext" if dtype.kind == "i" else "zext"
        return self.apply("loop.convert", dtype=dtype, kind="trunc", undone_by=undone_by)

    def _convert(self, kind: str, dtype: DType) -> Scalar:
        op, type_ = self.value.owner, value_type(dtype, self.lanes)
        if isinstance(op, lanewise.Convert) and (op.undone_by, op.operands[0].type) == (
            kind,
            type_,
        ):
            return self.builder.wrap(op.operands[0], dtype)
        return self.apply("loop.convert", dtype=dtype, kind=kind)

    def _rounded_to_odd(self) -> Scalar:
        """Rounds an f64 to f32 by round-to-odd, so that a second rounding is correct."""
        bits, cut = self.bitcast(U64), (1 << 29) - 1
        return ((bits | ((bits & cut) + cut)) & ~cut).bitcast(F64).cast(F32)

    def _truncate(self, dtype: DType) -> Scalar:
        """Converts a float through a signed type, so that small negatives wrap as in NumPy."""
        if dtype is U64:
            wrapped = self._convert("fptosi", I64).bitcast(dtype)
            return where(self < 0, wrapped, self._convert("fptoui", dtype))
        through = I64 if dtype.bits == 64 or dtype is U32 else I32
        return self._convert("fptosi", through).cast(dtype)


Operand: TypeAlias = Scalar | Number


def where(condition: Scalar, if_true: Operand, if_false: Operand, *, rare: bool = False) -> Scalar:
    typed = if_true if isinstance(if_true, Scalar) else if_false
    assert isinstance(typed, Scalar), "one branch must have a type"
    branches = typed.like(if_true), typed.like(if_false)
    params = {"rare": True} if rare else {}  # A default that is stored would be printed.
    return condition.apply("loop.select", *branches, dtype=typed.dtype, **params)
