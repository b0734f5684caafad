"""LLVM types, constants and intrinsics, and index expressions as LLVM values."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir
from xdsl.ir import Attribute

from fusec.dialects.dtypes import BF16, F16, F32, F64, DType
from fusec.dialects.index import (
    Call,
    Index,
    Monomial,
    coefficient,
    from_terms,
    names,
    substitute,
    terms,
)
from fusec.dialects.loop import LANE
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import describe

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()

# A bfloat16 is only ever moved or reinterpreted here; expand-math has rewritten its conversions.
_FLOATS = {F16: ir.HalfType(), BF16: ir.IntType(16), F32: ir.FloatType(), F64: ir.DoubleType()}
_NARROW_LIMIT = 1 << 20


def element_type(dtype: DType) -> ir.Type:
    return _FLOATS[dtype] if dtype.is_float else ir.IntType(dtype.bits)


def with_lanes(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def llvm_type(type_: Attribute) -> ir.Type:
    dtype, lanes = describe(type_)
    return with_lanes(element_type(dtype), lanes)


def lanes_of(value: ir.Value) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


class _VectorConstant(ir.Value):  # type: ignore[misc]
    """llvmlite's own makes an object for every lane, which is slow."""

    def __init__(self, type_: ir.Type, text: str) -> None:
        self.type = type_
        self.text = text

    def get_reference(self) -> str:
        return self.text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


class _Instruction(ir.Instruction):  # type: ignore[misc]
    def descr(self, buf: list[str]) -> None:
        operands = (f"{operand.type} {operand.get_reference()}" for operand in self.operands)
        buf.append(f"{self.opname} {', '.join(operands)}\n")


def integers(element: ir.Type, values: Sequence[int]) -> ir.Value:
    text = ", ".join(f"i{element.width} {value}" for value in values)
    return _VectorConstant(ir.VectorType(element, len(values)), f"<{text}>")


def zeros(type_: ir.Type) -> ir.Value:
    is_vector = isinstance(type_, ir.VectorType)
    return _VectorConstant(type_, "zeroinitializer") if is_vector else ir.Constant(type_, None)


