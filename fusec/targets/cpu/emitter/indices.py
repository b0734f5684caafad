"""Emits index expressions and conditions as LLVM values."""

from functools import partial, reduce

from fusec.dialects.index import (
    Call,
    Expr,
    Index,
    Monomial,
    coefficient,
    from_terms,
    names,
    substitute,
    terms,
)
from fusec.dialects.lazy import cached_property
from fusec.dialects.loop import LANE
from fusec.dialects.ranges import Conditions
from fusec.dialects.target import Target
from fusec.targets.cpu.emitter.text import I32, I64, Function, Value, integers

_NARROW_LIMIT = 1 << 20


class Builder(Function):
    """A function that also evaluates index expressions, given the values of their names."""

    target: Target

    @cached_property
    def names(self) -> dict[str, Value]:
        return {}

    @cached_property
    def extents(self) -> dict[str, Index]:
        """The bound on each position from data whose lanes may lie close together."""
        return {}

    def varying(self, index: Index) -> set[str]:
        """Returns the index's names whose values differ from lane to lane."""
        return {x for x in names(index) if x == LANE.text or self.names[x].type.lanes > 1}

    def let(self, name: str, value: Value) -> None:
        if name in self.names:
            keys = (key for key in self.known if isinstance(key, tuple))
            stale = [k for k in keys if any(isinstance(x, Expr) and name in x.names for x in k)]
            for key in stale:
                del self.known[key]
        self.names[name] = value

    def lane_step(self, index: Index) -> Index | None:
        """Returns the index's stride from lane to lane, or None if it has no single one."""
        if self.varying(index) - LANE.names:
            return None
        return coefficient(index, LANE.text)

    def index(self, index: Index, lanes: int = 1) -> Value:
        """Returns the index in each lane, as i64. With one lane it is that of lane 0."""
        if isinstance(index, int):
            return self.spread(I64(index), lanes)
        if (key := (index, lanes)) not in self.known:
            self.known[key] = self._sum(index, lanes)
        return self.known[key]

    def _sum(self, index: Index, lanes: int) -> Value:
        if lanes > 1 and self.lane_step(index) == 0:
            return self.spread(self.index(index), lanes)
        if offset := terms(index).get(()):
            return self.binary(
                "add", self.index(index - offset, lanes), self.spread(I64(offset), lanes)
            )
        if len(summands := sorted(terms(index).items())) > 1:
            parts = [self.index(from_terms(dict([x])), lanes) for x in summands]
            return reduce(partial(self.binary, "add"), parts)
        return self._term(*summands[0], lanes)

    def _term(self, monomial: Monomial, scale: int, lanes: int) -> Value:
        if scale == 1 and len(monomial) == 1:
            return self._factor(monomial[0], lanes)
        factors = [self.index(from_terms({(each,): 1}), lanes) for each in monomial]
        first = factors.pop() if scale == 1 else self.spread(I64(scale), lanes)
        return reduce(partial(self.binary, "mul"), factors, first)

    def _factor(self, factor: str, lanes: int) -> Value:
        if factor == LANE.text:
            return I64(0) if lanes == 1 else integers(I64, range(lanes))
        if not isinstance(factor, Call):
            return self.spread(self.names[factor], lanes)
        for call in factor.inner:  # From the inside out, or a deep nest would overflow the stack.
            self.index(from_terms({(call,): 1}), lanes)
        left, right = self.index(factor.left, lanes), self.index(factor.right, lanes)
        if factor.function != "floordiv":
            return self.like_operands(f"s{factor.function}", left, right)
        if isinstance(factor.right, int) and factor.right.bit_count() == 1:
            return self.binary("ashr", left, self.index(factor.right.bit_length() - 1, lanes))
        if not isinstance(factor.right, int):
            # The size of an empty tensor may be a divisor in lanes that are masked off.
            right = self.like_operands("smax", right, self.index(1, lanes))
        # For a negative a, floor(a / b) is ~(~a / b).
        sign = self.binary("ashr", left, self.index(63, lanes))
        quotient = self.binary("udiv", self.binary("xor", left, sign), right)
        return self.binary("xor", quotient, sign)

    def holds(self, conditions: Conditions, lanes: int) -> Value | None:
        """Returns the mask of lanes in which all conditions are at least 0, or None if all do."""
        mask = None
        for condition in conditions:
            if not isinstance(condition, int) or condition < 0:
                one = self._is_nonnegative(condition, lanes)
                mask = one if mask is None else self.binary("and", mask, one)
        return mask

    def _is_nonnegative(self, condition: Index, lanes: int) -> Value:
        step = 0 if lanes == 1 else self.lane_step(condition)
        if step == 0:
            return self.spread(self.compare("icmp sge", self.index(condition), I64(0)), lanes)
        if not isinstance(step, int) or abs(step) * lanes >= _NARROW_LIMIT:
            return self.compare("icmp sge", self.index(condition, lanes), self.index(0, lanes))
        # Clamped, the comparison fits lanes of half the width.
        first = self.index(substitute(condition, {LANE.text: 0}))
        first = self.like_operands("smax", first, I64(-_NARROW_LIMIT))
        first = self.cast("trunc", self.like_operands("smin", first, I64(_NARROW_LIMIT)), I32)
        needed = integers(I32, [-step * lane for lane in range(lanes)])
        return self.compare("icmp sge", self.spread(first, lanes), needed)
