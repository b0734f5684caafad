"""The accumulators that a reduction's lanes keep in registers for a block of terms."""

import math
from dataclasses import replace

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import BOOL, BY_NAME, DType
from fusec.dialects.lanewise import Convert
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe, where
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.lanes import reduce_lanes
from fusec.lowering.register import Register

COUNTED_BLOCK = 63
"""The number of bools or bytes that a lane adds up before it needs a wider type."""


def counting_type(op: loop.Reduce, data_bits: int) -> DType | None:
    """Returns a narrower type that holds a sum of COUNTED_BLOCK widened bools or bytes, if any."""
    widening, wide = op.operands[0].owner, Accumulator.of(op).dtype
    if op.reducer is not reducers.ADD or wide.is_float or not isinstance(widening, Convert):
        return None
    source = describe(widening.operands[0].type)[0]
    bits = max(1 << (source.bits + COUNTED_BLOCK.bit_length() - 1).bit_length(), data_bits)
    return BY_NAME[f"i{bits}"] if bits < wide.bits and not source.is_float else None


class LaneAccumulator:
    """A vector register with an accumulator in each lane, in the terms' type or a `narrow` one."""

    def __init__(
        self, op: loop.Reduce, scalars: ScalarBuilder, lanes: int, narrow: DType | None = None
    ) -> None:
        self.reducer, self.dtype = op.reducer, Accumulator.of(op).dtype
        self.register = Register(
            Accumulator.of(op).identity(scalars, lanes).cast(narrow or self.dtype)
        )

    def add(self, term: Scalar) -> None:
        so_far = self.register.get(term.builder)
        self.register.set(self.reducer.combine(so_far, term.cast(so_far.dtype)))

    def result(self, scalars: ScalarBuilder, lanes: int) -> Scalar:
        """Returns the accumulated value, with its lanes combined until `lanes` are left."""
        return reduce_lanes(self.register.get(scalars).cast(self.dtype), self.reducer, lanes)


def _nan_if_either(a: Scalar, b: Scalar) -> Scalar:
    """Returns NaN if either is NaN, and else 0. A true comparison's mask has the bits of a NaN."""
    is_unordered = a.apply("loop.compare", b, dtype=BOOL, predicate="uno")
    bits = is_unordered.apply("loop.convert", dtype=BY_NAME[f"i{a.dtype.bits}"], kind="sext")
    return bits.bitcast(a.dtype)


_SEEKING_NAN = replace(reducers.OR, combine=_nan_if_either)
_IGNORING_NAN = {
    reducers.MAX: replace(reducers.MAX, combine=lambda best, x: where(x > best, x, best)),
    reducers.MIN: replace(reducers.MIN, combine=lambda best, x: where(x < best, x, best)),
}


class _FloatExtreme(LaneAccumulator):
    """A float maximum or minimum that tracks NaN separately, which halves the instructions."""

    def __init__(self, op: loop.Reduce, scalars: ScalarBuilder, lanes: int) -> None:
        super().__init__(op, scalars, lanes)
        self.reducer = _IGNORING_NAN[op.reducer]
        self.nans = Register(scalars.constant(0, self.dtype, lanes))

    def add(self, term: Scalar) -> None:
        super().add(term)
        self.nans.set(_nan_if_either(self.nans.get(term.builder), term))

    def result(self, scalars: ScalarBuilder, lanes: int) -> Scalar:
        nans = reduce_lanes(self.nans.get(scalars), _SEEKING_NAN, lanes)
        return where(nans.is_nan(), math.nan, super().result(scalars, lanes))


def accumulator_across_lanes(
    op: loop.Reduce, scalars: ScalarBuilder, lanes: int, data_bits: int
) -> LaneAccumulator:
    if op.reducer in _IGNORING_NAN and Accumulator.of(op).dtype.is_float:
        return _FloatExtreme(op, scalars, lanes)
    return LaneAccumulator(op, scalars, lanes, counting_type(op, data_bits))
