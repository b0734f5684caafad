"""Reductions and scans among the threads that share a point: by shuffles within a warp, and
through shared memory between warps. The order is fixed, and all members get the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from xdsl.ir import SSAValue

from fusec.dialects import loop, simt
from fusec.dialects.dtypes import I32, DType
from fusec.dialects.index import Index
from fusec.dialects.reducers import Reducer
from fusec.dialects.scalar import Scalar
from fusec.lowering.cuda.block_shape import BlockShape
from fusec.lowering.cuda.thread_code import ThreadCode, open_conditions


def pairwise(values: Sequence[Scalar], reducer: Reducer) -> Scalar:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return reducer.combine(pairwise(values[:half], reducer), pairwise(values[half:], reducer))


def _shuffled(value: Scalar, source: Index) -> Scalar:
    word = value.cast(I32) if value.dtype.bits < 32 else value
    op = value.builder.insert(simt.Shuffle.make([word.value], [word.value.type], at=source))
    return value.builder.wrap(op.result, word.dtype).cast(value.dtype)


@dataclass
class Group:
    shape: BlockShape
    new_shared: Callable[[Index, DType], SSAValue]

    def __post_init__(self) -> None:
        size, groups, thread = self.shape.group, self.shape.groups, loop.THREAD
        self.stride = groups if self.shape.is_columnar else 1
        """From one member to the next, in threads."""
        self.in_warp = min(max(simt.WARP // self.stride, 1), size)
        self.warps = size // self.in_warp
        slow, fast = (size, groups) if self.shape.is_columnar else (groups, size)
        high = 0 if slow == 1 else thread // fast
        low = thread - high * fast
        self.member, self.number = (high, low) if self.shape.is_columnar else (low, high)

    def define_names(self, code: ThreadCode) -> None:
        self.member, self.number = code.define(self.member), code.define(self.number)
        self.warp = code.define(self.member // self.in_warp) if self.warps > 1 else 0
        self.place = code.define(self.member - self.warp * self.in_warp)
        """Among the members in this warp."""

    def _of_member(self, value: Scalar, distance: Index) -> Scalar:
        return _shuffled(value, loop.THREAD + distance * self.stride)

    def _by_warp(
        self, code: ThreadCode, values: Sequence[Scalar], place: int
    ) -> list[list[Scalar]]:
        """For each value, what the member at `place` in each warp has."""
        groups, scalars = self.shape.groups, code.scalars
        buffers = [self.new_shared(self.warps * groups, value.dtype) for value in values]
        when = open_conditions(self.place - place if place else -self.place)
        for value, buffer in zip(values, buffers, strict=True):
            code.store([value.value], [(buffer, self.warp * groups + self.number, when)])
        scalars.insert(simt.Barrier.make())
        places = [warp * groups + self.number for warp in range(self.warps)]
        return [
            [scalars.wrap(code.load([(buffer, at, ())])[0], value.dtype) for at in places]
            for value, buffer in zip(values, buffers, strict=True)
        ]

    def reduce(self, code: ThreadCode, terms: Sequence[tuple[Scalar, Reducer]]) -> list[Scalar]:
        totals = []
        for total, reducer in terms:
            for power in reversed(range(self.in_warp.bit_length() - 1)):
                total = reducer.combine(total, self._of_member(total, 1 << power))
            totals.append(total)
        if self.warps > 1 and totals:
            each = zip(self._by_warp(code, totals, 0), terms, strict=True)
            return [pairwise(parts, reducer) for parts, (_, reducer) in each]
        return [self._of_member(t, -self.place) if self.in_warp > 1 else t for t in totals]

    def scan(
        self, code: ThreadCode, terms: Sequence[Scalar], reducer: Reducer, carried: Scalar
    ) -> tuple[list[Scalar], Scalar]:
        """Each term combined with all before it, starting from `carried`, and then the total."""
        combine, neutral = reducer.combine, code.neutral(reducer, carried)
        own = list(accumulate(terms, combine))
        total, start = own[-1], carried
        for distance in (1 << power for power in range(self.in_warp.bit_length() - 1)):
            earlier = self._of_member(total, -distance)
            total = code.masked((self.place - distance,), combine(earlier, total), total)
        if self.in_warp > 1:
            start = combine(
                start, code.masked((self.place - 1,), self._of_member(total, -1), neutral)
            )
        if self.warps > 1:
            (parts,) = self._by_warp(code, [total], self.in_warp - 1)
            code.scalars.insert(simt.Barrier.make())
            before = [code.masked((self.warp - 1 - n,), x, neutral) for n, x in enumerate(parts)]
            start, total = combine(start, pairwise(before, reducer)), pairwise(parts, reducer)
        elif self.in_warp > 1:
            total = self._of_member(total, self.in_warp - 1 - self.place)
        return [combine(start, each) for each in own], combine(carried, total)
