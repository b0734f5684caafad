"""Turns each nest into explicit loops over vectors, with a masked last one."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import BOOL
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import concrete
from fusec.dialects.index import (
    Index,
    calls,
    coefficient,
    exact_quotient,
    minimum,
    names,
    substitute,
    variable,
)
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe
from fusec.dialects.target import target_of
from fusec.lowering.accumulator import BLOCK, Accumulator
from fusec.lowering.calls import kernels
from fusec.lowering.lanes import reduce_lanes
from fusec.lowering.loop_nests import add_loops
from fusec.lowering.register import Register
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.accumulators import (
    COUNTED_BLOCK,
    LaneAccumulator,
    accumulator_across_lanes,
    counting_type,
)
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.interior import Interior, find_interior
from fusec.targets.cpu.schedule.limits import (
    MOST_INTERLEAVED,
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.loop_order import shared_positions
from fusec.targets.cpu.schedule.micro_kernel_variants import emit_contraction
from fusec.targets.cpu.schedule.steps import likely_steps
from fusec.targets.cpu.schedule.transposing import emit_packing
from fusec.targets.cpu.schedule.vector_body import VectorBody, is_padded
from fusec.targets.cpu.schedule.versioning import add_versions
from fusec.targets.cpu.schedule.work import body_cost

WIDENING_COSTS = (400, 30)
"""The limits on a body's cost. The lanes double for each that it does not exceed."""
Key = tuple[loop.Reduce, Index]


def _period(nest: loop.Nest) -> int | None:
    """Returns the least power of two that indices divide the vector loop by, if it is 8 or more."""
    divisors = {
        call.right
        for op in nest.body.ops
        if isinstance(op, loop.Access)
        for call in calls(op.at)
        if call.function == "floordiv" and coefficient(call.left, str(nest.vector)) == 1
    }
    suitable = (d for d in divisors if isinstance(d, int) and d >= 8 and d.bit_count() == 1)
    return min(suitable, default=None)


def _accesses(nest: loop.Nest) -> list[loop.Access]:
    return [
        op
        for op in nest.body.ops
        if isinstance(op, loop.Access) and not isinstance(op, loop.Prefetch)
    ]


def data_bits(nest: loop.Nest) -> int:
    """Returns the width of the widest elements that differ from lane to lane."""
    accesses = _accesses(nest)
    varying = [op for op in accesses if str(nest.vector) in names(op.at)] or accesses
    last, combines = nest.loops[-1][0], any(isinstance(op, loop.Combining) for op in accesses)
    if last not in (nest.vector, *nest.unroll) and not combines:
        # Positions that serve every row of an inner loop are loaded once, outside it.
        varying = [op for op in varying if last.text in names(op.at)] or varying
    data = [op.results[0] if op.results else op.operands[0] for op in varying]
    return max(8, *(describe(value.type)[0].working.bits for value in data))


def _scans_for_extremes(op: loop.Access, vector: str) -> bool:
    """Returns whether the op scans across lanes for an extreme, which wider vectors only slow."""
    is_extreme = isinstance(op, loop.Scan) and op.reducer in (reducers.MAX, reducers.MIN)
    return is_extreme and vector not in names(op.at)


def _strided_stores(nest: loop.Nest) -> int:
    """Returns the most strided stores that a body makes to one buffer, as a stack does."""
    stores = (op for op in nest.body.ops if isinstance(op, loop.Store))
    apart = (op for op in stores if coefficient(op.at, str(nest.vector)) not in (-1, 0, 1))
    return max(Counter(op.buffer for op in apart).values(), default=0)


