"""Reductions and scans among the threads that share a point.

Values pass by shuffles within a warp, and through shared memory between warps. The order is fixed,
and all members get the same bits.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from xdsl.ir import Attribute, SSAValue

from fusec.dialects import loop, simt
from fusec.dialects.dtypes import I32, DType
from fusec.dialects.index import Index
from fusec.dialects.reducers import Reducer
from fusec.dialects.scalar import Scalar
from fusec.targets.cuda.schedule.block_shape import BlockShape
from fusec.targets.cuda.schedule.thread_code import ThreadCode, open_conditions

EXCHANGE_BYTES = 4096
"""The bytes of shared memory that reductions may use for each of the four types of word."""


def pairwise(values: Sequence[Scalar], reducer: Reducer) -> Scalar:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return reducer.combine(pairwise(values[:half], reducer), pairwise(values[half:], reducer))


def _as_word(value: Scalar) -> Scalar:
    return value.cast(I32) if value.dtype.bits < 32 else value


def _shuffled(value: Scalar, source: Index) -> Scalar:
    word = _as_word(value)
    op = value.builder.insert(simt.Shuffle.make([word.value], [word.value.type], at=source))
    return value.builder.wrap(op.result, word.dtype).cast(value.dtype)


@dataclass
class Group:
    shape: BlockShape
    new_shared: Callable[[Index, DType], SSAValue]

    def __post_init__(self) -> None:
        size, groups, thread = self.shape.group, self.shape.groups, self.shape.thread
        self.stride = groups if self.shape.is_columnar else 1
        """The distance between the thread numbers of consecutive members."""
        self.in_warp = min(max(simt.WARP // self.stride, 1), size)
        self.warps = size // self.in_warp
        self._buffers: dict[Attribute, list[SSAValue]] = defaultdict(list)
        self._taken: Counter[Attribute] = Counter()
        slow, fast = (size, groups) if self.shape.is_columnar else (groups, size)
        high = 0 if slow == 1 else thread // fast
        low = thread - high * fast
        self.member, self.number = (high, low) if self.shape.is_columnar else (low, high)

    def define_names(self, code: ThreadCode) -> None:
        self.member, self.number = code.define(self.member), code.define(self.number)
        self.warp = code.define(self.member // self.in_warp) if self.warps > 1 else 0
        self.place = code.define(self.member - self.warp * self.in_warp)
        """This thread's position among the group's members in its warp."""

    def _of_member(self, value: Scalar, distance: Index) -> Scalar:
        return _shuffled(value, loop.THREAD + distance * self.stride)

    def _by_warp(
        self, code: ThreadCode, values: Sequence[Scalar], place: int
    ) -> list[list[Scalar]]:
        """Returns, for each value, the copy that the member at `place` in each warp holds.

        In a cluster there are too many, so a warp's threads get a share of them each.
        """
        groups, scalars = self.shape.groups, code.scalars
        when = open_conditions(self.place - place if place else -self.place)
        posted: list[tuple[SSAValue, DType]] = []
        for value in values:
            word = _as_word(value)
            if (buffer := self._free_buffer(word.dtype)) is None:
                break
            code.store([word.value], [(buffer, self.warp * groups + self.number, when)])
            posted.append((buffer, value.dtype))
        scalars.insert(self._barrier())
        first, step = (self.place, simt.WARP) if self.shape.cluster > 1 else (0, 1)
        places = [(first + warp) * groups + self.number for warp in range(0, self.warps, step)]
        found = [
            [scalars.wrap(code.load([(buffer, at, ())])[0]).cast(dtype) for at in places]
            for buffer, dtype in posted
        ]
        code.forget({buffer for buffer, _ in posted}, but={})
        if len(posted) == len(values):
            return found
        scalars.insert(self._barrier())
        self._taken.clear()
        return found + self._by_warp(code, values[len(posted) :], place)

    def _barrier(self) -> simt.Barrier:
        return simt.Barrier.make(orders="locals" if self.shape.cluster > 1 else "all")

    def _free_buffer(self, dtype: DType) -> SSAValue | None:
        """Returns a shared buffer, or None if all are in use until the next barrier."""
        size, kind = self.warps * self.shape.groups, dtype.scalar_type
        buffers, taken = self._buffers[kind], self._taken[kind]
        if (taken + 1) * size * dtype.bits // 8 > EXCHANGE_BYTES:
            return None
        if taken == len(buffers):
            buffers.append(self.new_shared(size, dtype))
        self._taken[kind] += 1
        return buffers[taken]

    def _within_warp(self, total: Scalar, reducer: Reducer) -> Scalar:
        """Returns the reduction over the warp's members, which only the first of them has."""
        for power in reversed(range(self.in_warp.bit_length() - 1)):
            total = reducer.combine(total, self._of_member(total, 1 << power))
        return total

    def reduce(self, code: ThreadCode, terms: Sequence[tuple[Scalar, Reducer]]) -> list[Scalar]:
        totals, reducers = [self._within_warp(*term) for term in terms], [r for _, r in terms]
        if self.warps > 1 and totals:
            totals = [*map(pairwise, self._by_warp(code, totals, 0), reducers)]
            if self.shape.cluster == 1:
                return totals
            totals = [*map(self._within_warp, totals, reducers)]
        return [self._of_member(t, -self.place) if self.in_warp > 1 else t for t in totals]

    def scan(
        self, code: ThreadCode, terms: Sequence[Scalar], reducer: Reducer, carried: Scalar
    ) -> tuple[list[Scalar], Scalar]:
        """Returns the inclusive scan of the terms, starting from `carried`, and the next carry."""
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