def _mangled(type_: ir.Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangled(type_.element)}"
    return "p0" if isinstance(type_, ir.PointerType) else str(type_.intrinsic_name)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """An IRBuilder that also evaluates index expressions, given the values of their names."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self.names: dict[str, ir.Value] = {}
        self._known: dict[tuple[ir.Block, Index, int], ir.Value] = {}
        """So that no expression is emitted twice in one block."""

    def let(self, name: str, value: ir.Value) -> None:
        if name in self.names:
            self._known.clear()
        self.names[name] = value

    def external(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, operands)

    def intrinsic(
        self, stem: str, overloads: Sequence[ir.Type], result: ir.Type, *operands: ir.Value
    ) -> ir.Value:
        name = ".".join(["llvm", stem, *map(_mangled, overloads)])
        return self.external(name, result, *operands)

    def like_operands(self, stem: str, *operands: ir.Value) -> ir.Value:
        return self.intrinsic(stem, [operands[0].type], operands[0].type, *operands)

    def add_instruction(self, instruction: ir.Instruction) -> ir.Value:
        self._insert(instruction)
        return instruction

    def freeze(self, value: ir.Value) -> ir.Value:
        """Turns poison into some value."""
        return self.add_instruction(_Instruction(self.block, value.type, "freeze", [value]))

    def shuffle(self, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
        type_ = ir.VectorType(first.type.element, len(picks))
        operands = [first, second, integers(I32, picks)]
        return self.add_instruction(_Instruction(self.block, type_, "shufflevector", operands))

    def spread(self, value: ir.Value, lanes: int) -> ir.Value:
        if lanes_of(value) == lanes:
            return value
        type_ = ir.VectorType(value.type, lanes)
        if isinstance(value, ir.Constant):
            return _VectorConstant(type_, f"splat ({value})")
        first = self.insert_element(zeros(type_), value, I32(0))
        return self.shuffle(first, first, [0] * lanes)

    def any_lane(self, mask: ir.Value) -> ir.Value:
        if lanes_of(mask) == 1:
            return mask
        return self.intrinsic("vector.reduce.or", [mask.type], I1, mask)

    def lane_step(self, index: Index) -> Index | None:
        """How the index grows from lane to lane, if it does so evenly."""
        if any(lanes_of(self.names[name]) > 1 for name in names(index) - LANE.names):
            return None
        return coefficient(index, LANE.text)

    def index(self, index: Index, lanes: int = 1) -> ir.Value:
        """The index as i64s. With one lane it is that of lane 0."""
        if (key := (self.block, index, lanes)) not in self._known:
            self._known[key] = self._sum(index, lanes)
        return self._known[key]

    def _sum(self, index: Index, lanes: int) -> ir.Value:
        if lanes > 1 and self.lane_step(index) == 0:
            return self.spread(self.index(index), lanes)
        if names(index) and (offset := terms(index).get(())):
            return self.add(self.index(index - offset, lanes), self.spread(I64(offset), lanes))
        if len(summands := sorted(terms(index).items())) > 1:
            return reduce(self.add, [self.index(from_terms(dict([x])), lanes) for x in summands])
        return self._term(*summands[0], lanes) if summands else I64(0)

    def _term(self, monomial: Monomial, scale: int, lanes: int) -> ir.Value:
        if scale == 1 and len(monomial) == 1:
            return self._factor(monomial[0], lanes)
        factors = [self.index(from_terms({(each,): 1}), lanes) for each in monomial]
        first = factors.pop() if scale == 1 and factors else self.spread(I64(scale), lanes)
        return reduce(self.mul, factors, first)

    def _factor(self, factor: str, lanes: int) -> ir.Value:
        if factor == LANE.text:
            return I64(0) if lanes == 1 else integers(I64, range(lanes))
        if not isinstance(factor, Call):
            return self.spread(self.names[factor], lanes)
        left, right = self.index(factor.left, lanes), self.index(factor.right, lanes)
        if factor.function != "floordiv":
            return self.like_operands(f"s{factor.function}", left, right)
        if isinstance(factor.right, int) and factor.right.bit_count() == 1:
            return self.ashr(left, self.index(factor.right.bit_length() - 1, lanes))
        # For a negative a, floor(a / b) is ~(~a / b).
        sign = self.ashr(left, self.index(63, lanes))
        return self.xor(self.udiv(self.xor(left, sign), right), sign)

    def holds(self, conditions: Conditions, lanes: int) -> ir.Value | None:
        """Where all the conditions are at least 0; None if that is everywhere."""
        mask = None
        for condition in conditions:
            if not isinstance(condition, int) or condition < 0:
                one = self._is_nonnegative(condition, lanes)
                mask = one if mask is None else self.and_(mask, one)
        return mask

    def _is_nonnegative(self, condition: Index, lanes: int) -> ir.Value:
        step = 0 if lanes == 1 else self.lane_step(condition)
        if step == 0:
            return self.spread(self.icmp_signed(">=", self.index(condition), I64(0)), lanes)
        if not isinstance(step, int) or abs(step) * lanes >= _NARROW_LIMIT:
            return self.icmp_signed(">=", self.index(condition, lanes), self.index(0, lanes))
        # Clamped, the comparison fits lanes of half the width.
        first = self.index(substitute(condition, {LANE.text: 0}))
        first = self.like_operands("smax", first, I64(-_NARROW_LIMIT))
        first = self.trunc(self.like_operands("smin", first, I64(_NARROW_LIMIT)), I32)
        needed = integers(I32, [-step * lane for lane in range(lanes)])
        return self.icmp_signed(">=", self.spread(first, lanes), needed)