def _lane_count(nest: loop.Nest, vector_bits: int) -> int:
    """Returns the lanes: one register of the widest data, or several whose work can overlap."""
    if nest.vector is None:
        return 1
    accesses = _accesses(nest)
    lanes = min(vector_bits // data_bits(nest), WIDEST_VECTOR)
    # LLVM keeps more bools than a register has bytes in a scalar each.
    has_bools = any(
        isinstance(op, loop.Reduce) and Accumulator.of(op).dtype is BOOL for op in accesses
    )
    most = vector_bits // 8 if has_bools else WIDEST_VECTOR
    if any(_scans_for_extremes(op, nest.vector.text) for op in accesses):
        most = lanes
    if any(likely_steps(coefficient(op.at, nest.vector.text)) for op in accesses):
        most = lanes  # A load is emitted once for each of its likely strides.
    most = min(most, nest.lanes or most)
    lanes, cost = min(lanes, most), body_cost(nest)
    extent = nest.extents[nest.vector.text]
    streamed = [op for op in accesses if isinstance(op, loop.Store) and op.stream != 0]
    combining = (op for op in accesses if isinstance(op, loop.Combining))
    has_tail = exact_quotient(extent, WIDEST_VECTOR) is None
    if streamed and all(has_tail and nest.vector.text in names(op.at) for op in combining):
        # A wider masked store at the edge would touch lines that are being streamed.
        per_line = elements_per_line(streamed[0].buffer)
        return per_line if per_line <= min(4 * lanes, WIDEST_VECTOR) else lanes
    for most_cost in () if nest.unroll else WIDENING_COSTS:
        wider = 2 * lanes
        wastes = isinstance(extent, int) and 8 * (-extent % wider) > extent + 9 * (-extent % lanes)
        if cost <= most_cost and wider <= most and not wastes:
            lanes = wider
    while isinstance(extent, int) and lanes > 2 and lanes >= 2 * extent:
        lanes //= 2
    strided = _strided_stores(nest)
    while lanes > 2 and lanes * strided > MOST_INTERLEAVED:
        lanes //= 2
    return lanes


def _edge_lanes(nest: loop.Nest, lanes: int, vector_bits: int) -> int:
    """Returns the lanes of a masked vector, at the edge of a loop whose length only the run knows.

    A register costs as much with no lane in use as with all, so an edge takes one at a time.
    """
    needs_whole_vectors = any(
        isinstance(op, loop.Combining) or (isinstance(op, loop.Store) and is_padded(op.buffer))
        for op in nest.body.ops
    )
    if needs_whole_vectors or isinstance(nest.extents.get(str(nest.vector), 1), int):
        return lanes
    return min(lanes, vector_bits // data_bits(nest))


def _unrolled_positions(nest: loop.Nest) -> list[dict[str, Index]]:
    extents = {name.text: nest.extents[name.text] for name in nest.unroll}
    points = itertools.product(*map(range, concrete(list(extents.values()))))
    return [dict(zip(extents, point, strict=True)) for point in points]


class _NestVectorizer:
    def __init__(self, nest: loop.Nest, vector_bits: int, sizes: set[str]) -> None:
        self.vector_bits = vector_bits
        lanes = _lane_count(nest, vector_bits)
        self.period = _period(nest)
        lanes = min(lanes, self.period or lanes)
        self.interior = None if self.period else find_interior(nest, lanes, sizes)
        self.nest = nest
        self.lanes = lanes
        self.edge_lanes = lanes if self.period else _edge_lanes(nest, lanes, vector_bits)
        if self.interior is None and self.edge_lanes < lanes:
            self.interior = Interior(0, nest.extents[str(nest.vector)] // lanes * lanes)
        self.extents = nest.extents
        self.positions = _unrolled_positions(nest)
        self.reductions = [op for op in nest.body.ops if isinstance(op, loop.Reduce)]
        self.narrow: dict[Key, LaneAccumulator] = {}

        rolled = [name for name in self.extents if variable(name) not in nest.unroll]
        self.vector = "" if nest.vector is None else nest.vector.text
        self.kept = {name for op in self.reductions for name in names(op.at)}
        if self.vector:
            split = rolled.index(self.vector)
            self.outer, self.inner = rolled[:split], rolled[split + 1 :]
        elif all(op.resume for op in self.reductions):
            self.outer, self.inner = rolled, []
        else:
            self.outer, self.inner = self._kept_and_reduced(rolled)
        self.extent = self.extents.get(self.vector, 1)

    def _kept_and_reduced(self, loops: list[str]) -> tuple[list[str], list[str]]:
        """Splits off the innermost loops, through which the accumulators stay in registers."""
        split = max((n + 1 for n, name in enumerate(loops) if name in self.kept), default=0)
        return loops[:split], loops[split:]

    def emit(self, scalars: ScalarBuilder) -> None:
        if self.reductions and self.vector and self.vector not in self.kept:
            kept, reduced = self._kept_and_reduced(self.outer)
            self._across_lanes(self._loops(scalars, kept), reduced)
        elif self.interior is not None:
            self._interior_and_edges(self._loops(scalars, self.outer), self.interior)
        else:
            self._vectors(self._loops(scalars, self.outer), 0, self.extent, self._within_lanes)

    def _interior_and_edges(self, scalars: ScalarBuilder, interior: Interior) -> None:
        """Emits the interior's loop, and one masked copy of the body that both edges share."""
        var, side = variable(self.vector), variable(f"{self.vector}.side")
        middle = loop.For.make(var=var, start=interior.start, stop=interior.stop, step=self.lanes)
        self._body(self._loops(ScalarBuilder(scalars.insert(middle).body), self.inner), var, None)
        if interior.start == 0:
            start, end = interior.stop, self.extent
        else:
            scalars = ScalarBuilder(scalars.insert(loop.For.make(var=side, stop=2)).body)
            start = side * interior.stop
            end = interior.start + side * (self.extent - interior.start)
        edge = scalars.insert(loop.For.make(var=var, start=start, stop=end, step=self.edge_lanes))
        self._body(self._loops(ScalarBuilder(edge.body), self.inner), var, end - var)

    def _loops(self, scalars: ScalarBuilder, loop_names: Sequence[str]) -> ScalarBuilder:
        return add_loops(scalars, {name: self.extents[name] for name in loop_names})

    def _vectors(
        self,
        scalars: ScalarBuilder,
        start: Index,
        stop: Index,
        step: Callable[[ScalarBuilder, Index, Index | None], None],
    ) -> None:
        """Calls `step` with the first index of a whole vector, and of the partial last one."""
        whole = self.extent // self.lanes * self.lanes
        if (start, stop, whole) == (0, self.extent, self.lanes):
            step(scalars, 0, None)
        elif whole != 0:
            var, end = variable(self.vector), whole if stop == self.extent else minimum(stop, whole)
            op = loop.For.make(var=var, start=start, stop=end, step=self.lanes)
            step(ScalarBuilder(scalars.insert(op).body), var, None)
        if (remaining := self.extent - whole) != 0:
            when = tuple(c for c in (remaining - 1, stop - self.extent) if names(c))
            if when:
                scalars = ScalarBuilder(scalars.insert(loop.If.make(when=when)).body)
            step(scalars, whole, remaining)

    def _at(self, first: Index) -> list[dict[str, Index]]:
        if self.period:
            # Shown to be a multiple of the lanes, it has the same quotient in all of them.
            first = first // self.lanes * self.lanes
        along = {self.vector: first + loop.LANE} if self.vector else {}
        return [position | along for position in self.positions]

    def _keys(self, first: Index) -> list[Key]:
        found = ((op, substitute(op.at, at)) for op in self.reductions for at in self._at(first))
        return list(dict.fromkeys(found))

    def _open_block(self, scalars: ScalarBuilder) -> None:
        self.narrow = {
            key: accumulator_across_lanes(key[0], scalars, self.lanes, data_bits(self.nest))
            for key in self._keys(0)
        }

    def _body(self, scalars: ScalarBuilder, first: Index, remaining: Index | None) -> None:
        def accumulate(op: loop.Reduce, at: Index, term: Scalar) -> None:
            self.narrow[op, at].add(term)

        decided = self.interior.decided if self.interior and remaining is None else {}
        lanes = self.lanes if remaining is None else self.edge_lanes
        body = VectorBody(scalars, lanes, remaining, accumulate, decided, bool(self.interior))
        body.prefetch(self.nest, self._at(first)[0])
        for position in self._at(first):
            body.copy(self.nest, position)
        body.merge_strided_accesses()

    def _within_lanes(self, scalars: ScalarBuilder, first: Index, remaining: Index | None) -> None:
        """Emits one vector of a nest in which each lane has results of its own."""
        self.narrow = {
            key: LaneAccumulator(key[0], scalars, self.lanes) for key in self._keys(first)
        }
        self._body(self._loops(scalars, self.inner), first, remaining)
        body, last = (
            VectorBody(scalars, self.lanes, remaining, lambda *_: None, {}),
            scalars.block.last_op,
        )
        for (op, at), each in self.narrow.items():
            _store_result(op, at, each.result(scalars, self.lanes))
        while last is not None and (last := last.next_op) is not None:
            if isinstance(last, loop.Access):
                body.adopt(last, self.lanes > 1)
        body.merge_strided_accesses()

    def _across_lanes(self, scalars: ScalarBuilder, reduced: Sequence[str]) -> None:
        """Emits the reduction axes of a nest whose vector loop is one of them."""
        widens = any(Accumulator.of(op).widens for op in self.reductions)
        span = (BLOCK if widens else COUNTED_BLOCK // len(self.positions)) * self.lanes
        counts = any(counting_type(op, data_bits(self.nest)) for op in self.reductions)
        is_short = isinstance(self.extent, int) and self.extent <= span
        if (is_short and not reduced) or not (widens or counts):
            self._open_block(scalars)
            self._vectors(self._loops(scalars, reduced), 0, self.extent, self._body)
            results = {key: each.result(scalars, 1) for key, each in self.narrow.items()}
        else:
            accumulators = {key: Accumulator.of(key[0]) for key in self._keys(0)}
            # The lanes of a block are folded to one register before they are widened.
            folded = {
                k: min(self.lanes, self.vector_bits // max(t.dtype.bits, 8))
                for k, t in accumulators.items()
            }
            wide = {
                k: [*map(Register, t.start(scalars, folded[k]))] for k, t in accumulators.items()
            }
            inside = self._loops(scalars, reduced)
            start: Index = 0
            if not is_short:
                start = variable(f"{self.vector}.block")
                blocks = loop.For.make(var=start, stop=self.extent, step=span)
                inside = ScalarBuilder(inside.insert(blocks).body)
            self._open_block(inside)
            self._vectors(inside, start, self.extent if is_short else start + span, self._body)
            for key, registers in wide.items():
                so_far = [register.get(inside) for register in registers]
                block = self.narrow[key].result(inside, folded[key])
                updated = accumulators[key].absorb(so_far, block)
                for register, part in zip(registers, updated, strict=True):
                    register.set(part)
            results = {
                k: accumulators[k].finish([r.get(scalars) for r in rs]) for k, rs in wide.items()
            }
        for (op, at), value in results.items():
            _store_result(op, at, reduce_lanes(value, op.reducer))


def _store_result(op: loop.Reduce, at: Index, value: Scalar) -> None:
    """Stores a reduction's value, or adds it to the accumulator in memory."""
    accumulator, scalars, buffers = Accumulator.of(op), value.builder, op.operands[1:]
    if op.resume:
        parts = accumulator.absorb(accumulator.load(scalars, buffers, at, value.lanes), value)
    else:
        parts = [accumulator.rounded(value, op.buffer)]
    for part, buffer in zip(parts, buffers, strict=True):
        scalars.insert(loop.Store.make([part.value, buffer], at=at))


def vectorize(kernel: loop.Kernel) -> None:
    vector_bits = target_of(kernel).vector_bits
    sizes = {*map(str, kernel.sizes)}
    if kernel.outlined:  # To a nest, the counters of the loops around it are sizes too.
        sizes.update(*(names(n) for nest in kernel.nests() for n in nest.extents.values()))
    else:
        add_versions(kernel)
    for nest in kernel.nests():
        block = Block()
        if contraction := Contraction.of(nest):
            emit_contraction(contraction, ScalarBuilder(block))
        elif nest.transposed is not None:
            has_room = is_padded(_accesses(nest)[-1].buffer)
            emit_packing(nest, ScalarBuilder(block), vector_bits, has_room=has_room)
        else:
            for position in shared_positions(nest):
                position.may_be_close = True  # Any other is too seldom so to repay the test.
            _NestVectorizer(nest, vector_bits, sizes).emit(ScalarBuilder(block))
        Rewriter.inline_block(block, InsertPoint.before(nest))
        Rewriter.erase_op(nest)


@dataclass(frozen=True)
class CpuVectorize(ModulePass):
    """Vectorises tiled kernels for registers of `vector-bits`, by default the target's."""

    name = "cpu-vectorize"
    vector_bits: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op, self.vector_bits)
        for kernel in kernels(op).values():
            if kernel.work is None:
                raise FusecError(f"{self.name} needs cpu-tile to run first", kernel.location)
            vectorize(kernel)
