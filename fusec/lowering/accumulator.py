"""The accumulator of a reduction: its types, and how terms are added to it.

A float sum adds up to BLOCK terms in its own type, which is exact if they are equal.
Blocks are then added to a wide accumulator whose error does not grow with the length: an f64 for
f32, and for f64 a pair, the sum and its accumulated rounding error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from xdsl.ir import SSAValue

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import BY_NAME, F32, F64, DType
from fusec.dialects.index import Index
from fusec.dialects.ranges import Conditions
from fusec.dialects.reducers import Reducer
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe, value_type, where

BLOCK = 4


@dataclass(frozen=True)
class Accumulator:
    """Describes an accumulator. Its value is a list of scalars, one for each of `parts`."""

    reducer: Reducer
    dtype: DType
    """The type of the terms."""
    plain: bool = False
    """If true, a float sum is accumulated in its terms' own type."""

    @classmethod
    def of(cls, op: loop.Combining) -> Self:
        dtype, _ = describe(op.operands[0].type)
        return cls(op.reducer, BY_NAME[f"u{dtype.name}"] if op.unsigned else dtype, op.plain)

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of a `loop.reduce` or `loop.scan` that has this accumulator."""
        return {"kind": self.reducer.name, "unsigned": self.dtype.kind == "u", "plain": self.plain}

    @property
    def widens(self) -> bool:
        return self.reducer is reducers.ADD and self.dtype.is_float and not self.plain

    @property
    def parts(self) -> tuple[DType, ...]:
        """The types of the scalars that make up the accumulator's value."""
        if not self.widens:
            return (self.dtype,)
        return (F64,) if self.dtype is F32 else (F64, F64)

    def identity(self, scalars: ScalarBuilder, lanes: int = 1) -> Scalar:
        return scalars.constant(self.reducer.identity(self.dtype), self.dtype, lanes)

    def start(self, scalars: ScalarBuilder, lanes: int = 1) -> list[Scalar]:
        return [scalars.constant(self.reducer.identity(part), part, lanes) for part in self.parts]

    def absorb(self, state: Sequence[Scalar], term: Scalar) -> list[Scalar]:
        if len(state) == 1:
            return [self.reducer.combine(state[0], term.cast(state[0].dtype))]
        high, error = state
        rounded = high + term
        # Knuth's two-sum: exactly what the rounding lost.
        seen = rounded - high
        return [rounded, error + ((high - (rounded - seen)) + (term - seen))]

    def finish(self, state: Sequence[Scalar]) -> Scalar:
        """Returns the accumulated value as one scalar, in the type of the first part."""
        if len(state) == 1:
            return state[0]
        high, error = state
        return where(error.is_finite(), high + error, high)

    def load(
        self,
        scalars: ScalarBuilder,
        buffers: Sequence[SSAValue],
        at: Index,
        lanes: int = 1,
        when: Conditions = (),
    ) -> list[Scalar]:
        loads = (
            loop.Load.make([buffer], [value_type(part, lanes)], at=at, when=when)
            for part, buffer in zip(self.parts, buffers, strict=True)
        )
        return [
            scalars.wrap(scalars.insert(load).result, part)
            for load, part in zip(loads, self.parts, strict=True)
        ]

    def rounded(self, value: Scalar, buffer: SSAValue) -> Scalar:
        """Returns the finished value in the type of the buffer that it goes to."""
        stored = loop.element_of(buffer)
        return value.cast(stored.working).cast(stored)


class CompensatedAccumulator(Accumulator):
    """An accumulator that is a sum and its error for f32 too, since most GPUs are slow at f64."""

    @property
    def parts(self) -> tuple[DType, ...]:
        return (self.dtype, self.dtype) if self.widens else (self.dtype,)
